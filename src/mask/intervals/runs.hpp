// From any number of runs of hidden rows to the two that a key of an interval mask has.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "mask/state.hpp"

namespace tilesieve::mask {

// The rows hidden from one key, gathered from the top down.
class Runs {
 public:
  // `rows` begins no earlier than those added before. Returns false if it makes a third run.
  bool add(Range rows);

  // In a mask of this shape, laid out so that neighbouring keys tend to use the two runs alike.
  [[nodiscard]] HiddenRows lay_out(int key, const Form& shape, int rows) const;

 private:
  std::array<Range, 2> runs_{};
  int count_ = 0;
};

// An interval mask on `device`. Of `shape`, the sizes and `causal` count.
Mask mask_of_runs(Form shape, std::span<const HiddenRows> keys, Device device, Stream stream);

}  // namespace tilesieve::mask
