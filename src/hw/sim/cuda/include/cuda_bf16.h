#pragma once

#include "simulated/halves.h"

using __nv_bfloat16 = tilesieve::hw::sim::cuda::Half<tilesieve::BFloat16>;
using __nv_bfloat162 = tilesieve::hw::sim::cuda::HalfPair<tilesieve::BFloat16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

TS_SIM_HALF_FUNCTIONS(__nv_bfloat16, __nv_bfloat162, bfloat16)
