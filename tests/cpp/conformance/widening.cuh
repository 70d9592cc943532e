// hw::unpack_e4m3, which has other code before compute capability 8.9.
#pragma once

#include "core/float8.hpp"
#include "suite.cuh"

namespace tilesieve::conformance {

template <int kArchitecture>
struct WidenE4M3 {
  using Params = std::uint32_t*;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = 256;
  static constexpr const char* kName = "widen_e4m3";

  static TS_DEVICE void run(const Params& pairs, SharedMemory& /*shared*/) {
    const int bits = hw::thread_index();
    hw::store_global(pairs + bits,
                     hw::unpack_e4m3(static_cast<std::uint16_t>(bits | (255 - bits) << 8)));
  }
};

template <int kArchitecture>
void widen_e4m3() {
  auto* pairs = allocate<std::uint32_t>(256);
  run<WidenE4M3<kArchitecture>>(pairs);
  for (int bits = 0; bits < 256; ++bits) {
    const auto narrow = [](int of) { return to_float(Float8E4M3{static_cast<std::uint8_t>(of)}); };
    const auto wide = [](std::uint32_t of) {
      return to_float(Float16{static_cast<std::uint16_t>(of)});
    };
    expect_equal(wide(pairs[bits]), narrow(bits), "low", bits);
    expect_equal(wide(pairs[bits] >> 16), narrow(255 - bits), "high", bits);
  }
}

}  // namespace tilesieve::conformance
