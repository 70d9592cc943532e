// Lays a checked call out in a workspace, and runs it.
#pragma once

#include <cstddef>

#include "attention/api/backend_ops.hpp"
#include "attention/api/call.hpp"
#include "attention/api/staging.hpp"

namespace tilesieve::attn {

class Execution {
 public:
  // Touches no memory. With a null workspace, it can be measured but not run.
  Execution(const Call& call, void* workspace);

  [[nodiscard]] std::size_t workspace_bytes() const { return staging_.bytes(); }

  // The engine's tile; zeros for a call without rows.
  [[nodiscard]] mask::TileShape tile() const { return outline_.tile; }

  void run(Stream stream) const;

 private:
  [[nodiscard]] bool has_rows() const;
  void lay_out_forward_tensors();
  void lay_out_gradients();
  void lay_out_plan();
  void clear_gradients();
  void run_with_plan(Stream stream) const;
  void run_engine(const mask::Plan& plan, Stream stream) const;

  const Call& call_;
  const BackendOps& ops_;
  Staging staging_;
  BackwardProblem problem_;  // a forward call fills in `forward` alone
  void* engine_workspace_ = nullptr;
  mask::Plan outline_;

  // A varlen call keeps its mask and plan in the workspace.
  mask::HiddenRows* packed_rows_ = nullptr;
  void* packed_plan_ = nullptr;
};

}  // namespace tilesieve::attn
