// Test inputs that are the same bits on every machine, so that recorded results stay comparable.
#pragma once

#include <cstdint>

#include "tilesieve/tensor.hpp"

namespace tilesieve::lab {

// Fills host memory with bf16, fp16 or fp32 values of mean 0 and variance 1. Each is the sum of
// eight uniform numbers, so it lies within 4.9, and depends on the seed and its index alone.
void fill_gaussian(void* data, DType dtype, std::int64_t count, std::uint64_t seed);

}  // namespace tilesieve::lab
