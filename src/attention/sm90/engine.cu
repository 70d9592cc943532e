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

  [[nodiscard]] mask::Tiling forward_tiling(const ForwardProblem& problem) const override {
    const auto tiling_of = [&]<ForwardShape kShape> {
      mask::Tiling tiling = forward_tiling_of(problem, {kShape.rows(), kShape.keys});
      if (sums_by_segment(problem)) tiling.segment_tiles = segment_tiles_for(kShape.keys);
      return tiling;
    };
    if (needs_modified_shape(problem)) return with_modified_shape(problem, tiling_of);
    return problem.precision == Precision::kNative
               ? with_forward_shape(problem, tiling_of)
               : with_shape<kEightBitShapes>(problem.size, tiling_of);
  }

  [[nodiscard]] std::size_t forward_workspace(const ForwardProblem& problem) const override {
    if (problem.precision != Precision::kNative) {
      return kTicketBytes + eight_bit::Quantized::in(nullptr, problem).bytes;
    }
    if (sums_by_segment(problem)) {
      return kTicketBytes + with_modified_shape(problem, [&]<ForwardShape kShape> {
               return running_sums_bytes(kShape);
             });
    }
    const mask::Tiling tiling = forward_tiling(problem);
    const int splits = splits_of(problem, tiling);
    if (splits == 1 && !may_draw_tickets(problem, tiling)) return 0;
    return RowResults::workspace_bytes(problem.size, splits);
  }

  void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
               Stream stream) const override {
    if (needs_modified_shape(problem))
      return run_modified_forward(problem, plan, workspace, stream);
    const auto native = problem.residual == nullptr ? run_forward<false> : run_forward<true>;
    const auto run = problem.precision == Precision::kNative ? native : run_eight_bit;
    run(problem, plan, workspace, stream);
  }

  [[nodiscard]] mask::Tiling backward_tiling(const BackwardProblem& problem) const override {
    return with_backward_shape(problem.forward, [&]<auto kShape> {
      return backward_tiling_of({kShape.rows, kShape.keys});
    });
  }

  [[nodiscard]] std::size_t backward_workspace(const BackwardProblem& problem) const override {
    return with_backward_shape(problem.forward, [&]<auto kShape> {
      return kShape.workspace(problem.forward, nullptr).bytes();
    });
  }

  void backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                Stream stream) const override {
    const auto usual = problem.forward.modifiers.any() ? run_modified_backward : run_backward;
    const auto run = problem.forward.size.is_wide() ? run_wide_backward : usual;
    run(problem, plan, workspace, stream);
  }
};

}  // namespace
}  // namespace sm90

const Engine& sm90_engine() {
  static const sm90::HopperEngine engine;
  return engine;
}

}  // namespace tilesieve::attn
