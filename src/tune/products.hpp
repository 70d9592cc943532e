// What the public products do with a checked call. They stand above the tuner, which they ask how
// to run, and for that reason are not in gemm/.
#pragma once

#include <cstdint>

#include "gemm/api/product.hpp"
#include "tilesieve/fp8_tuning.hpp"

namespace tilesieve::tune {

void run(const gemm::Product& product, bool tunes_first, Workspace workspace, Stream stream);

// The same after quantizing by row or group, where `tensors` has the product's `a` and its scale. A
// kernel that can quantize so few tokens itself does, and then leaves those two unwritten. `word`
// is scratch memory like them, for the all-clear.
void run_layer(gemm::Product product, const fp8::QuantizeTensors& tensors,
               const fp8::QuantizeOptions& options, std::uint64_t* word, bool tunes_first,
               Workspace workspace, Stream stream);

}  // namespace tilesieve::tune
