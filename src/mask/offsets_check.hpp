// What makes the offsets of packed sequences bad, stated once for the host and the GPU.
#pragma once

#include <cstdint>

#include "core/late_errors.hpp"
#include "mask/integers.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::mask {

// A hw::ValueCheck of the rows' offsets, and then the keys'.
struct OffsetsCheck {
  struct Side {
    Integers offsets;
    const char* name;
    int length;  // of the token axis

    [[nodiscard]] TS_HOST_DEVICE std::int64_t at(int index) const {
      return index < 0 ? 0 : offsets.at(0, 0, index);
    }
  };

  Side rows;
  Side keys;
  int entries;  // on each side
  decltype(LateError::explain) explain;

  [[nodiscard]] TS_HOST_DEVICE int count() const { return 2 * entries; }

  [[nodiscard]] TS_HOST_DEVICE bool is_bad(int position) const {
    const Side& side = position < entries ? rows : keys;
    const int index = position % entries;
    const std::int64_t offset = side.at(index);
    if (offset < side.at(index - 1) || offset > side.length) return true;
    return index == 0 && offset > 0 && could_be_lengths(side);
  }

  [[nodiscard]] TS_HOST_DEVICE LateError error_at(int position) const {
    const Side& side = position < entries ? rows : keys;
    const int index = position % entries;
    return {explain, side.name, index, side.at(index), side.at(index - 1), side.length};
  }

 private:
  // Lengths may happen to ascend. Offsets that skip the first tokens pass only if they add up to
  // more than lengths could.
  [[nodiscard]] TS_HOST_DEVICE bool could_be_lengths(const Side& side) const {
    std::int64_t left = side.length;
    for (int index = 0; index < entries && left >= 0; ++index) {
      left -= clamp_to<std::int64_t>(side.at(index), 0, side.length);
    }
    return left >= 0;
  }
};

// A verdict is an int on the GPU that is nonzero if a mask was made from bad values. These only
// enqueue work.
void judge_on_gpu(const OffsetsCheck& check, int* verdict, Stream stream);
// Null stands for a verdict of 0.
void join_verdicts_on_gpu(const int* a, const int* b, int* either, Stream stream);

}  // namespace tilesieve::mask
