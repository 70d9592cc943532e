// A wgmma operand of any size whose elements are all one bf16 number.
#pragma once

#include <cstdint>

#include "hw/tile.cuh"

namespace tilesieve::hw {

// One block of eight rows by 16 bytes, which a descriptor without strides repeats.
class alignas(128) ConstantOperand {
 public:
  // By the whole block, before a barrier.
  TS_DEVICE void fill(float number) {
    if (thread_index() >= kWarpSize) return;
    store_shared(address_of(words_[thread_index()]), pack<BFloat16>(number, number));
    fence_async_shared();
  }

  [[nodiscard]] TS_DEVICE SharedOperand<BFloat16, Major::kK> operand() const {
    return {descriptor_start(address_of(*this))};
  }

 private:
  Shared<std::uint32_t> words_[kWarpSize];
};

}  // namespace tilesieve::hw
