// Hopper's forward kernel with other tiles than the library would choose, for sweeps.
#pragma once

#include <cstddef>

#include "attention/problem.hpp"
#include "core/override.hpp"

namespace tilesieve::lab {

// While this lives, the thread's sm90 calls take the compiled tile that is nearest to `wanted`. A
// side of 0 is left open. Only fp16 calls without a residual have a choice.
class NearestTile final : public attn::Engine {
 public:
  explicit NearestTile(mask::TileShape wanted) : wanted_(wanted) {}

  [[nodiscard]] attn::Requirements requirements() const override { return usual_.requirements(); }

  [[nodiscard]] mask::Tiling forward_tiling(const attn::ForwardProblem& problem) const override;
  [[nodiscard]] std::size_t forward_workspace(const attn::ForwardProblem& problem) const override;
  void forward(const attn::ForwardProblem& problem, const mask::Plan& plan, void* workspace,
               Stream stream) const override;

  [[nodiscard]] mask::Tiling backward_tiling(const attn::BackwardProblem& problem) const override {
    return usual_.backward_tiling(problem);
  }
  [[nodiscard]] std::size_t backward_workspace(
      const attn::BackwardProblem& problem) const override {
    return usual_.backward_workspace(problem);
  }
  void backward(const attn::BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                Stream stream) const override {
    usual_.backward(problem, plan, workspace, stream);
  }

 private:
  mask::TileShape wanted_;
  const attn::Engine& usual_ = attn::sm90_engine();
  Override<attn::Engine> in_use_{*this};
};

}  // namespace tilesieve::lab
