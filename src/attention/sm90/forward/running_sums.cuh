// What a math thread keeps of an item's earlier segments (see schedule/splits.cuh). Registers and
// shared memory have no room for it, so it waits in L2. No other thread touches it.
#pragma once

#include <cstddef>

#include "attention/common/softmax.cuh"
#include "attention/work.cuh"

namespace tilesieve::attn::sm90 {

template <int kThreads, class Sums>
class RunningSums {
 public:
  static constexpr int kQuads = Sums::kSize / 4 + 1;  // of a thread
  static constexpr std::size_t kBlockBytes = sizeof(Quad) * kQuads * kThreads;

  TS_DEVICE RunningSums(Quad* memory, int thread)
      : own_(memory + (hw::block_index() * kQuads * kThreads + thread)) {}

  TS_DEVICE void keep(const Sums& sums, const SoftmaxTotals& totals) const {
    hw::store_global(own_, Quad{totals.shift[0], totals.shift[1], totals.sum[0], totals.sum[1]});
    TS_UNROLL
    for (int i = 0; i < Sums::kSize; i += 4)
      hw::store_global(quad_of(i), Quad{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  }

  // Leaves the totals' `normalizer` and `lse` out of date.
  TS_DEVICE void fold_into(Sums& sums, SoftmaxTotals& totals) const {
    const Quad earlier = hw::load_global(own_);
    const hw::Array<Fold, 2> folds{Fold::of(earlier[0], totals.shift[0]),
                                   Fold::of(earlier[1], totals.shift[1])};
    totals.shift = {folds[0].shift, folds[1].shift};
    totals.sum = {folds[0](earlier[2], totals.sum[0]), folds[1](earlier[3], totals.sum[1])};
    TS_UNROLL
    for (int first = 0; first < Sums::kSize; first += 4) {
      const Quad kept = hw::load_global(quad_of(first));
      TS_UNROLL
      for (int i = first; i < first + 4; ++i)
        sums[i] = folds[row_of_element(i)](kept[i - first], sums[i]);
    }
  }

 private:
  [[nodiscard]] TS_DEVICE Quad* quad_of(int element) const {
    return own_ + (element / 4 + 1) * kThreads;
  }

  Quad* own_;
};

}  // namespace tilesieve::attn::sm90
