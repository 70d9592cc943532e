// Hands a call's tensors to an engine: as they are where it can read them, and otherwise as copies
// in the workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "attention/problem.hpp"
#include "attention/transfer.hpp"

namespace tilesieve::attn {

enum class Role : std::uint8_t { kInput, kNegatedInput, kZeroedInput, kOutput };

// Missing axes are added in front.
Strided strided(const TensorView& view);

class Staging {
 public:
  // With a null workspace, this only counts bytes. `alignment` is the engine's requirement.
  Staging(void* workspace, int alignment);

  // 256-byte aligned.
  void* reserve(std::size_t bytes);

  // `view`, [batch, rows, heads, channels] or without a batch, zero-padded to the given extents.
  Operand operand(const TensorView& view, Role role, int rows, int channels);

  // `view` as contiguous fp32; null for none.
  float* floats(const std::optional<TensorView>& view, Role role);

  // `view` as ScoreModifiers::bias must be. A copy holds each element once.
  Strided bias(const TensorView& view);

  // Has the output `view` filled.
  void fill(const TensorView& view, float value);

  // Enough for a workspace at any address.
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] const std::vector<Transfer>& copies_in() const { return copies_in_; }
  [[nodiscard]] const std::vector<Transfer>& copies_out() const { return copies_out_; }

 private:
  [[nodiscard]] bool engine_can_read(const Strided& tensor) const;
  Strided stand_in(const Strided& tensor, Role role, DType dtype, const Strided::Index& shape);

  std::uintptr_t base_;
  std::size_t used_ = 0;
  int alignment_;
  std::vector<Transfer> copies_in_;
  std::vector<Transfer> copies_out_;
};

}  // namespace tilesieve::attn
