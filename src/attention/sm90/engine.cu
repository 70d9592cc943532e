#include <cstddef>

#include "attention/problem.hpp"
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn {
namespace sm90 {
namespace {

class HopperEngine final : public Engine {
 public:
  [[nodiscard]] Requirements requirements() const override {
    return {.alignment = 16, .positive_forward_scale = true};
  }

  [[nodiscard]] mask::TileShape forward_tile(const ForwardProblem& problem) const override {
    return with_shape<kForwardShapes>(problem.size, []<ForwardShape kShape> {
      return mask::TileShape{kShape.rows(), kShape.keys};
    });
  }

  [[nodiscard]] std::size_t forward_workspace(const ForwardProblem& problem) const override {
    return forward_workspace_bytes(problem.size, forward_tile(problem));
  }

  void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
               Stream stream) const override {
    run_forward(problem, plan, workspace, stream);
  }

  [[nodiscard]] mask::TileShape backward_tile(const BackwardProblem& problem) const override {
    return with_shape<kBackwardShapes>(problem.forward.size, []<BackwardShape kShape> {
      return mask::TileShape{kShape.rows, kShape.keys};
    });
  }

  [[nodiscard]] std::size_t backward_workspace(const BackwardProblem& problem) const override {
    return BackwardWorkspace(problem.forward.size, backward_tile(problem).rows, nullptr).bytes();
  }

  void backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                Stream stream) const override {
    run_backward(problem, plan, workspace, stream);
  }
};

}  // namespace
}  // namespace sm90

const Engine& sm90_engine() {
  static const sm90::HopperEngine engine;
  return engine;
}

}  // namespace tilesieve::attn
