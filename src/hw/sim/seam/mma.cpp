#include "hw/sim/seam/mma.hpp"

#include "hw/sim/machine.hpp"
#include "hw/sim/vector_widths.hpp"

namespace tilesieve::hw::sim {
namespace {

constexpr int kSide = 16;
constexpr int kMostDepth = 32;

using Row = float __attribute__((vector_size(kSide * sizeof(float))));
using Operand = float[kMostDepth][kSide];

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

TS_FOR_EACH_VECTOR_WIDTH void multiply(const Operand& left, const Operand& right, int depth,
                                       float (&product)[kSide][kSide]) {
  constexpr int kTall = 4;
  for (int row = 0; row < kSide; row += kTall) {
    Row sums[kTall] = {};
    for (int k = 0; k < depth; ++k) {
      Row b_row;
      __builtin_memcpy(&b_row, right[k], sizeof(Row));
      for (int i = 0; i < kTall; ++i) sums[i] += left[k][row + i] * b_row;
    }
    __builtin_memcpy(&product[row], sums, sizeof(sums));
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
    float product[kSide][kSide];
    multiply(left, right, kMostDepth / a.format.bytes, product);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      float* const own = of(lane).d;
      for (int i = 0; i < 8; ++i) {
        own[i] += product[i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2];
      }
    }
  });
}

}  // namespace tilesieve::hw::sim
