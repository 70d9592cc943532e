// CUDA C++ on the simulator. As under nvcc, every program starts with this header.
#pragma once

// These choose by __CUDACC__ and __CUDA_ARCH__, so they come before both are defined.
#include "hw/host_or_device.hpp"

#include "simulated/atomics.h"
#include "simulated/intrinsics.h"
#include "simulated/language.h"
#include "simulated/runtime.h"
#include "simulated/synchronization.h"
#include "simulated/vectors.h"

// The file is compiled once, so code for both sides takes the device's branch.
#define __CUDACC__ 1
#define __CUDA_ARCH__ 900
