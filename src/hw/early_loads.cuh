// What a kernel that starts early needs in order to load, rather than prefetch, while it waits.
#pragma once

#include <cstdint>

#include "hw/hw.cuh"

namespace tilesieve::hw {

// A `tma_load` whose bytes nobody reads, so it may come before `wait_for_previous_kernel`. A
// prefetch stops in the half of L2 that is next to the memory; this goes on to the SM's own half.
TS_DEVICE void tma_touch(SharedAddress to, const TensorMap& map, Coordinates<3> at, Barrier& filled,
                         Site site = {}) {
#ifdef TILESIEVE_SIM
  wait_for_previous_kernel(site);  // it would report the read, and need only check the write
#endif
  tma_load(to, map, at, filled, Eviction::kNormal, site);
}

// For a word that tells the next kernel something sooner than this one's end would. They order
// nothing, and the simulator never finds the word set.
TS_DEVICE void set_word([[maybe_unused]] std::uint64_t* word,
                        [[maybe_unused]] std::uint64_t value) {
#ifndef TILESIEVE_SIM
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
#endif
}

TS_DEVICE bool word_is([[maybe_unused]] const std::uint64_t* word,
                       [[maybe_unused]] std::uint64_t value) {
#ifdef TILESIEVE_SIM
  return false;
#else
  std::uint64_t found;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(found) : "l"(word) : "memory");
  return found == value;
#endif
}

// Tells another warp that it may as well stop. It orders nothing, and the simulator never sees it.
class StopSignal {
 public:
  // Before a sync_block.
  TS_DEVICE void init() { write(0); }
  TS_DEVICE void raise() { write(1); }

  [[nodiscard]] TS_DEVICE bool is_raised() const {
    std::uint32_t raised = 0;
#ifndef TILESIEVE_SIM
    asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(raised) : "r"(address_of(word_).offset));
#endif
    return raised != 0;
  }

 private:
  TS_DEVICE void write([[maybe_unused]] std::uint32_t value) {
#ifndef TILESIEVE_SIM
    asm volatile("st.volatile.shared.u32 [%0], %1;" ::"r"(address_of(word_).offset), "r"(value));
#endif
  }

  [[maybe_unused]] Shared<std::uint32_t> word_;
};

}  // namespace tilesieve::hw
