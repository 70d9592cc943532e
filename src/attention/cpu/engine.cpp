#include "attention/cpu/passes.hpp"
#include "attention/quantize/cpu_rounding.hpp"

namespace tilesieve::attn {
namespace {

class CpuEngine final : public Engine {
 public:
  [[nodiscard]] Requirements requirements() const override { return {.native_precision = false}; }

  [[nodiscard]] mask::TileShape forward_tile(const ForwardProblem&) const override {
    return cpu::kTile;
  }
  [[nodiscard]] std::size_t forward_workspace(const ForwardProblem& problem) const override {
    return problem.precision == Precision::kNative
               ? 0
               : eight_bit::CpuScales::workspace_bytes(problem.size);
  }
  void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
               Stream) const override {
    cpu::run_forward(problem, plan, workspace);
  }

  [[nodiscard]] mask::TileShape backward_tile(const BackwardProblem&) const override {
    return cpu::kTile;
  }
  [[nodiscard]] std::size_t backward_workspace(const BackwardProblem& problem) const override {
    const Extents& size = problem.forward.size;
    return sizeof(float) * size.batch * size.heads * size.q_len;
  }
  void backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                Stream) const override {
    cpu::run_backward(problem, plan, static_cast<float*>(workspace));
  }
};

}  // namespace

const Engine& cpu_engine() {
  static const CpuEngine engine;
  return engine;
}

}  // namespace tilesieve::attn
