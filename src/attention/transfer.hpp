// Copies between any two layouts. It brings operands into the form that an engine asks for, and
// results back.
#pragma once

#include <cstdint>

#include "attention/strided.hpp"
#include "core/portable.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::attn {

// Fills all of `to`, which is not empty. Where `from` has no element, it receives `filler`.
struct Transfer {
  // Work is shared out in pieces of the last axis, so that few indices need a division.
  static constexpr int kPieceLength = 256;

  Strided to;
  Strided from;
  bool negate = false;
  float filler = 0;

  [[nodiscard]] TS_HOST_DEVICE std::int64_t pieces_per_line() const {
    return ceil_div<std::int64_t>(to.shape[3], kPieceLength);
  }
  [[nodiscard]] TS_HOST_DEVICE std::int64_t piece_count() const {
    return to.shape[0] * to.shape[1] * to.shape[2] * pieces_per_line();
  }

  // Calls `store(address, value)` for every `step`th element of a piece, from `first` on.
  template <class Store>
  TS_HOST_DEVICE void copy_piece(std::int64_t piece, int first, int step, Store store) const {
    const std::int64_t line = piece / pieces_per_line();
    const std::int64_t plane = line / to.shape[2];
    const std::int64_t begin = piece % pieces_per_line() * kPieceLength;
    const std::int64_t end = min_of(begin + kPieceLength, to.shape[3]);
    Strided::Index index{plane / to.shape[1], plane % to.shape[1], line % to.shape[2], 0};
    for (index[3] = begin + first; index[3] < end; index[3] += step) {
      const float value = from.holds(index) ? from.read(index) : filler;
      to.write(index, negate ? -value : value, store);
    }
  }
};

void transfer_on_cpu(const Transfer& transfer, Stream ignored);

// Only enqueues work. The simulator's library defines this too.
void transfer_on_gpu(const Transfer& transfer, Stream stream);

}  // namespace tilesieve::attn
