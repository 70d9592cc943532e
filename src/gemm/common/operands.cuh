#pragma once

#include <cstdint>

#include "gemm/problem.hpp"
#include "hw/tile.cuh"

namespace tilesieve::gemm {

// One step of a tile's operands, in shared memory.
template <class Config>
struct Operands {
  hw::Tile<std::uint8_t, Config::kTokens, kStepDepth> tokens;
  hw::Tile<std::uint8_t, Config::kChannels, kStepDepth> channels;
};

}  // namespace tilesieve::gemm
