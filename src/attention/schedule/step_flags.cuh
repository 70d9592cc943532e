// What every step of either pass says of itself. A step is one live tile of a work item.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace tilesieve::attn {

struct StepFlags {
  static constexpr std::uint32_t kFirst = 1;       // of its work item
  static constexpr std::uint32_t kLast = 2;        // of its work item
  static constexpr std::uint32_t kPartial = 4;     // some of its pairs are hidden
  static constexpr std::uint32_t kStop = 8;        // not a step: the work has run out
  static constexpr std::uint32_t kFirstFree = 16;  // this bit and those above are a pass's own

  std::uint32_t bits;

  static TS_DEVICE StepFlags of(bool first, bool last) {
    return {(first ? kFirst : 0) | (last ? kLast : 0)};
  }
  [[nodiscard]] TS_DEVICE bool has(std::uint32_t any_of) const { return (bits & any_of) != 0; }
  [[nodiscard]] TS_DEVICE bool first() const { return has(kFirst); }
  [[nodiscard]] TS_DEVICE bool last() const { return has(kLast); }
  [[nodiscard]] TS_DEVICE bool partial() const { return has(kPartial); }
  [[nodiscard]] TS_DEVICE bool stop() const { return has(kStop); }
};

}  // namespace tilesieve::attn
