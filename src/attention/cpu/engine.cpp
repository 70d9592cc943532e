#include "attention/cpu/eight_bit.hpp"
#include "attention/cpu/passes.hpp"

namespace tilesieve::attn {
namespace {

class CpuEngine final : public Engine {
 public:
  [[nodiscard]] Requirements requirements() const override {
    return {.reads_residual = false, .native_precision = false};
  }

  [[nodiscard]] mask::Tiling forward_tiling(const ForwardProblem&) const override {
    return {.tile = cpu::kTile};
  }
  [[nodiscard]] std::size_t forward_workspace(const ForwardProblem& problem) const override {
    return problem.precision == Precision::kNative ? 0
                                                   : eight_bit::CpuScales::workspace_bytes(problem);
  }
  void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
               Stream) const override {
    cpu::run_forward(problem, plan, workspace);
  }

  [[nodiscard]] mask::Tiling backward_tiling(const BackwardProblem&) const override {
    return {.tile = cpu::kTile};
  }
  [[nodiscard]] std::size_t backward_workspace(const BackwardProblem& problem) const override {
    return cpu::backward_workspace_bytes(problem.forward);
  }
  void backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                Stream) const override {
    cpu::run_backward(problem, plan, workspace);
  }
};

}  // namespace

const Engine& cpu_engine() {
  static const CpuEngine engine;
  return engine;
}

}  // namespace tilesieve::attn
