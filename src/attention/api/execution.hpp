// Lays a checked call out in a workspace, and runs it.
#pragma once

#include <cstddef>
#include <optional>

#include "attention/api/backend_ops.hpp"
#include "attention/api/call.hpp"
#include "attention/api/staging.hpp"
#include "attention/serving/problem.hpp"

namespace tilesieve::attn {

class Execution {
 public:
  // Touches no memory. With a null workspace, it can be measured but not run.
  Execution(const Call& call, void* workspace);

  [[nodiscard]] std::size_t workspace_bytes() const { return staging_.bytes(); }

  // The forward kernel's tile; zeros for a call without rows.
  [[nodiscard]] mask::TileShape tile() const { return forward_.outline.tile(); }

  void run(Stream stream) const;

 private:
  struct Pass {
    mask::Plan outline;
    void* workspace = nullptr;     // the engine's
    void* plan_storage = nullptr;  // a call with intervals of its own plans in the workspace
  };

  [[nodiscard]] bool has_rows() const;
  [[nodiscard]] mask::KeyOrigin key_origin() const;
  [[nodiscard]] Masking masking() const;
  void lay_out_forward_tensors();
  void lay_out_gradients();
  void lay_out_repeat();
  Pass lay_out_pass(const mask::Tiling& tiling, std::size_t workspace_bytes);
  Operand queries_for_forward(ForwardProblem& problem);
  void fill_results_without_rows();
  void fill_own_rows(Stream stream) const;
  template <class Run>
  void with_plan(const Pass& pass, Stream stream, Run run) const;

  const Call& call_;
  const BackendOps& ops_;
  Staging staging_;
  mask::HiddenRows* own_rows_ = nullptr;  // intervals, of a call without a Mask
  BackwardProblem problem_;               // a forward call fills in `forward` alone
  // What the forward pass solves. A backward call runs it only if it has no residual.
  std::optional<ForwardProblem> forward_problem_;
  Pass forward_;
  std::optional<PagedProblem> decoding_step_;  // instead of that pass
  Pass backward_;
};

}  // namespace tilesieve::attn
