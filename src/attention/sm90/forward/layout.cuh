// What the roles of the forward kernel share: its parts, its sizes and its shared memory.
#pragma once

#include <cstddef>
#include <type_traits>

#include "attention/common/tile_bits.cuh"
#include "attention/sm90/forward/bias_staging.cuh"
#include "attention/sm90/forward/params.cuh"
#include "attention/sm90/forward/products.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

template <class ElementType, ForwardShape kShape,
          template <class, ForwardShape> class ScoresOf = NativeScores,
          template <class, ForwardShape> class OutputOf = NativeOutput>
struct Forward {
  using Element = ElementType;
  using Params = ForwardParams;
  using ScoreProduct = ScoresOf<Element, kShape>;
  using OutputProduct = OutputOf<Element, kShape>;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kValueDim = kShape.value_dim;
  static constexpr int kValueParts = kShape.value_parts;
  static constexpr int kPartChannels = kShape.part_channels();
  static constexpr int kRows = kShape.rows();
  static constexpr int kSlabs = kShape.multiplied_rows() / kWarpRows;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kMathGroups = kShape.math_groups;
  static constexpr int kMathWarps = kMathGroups * hw::kWarpsPerWarpgroup;
  static constexpr int kMaskWarps = 2;
  static constexpr int kQueryStages = kShape.query_stages;
  static constexpr int kKeyStages = kShape.key_stages;
  static constexpr int kBitStages = kShape.bit_stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr bool kReadsQueries = kQueriesInRegisters || kShape.held_slices > 0;  // by thread
  static constexpr bool kSpeculates = kShape.speculates;
  static constexpr int kSpeculatedEarly = kShape.speculated_early;
  static constexpr int kEarlyKeys = kShape.early_keys;
  static constexpr bool kKeepsResidual = kShape.keeps_residual;
  static constexpr std::uint8_t kOptions = kShape.options;
  static constexpr bool kModifies = kOptions != 0;
  static constexpr bool kStagesBias = kOptions == kBias;
  static constexpr bool kValuesInKeys = kShape.values_in_keys;
  static constexpr bool kQuantized = !std::is_same_v<ScoreProduct, NativeScores<Element, kShape>>;
  // With stages to spare, a step's values land on the barrier of the next step's keys. That is one
  // wait less for the math warps.
  static constexpr bool kJoinsLoads = kKeyStages > 2;
  static constexpr bool kPaged = false;  // see paged_layout.cuh
  static constexpr bool kMaySplit = !kQuantized;
  static constexpr bool kFolds = (kOptions & kSegments) != 0;
  static constexpr std::size_t kRunningSumsBytes = running_sums_bytes(kShape);

  // The warpgroups of an SM share what they were launched with: 512 registers a thread, less
  // rounding.
  static constexpr int kBlocks = kShape.blocks;
  static constexpr int kSupportRegisters = kShape.support_registers;
  static constexpr int kMathRegisters =
      (512 / kBlocks / (kMathGroups + 1) / 8 * 8 * (kMathGroups + 1) - kSupportRegisters) /
      kMathGroups / 8 * 8;

  static_assert(kHeadDim % kProductDepth == 0 && kShape.value_dim % kProductDepth == 0);
  static_assert(kEarlyKeys % kProductDepth == 0 && kEarlyKeys <= kKeys);
  static_assert(kKeyStages >= 2, "a step's keys are loaded while the step before's are in use");
  static_assert(!kValuesInKeys || kKeyStages >= 3, "a stage is held for two steps");
  static_assert(!kValuesInKeys || kEarlyKeys == 0, "the next keys may need the stage of this PV");
  static_assert(!kSpeculates || !(kQuantized || kValuesInKeys));
  static_assert(!kSpeculates || kOptions == 0 || kOptions == kMaxLogit || kOptions == kSegments,
                "other options change scores or weights");
  static_assert(kValueParts == 1 || (kValueParts == 2 && kMathGroups == 2), "see ScoreExchange");
  static_assert(!kShape.half_rows ||
                (kRows == kWarpgroupRows / 2 && kHeadDim == in_panels(kHeadDim)));
  static_assert(kSupportRegisters % 8 == 0 && kSupportRegisters >= 24, "as setmaxnreg asks");

  // Past a half tile's rows, wgmma reads those of the next panel. Their results go nowhere.
  using QueryTile = hw::Tile<Element, kRows, in_panels(kHeadDim + (kShape.half_rows ? 1 : 0))>;
  using KeyTile = typename ScoreProduct::KeyTile;
  using ValueTile = typename OutputProduct::ValueTile;
  using Bits = TileBits<kRows, kKeys>;

  struct SharedMemory {
    QueryTile queries[kQueryStages];
    std::conditional_t<kValuesInKeys, hw::NoSharedMemory, KeyTile[kKeyStages]> keys;
    typename OutputProduct::Memory output;
    std::conditional_t<kStagesBias, BiasStaging<Element, kKeys>[kMathWarps], hw::NoSharedMemory>
        bias;
    Bits bits[kBitStages];

    typename ScoreProduct::Memory score_memory;
    SlabPlaces<kSlabs> places;
    ForwardQueue queue;
    hw::Ring<kQueryStages> query_ring;
    hw::Ring<kKeyStages> key_ring;
    hw::Ring<kKeyStages> value_ring;
    hw::Ring<kBitStages> bit_ring;

    TS_DEVICE KeyTile& key_tile(int stage) {
      if constexpr (kValuesInKeys) {
        return output.values[stage];
      } else {
        return keys[stage];
      }
    }

    // `followers` read the queue, besides the math warps.
    TS_DEVICE void init_barriers(int followers = 1 + kMaskWarps, int tile_writers = 1) {
      queue.runs.ring.init(1, followers + kMathWarps);
      hw::init_barrier(queue.nearly_loaded, 1);
      query_ring.init(1, kMathWarps);
      key_ring.init(tile_writers, kMathWarps);
      value_ring.init(tile_writers, kMathWarps);
      bit_ring.init(kMaskWarps, kMathWarps);
    }
  };
};

// Where a math warp stands in its block.
template <class F>
class ForwardWarp {
 public:
  // `index` counts through the math warps.
  TS_DEVICE ForwardWarp(const typename F::SharedMemory& shared, int index)
      : shared_(shared), index_(index) {}

  [[nodiscard]] TS_DEVICE int index() const { return index_; }
  [[nodiscard]] TS_DEVICE int group() const { return index_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int slab_index() const {
    return F::kValueParts == 1 ? index_ : index_ % F::kSlabs;
  }
  [[nodiscard]] TS_DEVICE int first_row() const { return slab_index() * kWarpRows; }
  [[nodiscard]] TS_DEVICE int first_channel() const {
    return F::kValueParts == 1 ? 0 : index_ / F::kSlabs * F::kPartChannels;
  }

  [[nodiscard]] TS_DEVICE SlabPlace place_of(unsigned item) const {
    return shared_.places.load(item, slab_index());
  }

 private:
  const typename F::SharedMemory& shared_;
  int index_;
};

}  // namespace tilesieve::attn::sm90
