// Work on masks of any form that needs their values on the host, and so waits for their device.
#pragma once

#include "mask/bitmaps/cell_table.hpp"
#include "mask/state.hpp"

namespace tilesieve::mask {

// The pairs that two CPU masks both allow, on `device`. `shape` is what they broadcast to.
Mask intersect_on_host(const State& a, const State& b, const Form& shape, Device device,
                       Stream stream);

// A CPU mask as cells. `shape` has its batch and heads, and rows that it fits.
CellTable to_cells(const State& source, const Form& shape);

}  // namespace tilesieve::mask
