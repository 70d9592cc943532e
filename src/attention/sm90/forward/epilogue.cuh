// How an item's results leave a math warp of the forward kernel. Its totals are known a step before
// its output.
#pragma once

#include "attention/common/modified_rows.cuh"
#include "attention/sm90/forward/layout.cuh"
#include "attention/sm90/forward/running_sums.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
class ForwardEpilogue {
 public:
  using Output = typename F::OutputProduct;

  TS_DEVICE ForwardEpilogue(const typename F::Params& params, typename F::SharedMemory& shared,
                            int warp)
      : params_(params), shared_(shared), warp_(shared, warp) {}

  TS_DEVICE void forget_totals() { totals_ = {}; }

  // Has no branch, so that its long chains run beside the search for the next item's maxima.
  TS_DEVICE void finish_softmax(typename Output::Softmax& softmax, LargestScores& largest,
                                bool tracks_largest, unsigned item, bool stores) {
    const RowResults& results = params_.results;
    const SlabPlace place = warp_.place_of(item);
    totals_ = softmax.finish(results.sinks_of(place.slab));
    softmax.reset();
    stores &= warp_.first_channel() == 0;
    results.store_totals(place, totals_, stores);
    if (tracks_largest && stores) {
      results.store_numbers(place.slab, params_.row_maxima,
                            largest.of_quad(params_.modifier.to_logit()));
      if (!F::kFolds || Segment::is_last(place.part.segment)) largest = {};
    }
  }

  TS_DEVICE void store_output(Output& output, const Dropout& dropout, int staging, unsigned item) {
    hw::stamp(hw::Stage::kStore);
    const RowResults& results = params_.results;
    const auto& sums = output.finish(params_, shared_.queue, totals_.sum);
    const SlabPlace place = warp_.place_of(item);
    const Slab& slab = place.slab;
    if (slab.queries.empty()) return;
    if constexpr (F::kMaySplit) {
      if (place.part.is_split()) [[unlikely]] {
        return results.store_partial<F::kPartChannels>(place, sums, output.rounded_sums(),
                                                       warp_.first_channel());
      }
    }
    if constexpr (F::kFolds) {
      if (place.part.segment != 0) [[unlikely]] {
        fold_segment(output, place);
        output.pin();  // or the compiler makes copies of it, which spill
        if (!Segment::is_last(place.part.segment)) return;
      }
    }
    if constexpr (F::kPaged) totals_.amplify(shared_.paged_keys.load(item).gain);
    send_rows<F::kPartChannels>(sums, output_factors(totals_, dropout),
                                shared_.output.staging[staging], params_.out_map,
                                {slab.batch, slab.queries, slab.head}, warp_.first_channel());
    // After the fence of those rows, which would wait for these stores.
    if constexpr (F::kKeepsResidual) {
      if (!F::kModifies || results.residual != nullptr) {
        results.store_residual<typename F::Element, F::kPartChannels>(
            place, sums, residual_factors(totals_, output.rounded_sums(), dropout),
            warp_.first_channel());
      }
    }
  }

 private:
  // After an item's last segment, the output and the totals are the item's.
  TS_DEVICE void fold_segment(Output& output, const SlabPlace& place) {
    using Running = RunningSums<F::kMathWarps * hw::kWarpSize, typename Output::Output>;
    static_assert(Running::kBlockBytes * kNominalBlocks <= F::kRunningSumsBytes);
    const Running running(params_.running_sums, warp_.index() * hw::kWarpSize + late_lane());
    if ((place.part.segment & Segment::kFollows) != 0) running.fold_into(output.sums(), totals_);
    if (!Segment::is_last(place.part.segment)) return running.keep(output.sums(), totals_);
    const RowResults& results = params_.results;
    totals_ = SoftmaxTotals::of(totals_.shift, totals_.sum, results.sinks_of(place.slab));
    results.store_totals(place, totals_, warp_.first_channel() == 0);
  }

  const typename F::Params& params_;
  typename F::SharedMemory& shared_;
  ForwardWarp<F> warp_;
  SoftmaxTotals totals_{};
};

}  // namespace tilesieve::attn::sm90
