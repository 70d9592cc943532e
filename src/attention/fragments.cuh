// Numbers as the threads of both passes hold them.
#pragma once

#include <cstdint>
#include <limits>
#include <numbers>

#include "hw/hw.cuh"

namespace tilesieve::attn {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The shift of a row that has seen nothing. Finite, so that it never computes inf - inf.
inline constexpr float kNoShift = std::numeric_limits<float>::lowest();

// Eight 16-bit channels: what a thread moves to or from global memory at once.
using Chunk = hw::Vector<std::uint32_t, 4>;

using Quad = hw::Vector<float, 4>;

// Which of a thread's two rows holds element i of an accumulator.
TS_DEVICE constexpr int row_of_element(int i) { return i / 2 % 2; }
// And which column, from the thread's first.
TS_DEVICE constexpr int column_of_element(int i) { return i / 4 * 8 + i % 2; }

// An accumulator as the left operand of the next product.
template <class Element, int kColumns>
using Fragments = hw::Array<hw::Fragment<Element>, kColumns / 16>;

template <class Element, int kColumns>
TS_DEVICE void round_to_fragments(const hw::Accumulator<kColumns>& from,
                                  Fragments<Element, kColumns>& to) {
  TS_UNROLL
  for (int i = 0; i < from.kSize; i += 2)
    to[i / 8][i / 2 % 4] = hw::pack<Element>(from[i], from[i + 1]);
}

}  // namespace tilesieve::attn
