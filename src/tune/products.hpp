// What the public products do with a checked call. They stand above the tuner, which they ask how
// to run, and for that reason are not in gemm/.
#pragma once

#include "gemm/api/product.hpp"
#include "tilesieve/fp8_tuning.hpp"

namespace tilesieve::tune {

void run(const gemm::Product& product, bool tunes_first, Workspace workspace, Stream stream);

}  // namespace tilesieve::tune
