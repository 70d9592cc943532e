// The seam on the CPU. Each header mirrors the one in hw/ptx that documents its calls.
#pragma once

#include "hw/sim/seam/async_copy.hpp"
#include "hw/sim/seam/barrier.hpp"
#include "hw/sim/seam/cluster.hpp"
#include "hw/sim/seam/fp8.hpp"
#include "hw/sim/seam/int8.hpp"
#include "hw/sim/seam/launch.hpp"
#include "hw/sim/seam/math.hpp"
#include "hw/sim/seam/memory.hpp"
#include "hw/sim/seam/mma.hpp"
#include "hw/sim/seam/thread.hpp"
#include "hw/sim/seam/tma.hpp"
#include "hw/sim/seam/wgmma.hpp"
