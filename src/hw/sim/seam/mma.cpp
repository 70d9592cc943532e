#include "hw/sim/seam/mma.hpp"

#include "hw/sim/machine.hpp"

namespace tilesieve::hw::sim {
namespace {

constexpr int kSide = 16;
constexpr int kMaxDepth = 32;

using Row = float __attribute__((vector_size(kSide * sizeof(float))));
using Operand = float[kMaxDepth][kSide];

// `depth_bit` is the bit of a word's index that picks a half of the depth; the other picks a half
// of the side.
void gather(HeldOperand held, int lane, int depth_bit, Operand& to) {
  const int per_word = 4 / held.format.bytes;
  float values[kSide];
  held.format.widen(held.words, values);
  for (int word = 0; word < 4; ++word) {
    const int k = ((word >> depth_bit & 1) * 4 + lane % 4) * per_word;
    const int across = (word >> (1 - depth_bit) & 1) * 8 + lane / 4;
    for (int i = 0; i < per_word; ++i) to[k + i][across] = values[word * per_word + i];
  }
}

}  // namespace

void execute_mma(float* d, HeldOperand a, HeldOperand b,
                 Site site) {  // NOLINT(*-non-const-parameter)
  struct Lane {
    float* d;
    HeldOperand a;
    HeldOperand b;
  } mine{d, a, b};
  Thread& thread = this_thread();
  meet(thread, thread.warp->meeting, "mma", site, mine, [&](auto of) {
    Operand left;
    Operand right;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      gather(of(lane).a, lane, 1, left);
      gather(of(lane).b, lane, 0, right);
    }
    for (int row = 0; row < kSide; ++row) {
      Row sums{};
      for (int k = 0; k < kMaxDepth / a.format.bytes; ++k) {
        Row b_row;
        __builtin_memcpy(&b_row, right[k], sizeof(Row));
        sums += left[k][row] * b_row;
      }
      for (int column = 0; column < kSide; ++column) {
        of(row % 8 * 4 + column % 8 / 2).d[column / 8 * 4 + row / 8 * 2 + column % 2] +=
            sums[column];
      }
    }
  });
}

}  // namespace tilesieve::hw::sim
