// Builds a mask from its boolean form, a piece at a time, so that the whole never exists.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "mask/bitmaps/cell_table.hpp"

namespace tilesieve::mask {

class Piecewise {
 public:
  using Piece = std::array<Range, 4>;  // of batch entries, heads, rows and keys

  // Checks the sizes, and that the mask can be made on `device` now.
  Piecewise(std::int64_t batch, std::int64_t heads, std::int64_t q_len, std::int64_t kv_len,
            Device device, Stream stream);

  // The piece to be added next, if any is left.
  [[nodiscard]] std::optional<Piece> next() const;

  // `visible` has the next piece's shape, or 1 for any axis, on any device. Errors call it `name`.
  void add(const TensorView& visible, const char* name, Stream stream);

  [[nodiscard]] Mask finish(Stream stream) const { return table_.finish(device_, stream); }

 private:
  CellTable table_;
  Device device_;
  std::array<int, 4> sizes_;
  std::array<int, 4> steps_{};
  std::array<int, 4> origin_{};
};

}  // namespace tilesieve::mask
