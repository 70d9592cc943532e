// Makes plans, on the CPU or on the GPU, from one source.
#pragma once

#include <cstddef>

#include "mask/plan.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::mask {

// An outline is a Plan with lengths of at least 1, whose arrays are not yet set.

// No slice will have more.
Counts most_counts(const Plan& outline);

// Of an outline with a mask.
std::size_t plan_bytes(const Plan& outline);

// Both fill `storage`, plan_bytes long and 16-byte aligned, and return the plan that reads it.
Plan plan_on_cpu(const Plan& outline, void* storage);

// Only enqueues work. The simulator's library defines this too.
Plan plan_on_gpu(const Plan& outline, void* storage, Stream stream);

}  // namespace tilesieve::mask
