// Division by a number that the host knows. A kernel's own takes over 100 cycles, and several in a
// row stand between a block's start and its first load.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"

namespace tilesieve::gemm {

// Exact for dividends below 2^31.
class FastDivisor {
 public:
  explicit FastDivisor(int divisor)
      : shift_(31 + static_cast<int>(std::bit_width(divisor - 1U))),
        multiplier_(ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, divisor)) {}

  friend TS_HOST_DEVICE int operator/(unsigned dividend, const FastDivisor& divisor) {
    return static_cast<int>(std::uint64_t{dividend} * divisor.multiplier_ >> divisor.shift_);
  }

 private:
  int shift_;
  std::uint32_t multiplier_;
};

}  // namespace tilesieve::gemm
