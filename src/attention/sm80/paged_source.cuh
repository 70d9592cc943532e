// The forward kernel's keys and values, from pages. See DenseSource.
#pragma once

#include "attention/common/paged_bits.cuh"
#include "attention/common/paged_call.cuh"
#include "attention/sm80/forward.cuh"

namespace tilesieve::attn::sm80 {

// Of the dense call's members, only `q`, `out` and `results` are filled in.
struct PagedParams : ForwardParams {
  PagedSchedule paged;
};

template <class Element, ForwardShape kShape>
class PagedSource {
  static constexpr int kKeys = kShape.keys;
  static constexpr int kOwnRows = kKeys / kShape.warps;  // of a tile, that a warp copies

  template <class Tile>
  using Gathered = PagedRows<Element, kOwnRows, kKeys, Tile::kPanels>;

 public:
  using Params = PagedParams;
  using Item = PagedItem;
  static constexpr const char* kName = "sm80_paged_attention";
  static constexpr bool kTrains = false;

  class Steps {
   public:
    TS_DEVICE Steps(const Params& /*params*/, const SharedItem<Item>& item) : item_(item) {}

    TS_DEVICE KeyStep first() {
      tile_ = item_.load().tiles.begin;
      return next();
    }

    TS_DEVICE KeyStep next() {
      const Item item = item_.load();
      const int tile = tile_++;
      return {tile < item.tiles.end ? tile * kKeys : -1, is_partial<kKeys>(tile, item.whole)};
    }

   private:
    const SharedItem<Item>& item_;
    int tile_ = 0;
  };

  struct Bits {
    TS_DEVICE void fetch(const Params& /*params*/, const Item& /*item*/, int /*first_key*/) {}

    [[nodiscard]] TS_DEVICE auto make(const Params& params, const Item& item, int /*first_slab*/,
                                      int first_key) const {
      return [&params, &item, first_key](int slab) {
        return hidden_in_request<kKeys>(params.paged, item.keys,
                                        Slab::of(item.rows, params.results.packing, slab),
                                        first_key, late_lane());
      };
    }
  };

  struct Tickets {
    const Params& params;

    [[nodiscard]] TS_DEVICE int count() const {
      return hw::load_global(&params.paged.summary->tickets);
    }
    [[nodiscard]] TS_DEVICE Item item(int ticket) const {
      return params.paged.item<kShape.rows(), kKeys>(ticket);
    }
  };

  static TS_DEVICE int first_key(const Item& item) { return item.tiles.begin * kKeys; }

  template <class Tile>
  static TS_DEVICE void copy(const Params& params, const Item& item, Half half, Tile& tile,
                             int first_key) {
    const PagedSchedule& schedule = params.paged;
    Gathered<Tile>(schedule.requests, cache_of(params, half), item.keys.owner, first_key + top(),
                   &schedule.summary->complaints)
        .copy_to(TileRows::of(tile, top()));
  }

  template <class Tile>
  static TS_DEVICE void complete(const Params& params, Half half, Tile& tile) {
    if (!cache_of(params, half).is_fp8()) return;
    hw::sync_warp();
    Gathered<Tile>::widen(TileRows::of(tile, top()));
  }

  static TS_DEVICE ScoreScale scale(const Params& params, const SharedItem<Item>& item) {
    const PagedKeys keys = item.load().keys;
    return {keys.to_exponent, keys.to_tanh, params.paged.scale.capped};
  }

  static TS_DEVICE KeyPart part(const Params& /*params*/, const Item& item) {
    return KeyPart::of(item.rows.split, item.keys.splits, item.keys.splits);
  }

  static TS_DEVICE float gain(const SharedItem<Item>& item) { return item.load().keys.gain; }

 private:
  static TS_DEVICE int top() { return static_cast<int>(own_index() / hw::kWarpSize) * kOwnRows; }

  static TS_DEVICE const Pages& cache_of(const Params& params, Half half) {
    return half == Half::kKeys ? params.paged.keys : params.paged.values;
  }
};

template <class Element, ForwardShape kShape>
void launch_paged_kernel(const PagedProblem& problem, const PagedLayout& layout, Stream stream) {
  const PagedParams params{
      {.q = problem.forward.q, .out = problem.forward.out, .results = layout.results},
      layout.schedule};
  launch_paged<Element, /*kStartsEarly=*/false>(problem, layout, stream, [&] {
    hw::launch<ForwardKernel<Element, kShape, PagedSource>>(layout.schedule.usual_tickets(), params,
                                                            stream);
  });
}

}  // namespace tilesieve::attn::sm80
