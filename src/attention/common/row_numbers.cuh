// Each row's lse and delta as plain numbers, for the backward kernels that read them by thread.
#pragma once

#include "attention/fragments.cuh"
#include "hw/hw.cuh"

namespace tilesieve::attn {

struct alignas(16) RowNumbers {
  float minus_lse;  // in base 2
  float minus_delta;
  // Zero, but where a bias makes lse huge. It is then the row's largest logit, negated, and the
  // first member has only the rest of lse.
  float minus_top;
  float unused;

  // -inf makes every weight of a missing or blind row zero.
  static TS_DEVICE RowNumbers of(float lse, float delta, float /*to_score*/) {
    return {lse == -kInfinity ? lse : -lse * kLog2E, -delta, 0, 0};
  }
  [[nodiscard]] TS_DEVICE float delta() const { return -minus_delta; }
};

// Those of a tile's rows in shared memory, for a thread whose columns they are.
class SharedRowNumbers {
 public:
  TS_DEVICE SharedRowNumbers(hw::SharedAddress first_row, int lane)
      : first_(first_row + lane % 4 * 2 * kBytes) {}

  // These take an element of the scores.
  [[nodiscard]] TS_DEVICE RowNumbers all(int i, hw::Site site = {}) const {
    return hw::load_shared<RowNumbers>(first_ + column_of_element(i) * kBytes, site);
  }
  [[nodiscard]] TS_DEVICE float minus_lse(int i, hw::Site site = {}) const {
    return word(i, 0, site);
  }
  [[nodiscard]] TS_DEVICE float minus_delta(int i, hw::Site site = {}) const {
    return word(i, 1, site);
  }
  [[nodiscard]] TS_DEVICE float minus_top(int i, hw::Site site = {}) const {
    return word(i, 2, site);
  }

 private:
  static constexpr int kBytes = sizeof(RowNumbers);

  [[nodiscard]] TS_DEVICE float word(int i, int which, hw::Site site) const {
    return hw::load_shared<float>(
        first_ + (column_of_element(i) * kBytes + which * int{sizeof(float)}), site);
  }

  hw::SharedAddress first_;
};

}  // namespace tilesieve::attn
