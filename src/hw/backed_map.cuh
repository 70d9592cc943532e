// Tensor maps whose axes reach further than their tensor.
#pragma once

#include <cstdint>

#include "hw/hw.cuh"

namespace tilesieve::hw {

// Where a map's axes span 128 KiB, the copy engine may touch all of that from its address. NVIDIA's
// driver notes give this remedy for a tensor of fewer `bytes`.
inline TensorMap make_tensor_map(const TensorMapSpec& spec, [[maybe_unused]] std::int64_t bytes) {
  TensorMap map = make_tensor_map(spec);
#ifndef TILESIEVE_SIM
  constexpr std::uint64_t kIsLarge = std::uint64_t{1} << 21;
  if (bytes < 128 * 1024) map.encoded.opaque[1] &= ~kIsLarge;
#endif
  return map;
}

}  // namespace tilesieve::hw
