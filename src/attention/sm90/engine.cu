#include <cstddef>

#include "attention/problem.hpp"
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn {
namespace sm90 {
namespace {

class HopperEngine final : public Engine {
 public:
  [[nodiscard]] Requirements requirements() const override {
    return {.alignment = 16, .positive_forward_scale = true, .native_precision = false};
  }

  [[nodiscard]] mask::TileShape forward_tile(const ForwardProblem& problem) const override {
    const auto tile_of = [&]<ForwardShape kShape> {
      return mask::TileShape{kShape.rows(), kShape.keys};
    };
    return problem.precision == Precision::kNative
               ? with_forward_shape(problem, tile_of)
               : with_shape<kEightBitShapes>(problem.size, tile_of);
  }

  [[nodiscard]] std::size_t forward_workspace(const ForwardProblem& problem) const override {
    if (problem.precision != Precision::kNative) {
      return kTicketBytes + eight_bit::Quantized::in(nullptr, problem).bytes;
    }
    return forward_workspace_bytes(problem.size, forward_tile(problem));
  }

  void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
               Stream stream) const override {
    const auto run = problem.precision == Precision::kNative ? run_forward : run_eight_bit;
    run(problem, plan, workspace, stream);
  }

  [[nodiscard]] mask::TileShape backward_tile(const BackwardProblem& problem) const override {
    return with_shape<kBackwardShapes>(problem.forward.size, [&]<BackwardShape kShape> {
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
