// Copies between any two layouts. It brings operands into the form that an engine asks for, and
// results back.
#pragma once

#include <cstdint>

#include "core/float16.hpp"
#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "hw/types.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::attn {

// Four axes of bf16, fp16 or fp32.
struct Strided {
  using Index = hw::Array<std::int64_t, 4>;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Index shape{};
  Index strides{};

  template <class Element>
  [[nodiscard]] TS_HOST_DEVICE Element* at(const Index& index) const {
    return static_cast<Element*>(data) + index[0] * strides[0] + index[1] * strides[1] +
           index[2] * strides[2] + index[3] * strides[3];
  }
  [[nodiscard]] TS_HOST_DEVICE bool holds(const Index& index) const {
    return index[0] < shape[0] && index[1] < shape[1] && index[2] < shape[2] && index[3] < shape[3];
  }
};

// Fills all of `to`, which is not empty. Where `from` has no element, it receives 0.
struct Transfer {
  // Work is shared out in pieces of the last axis, so that few indices need a division.
  static constexpr int kPieceLength = 256;

  Strided to;
  Strided from;
  bool negate = false;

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
      const float value = negate ? -source(index) : source(index);
      if (to.dtype == DType::kBFloat16) {
        store(to.at<BFloat16>(index), from_float<BFloat16>(value));
      } else if (to.dtype == DType::kFloat16) {
        store(to.at<Float16>(index), from_float<Float16>(value));
      } else {
        store(to.at<float>(index), value);
      }
    }
  }

 private:
  [[nodiscard]] TS_HOST_DEVICE float source(const Strided::Index& index) const {
    if (!from.holds(index)) return 0;
    if (from.dtype == DType::kBFloat16)
      return to_float(hw::load_constant(from.at<BFloat16>(index)));
    if (from.dtype == DType::kFloat16) return to_float(hw::load_constant(from.at<Float16>(index)));
    return hw::load_constant(from.at<float>(index));
  }
};

void transfer_on_cpu(const Transfer& transfer, Stream ignored);

// Only enqueues work. The simulator's library defines this too.
void transfer_on_gpu(const Transfer& transfer, Stream stream);

}  // namespace tilesieve::attn
