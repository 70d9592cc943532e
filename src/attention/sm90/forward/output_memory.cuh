// The shared memory on the forward kernel's way from V to the output: the stages of V, what the
// product with them keeps, and the epilogue's staging.
#pragma once

#include "attention/sm90/epilogue.cuh"
#include "attention/sm90/forward/params.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

template <class Element, ForwardShape kShape>
using OutputStaging = SentPanel<Element>[kShape.math_groups * hw::kWarpsPerWarpgroup][min_of(
    ceil_div(kShape.part_channels(), kStagedColumns), kShape.sent_panels)];

template <class Tile, int kStages, class Staging>
struct OutputMemory {
  Tile values[kStages];
  Staging staging;

  [[nodiscard]] TS_DEVICE hw::SharedAddress value_panel(int stage, int index) const {
    return values[stage].panel(index);
  }
};

template <class Memory, class Scratch>
struct WithScratch : Memory {
  Scratch scratch;
};

// One wgmma reads panels that are evenly spaced. Here one panel of scratch follows the two of
// either stage in that way: those of the first lie three apart, around the staging.
template <class Panel, class Staging>
struct SpacedOutputMemory {
  static_assert(sizeof(Staging) == 2 * Panel::kBytes);

  Panel first_value;
  Staging staging;
  Panel other_values[3];
  Panel scratch;

  [[nodiscard]] TS_DEVICE hw::SharedAddress value_panel(int stage, int index) const {
    return first_value.panel(0) + (3 * index + stage * (4 - 2 * index)) * Panel::kBytes;
  }
};

}  // namespace tilesieve::attn::sm90
