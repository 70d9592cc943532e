#pragma once

#include "simulated/halves.h"

using __half = tilesieve::hw::sim::cuda::Half<tilesieve::Float16>;
using __half2 = tilesieve::hw::sim::cuda::HalfPair<tilesieve::Float16>;
using half = __half;
using half2 = __half2;

TS_SIM_HALF_FUNCTIONS(__half, __half2, half)
