#include <cstddef>

#include "attention/problem.hpp"
#include "attention/sm80/variants.cuh"

namespace tilesieve::attn {
namespace sm80 {
namespace {

class AmpereEngine final : public Engine {
 public:
  [[nodiscard]] Requirements requirements() const override {
    return {.alignment = 16, .positive_forward_scale = true, .wide_heads = false};
  }

  [[nodiscard]] mask::Tiling forward_tiling(const ForwardProblem& problem) const override {
    return with_forward_shape(problem, [&]<ForwardShape kShape> {
      return forward_tiling_of(problem, {kShape.rows(), kShape.keys});
    });
  }

  [[nodiscard]] mask::Tiling backward_tiling(const BackwardProblem& problem) const override {
    return with_backward_shape(problem.forward, [&]<BackwardShape kShape> {
      return backward_tiling_of({kShape.rows, kShape.keys});
    });
  }

  [[nodiscard]] std::size_t forward_workspace(const ForwardProblem& problem) const override {
    return RowResults::workspace_bytes(problem.size, splits_of(problem, forward_tiling(problem)));
  }

  [[nodiscard]] std::size_t backward_workspace(const BackwardProblem& problem) const override {
    return with_backward_shape(problem.forward, [&]<BackwardShape kShape> {
      return kShape.workspace(problem.forward, nullptr).bytes();
    });
  }

  void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
               Stream stream) const override {
    run_forward(problem, plan, workspace, stream);
  }

  void backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                Stream stream) const override {
    run_backward(problem, plan, workspace, stream);
  }
};

}  // namespace
}  // namespace sm80

const Engine& sm80_engine() {
  static const sm80::AmpereEngine engine;
  return engine;
}

}  // namespace tilesieve::attn
