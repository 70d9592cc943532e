// The seam: all that a kernel may ask of the hardware. `ptx/` is the real thing and documents each
// call; `sim/` offers the same names on the CPU.
#pragma once

#include "hw/stages.hpp"
#include "hw/types.hpp"

#ifdef TILESIEVE_SIM
#include "hw/sim/seam.hpp"
#else
#include "hw/ptx/async_copy.cuh"
#include "hw/ptx/barrier.cuh"
#include "hw/ptx/cluster.cuh"
#include "hw/ptx/fp8.cuh"
#include "hw/ptx/int8.cuh"
#include "hw/ptx/launch.cuh"
#include "hw/ptx/math.cuh"
#include "hw/ptx/memory.cuh"
#include "hw/ptx/mma.cuh"
#include "hw/ptx/stamps.cuh"
#include "hw/ptx/thread.cuh"
#include "hw/ptx/tma.cuh"
#include "hw/ptx/wgmma.cuh"
#endif
