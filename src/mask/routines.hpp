// The routines that make and read masks, gathered for each place where they can run.
#pragma once

#include "mask/bitmaps/pattern.hpp"
#include "mask/intervals/fill.hpp"
#include "mask/planner.hpp"

namespace tilesieve::mask {

struct Routines {
  decltype(&fill_on_gpu) fill;
  decltype(&expand_on_gpu) expand;
  decltype(&plan_on_gpu) plan;
  decltype(&survey_on_gpu) survey;
  decltype(&pack_on_gpu) pack;
  decltype(&fill_cells_on_gpu) fill_cells;  // null on the CPU, which has no wait to avoid
};

// The kernels of the library that this is compiled into: the GPU's, or the simulator's.
inline const Routines& kernel_routines() {
  static constexpr Routines kKernels{fill_on_gpu,   expand_on_gpu, plan_on_gpu,
                                     survey_on_gpu, pack_on_gpu,   fill_cells_on_gpu};
  return kKernels;
}

// Those of the CPU, or of a GPU. Throws for a GPU that the library has no kernels for.
const Routines& routines_for(Device device);

}  // namespace tilesieve::mask
