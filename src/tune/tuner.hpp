// Finds the fastest way to run a product.
#pragma once

#include "gemm/engine.hpp"
#include "tilesieve/fp8_tuning.hpp"
#include "tune/cache_file.hpp"

namespace tilesieve::tune {

// Times the candidates that the cost model does not rule out, then its finalists against each
// other. The fastest whose output is right wins. `device` is the current one.
Entry search(const gemm::Engine& engine, const gemm::Problem& problem, Device device);

// Searches at the M of the problem's bucket, and records the result; unless the cache has one.
fp8::TuningResult tune(const gemm::Engine& engine, gemm::Problem problem, Device device,
                       bool again);

}  // namespace tilesieve::tune
