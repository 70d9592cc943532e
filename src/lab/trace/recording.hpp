#pragma once

#include <functional>
#include <vector>

#include "hw/stages.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::trace {

// Calls `work` `calls` times with the traced kernels in use, and returns what the warps of `block`
// stamped during the last call. `work` uses the default stream of `device`, and launches one kernel
// that stamps.
std::vector<hw::WarpStamps> record(Device device, unsigned block, int calls,
                                   const std::function<void()>& work);

}  // namespace tilesieve::trace
