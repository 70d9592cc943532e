// What the forward kernel's roles share when keys and values come from pages.
#pragma once

#include "attention/common/paged_bits.cuh"
#include "attention/sm90/forward/layout.cuh"

namespace tilesieve::attn::sm90 {

// Of the dense call's members, those about a plan and its schedule stay empty.
struct PagedParams : ForwardParams {
  PagedSchedule paged;
  int box_rows;  // of the maps of the pages; 0 if TMA cannot read them
};

template <class ElementType, ForwardShape kShape>
struct PagedForward : Forward<ElementType, kShape> {
  using Base = Forward<ElementType, kShape>;
  using Params = PagedParams;
  static constexpr bool kPaged = true;
  static constexpr bool kJoinsLoads = false;
  static constexpr bool kFolds = true;

  // A block always has three warpgroups. One warp schedules, and the others that do no math load.
  static constexpr int kSupportGroups = 3 - kShape.math_groups;
  static constexpr int kTilesPerStep = kShape.values_in_keys ? 1 : 2;
  static constexpr int kLoaders =
      min_of(kSupportGroups * hw::kWarpsPerWarpgroup - 1, kShape.key_stages* kTilesPerStep);
  // Of an e4m3 cache, they convert what the others load. Where there are none, the loaders do.
  static constexpr int kWideners = kSupportGroups > 1 ? hw::kWarpsPerWarpgroup : 0;
  static constexpr int kMathRegisters =
      (504 - kSupportGroups * kShape.support_registers) / kShape.math_groups / 8 * 8;

  struct SharedMemory : Base::SharedMemory {
    ItemSlots<PagedKeys, ForwardQueue::kSlots> paged_keys;
    // Tiles of e4m3 that have yet to be widened. Their stages are freed through the other rings.
    hw::Ring<Base::kKeyStages> landed_keys;
    hw::Ring<Base::kKeyStages> landed_values;

    TS_DEVICE void init_barriers(const Params& params) {
      const int wideners = wideners_of(params);
      Base::SharedMemory::init_barriers(loaders_of(params) + wideners, max_of(wideners, 1));
      if (!params.paged.keys.is_fp8()) return;
      landed_keys.init(1, 1);
      landed_values.init(1, 1);
    }
  };

  static TS_DEVICE int wideners_of(const Params& params) {
    return params.paged.keys.is_fp8() ? kWideners : 0;
  }
  static TS_DEVICE int loaders_of(const Params& params) {
    return wideners_of(params) > 0 ? kSupportGroups * hw::kWarpsPerWarpgroup - 1 - kWideners
                                   : kLoaders;
  }

  static TS_DEVICE HiddenScores<Base::kKeys> hidden(const Params& params, const PagedKeys& item,
                                                    const Slab& slab, int first_key) {
    return hidden_in_request<Base::kKeys>(params.paged, item, slab, first_key, late_lane());
  }
};

}  // namespace tilesieve::attn::sm90
