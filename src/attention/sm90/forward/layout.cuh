// What the roles of the forward kernel share: its parts, its sizes and its shared memory.
#pragma once

#include "attention/common/tile_bits.cuh"
#include "attention/sm90/forward/params.cuh"
#include "attention/sm90/forward/products.cuh"
#include "attention/sm90/send_rows.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

template <class ElementType, ForwardShape kShape,
          template <class, ForwardShape> class ScoresOf = NativeScores,
          template <class, ForwardShape> class OutputOf = NativeOutput>
struct Forward {
  using Element = ElementType;
  using ScoreProduct = ScoresOf<Element, kShape>;
  using OutputProduct = OutputOf<Element, kShape>;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys;
  static constexpr int kMathGroups = kShape.math_groups;
  static constexpr int kMathWarps = kMathGroups * hw::kWarpsPerWarpgroup;
  static constexpr int kMaskWarps = 2;
  static constexpr int kQueryStages = kShape.query_stages;
  static constexpr int kKeyStages = kShape.key_stages;
  static constexpr int kBitStages = kShape.bit_stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr int kEarlyKeys = kShape.early_keys;

  // The warpgroups share what they were launched with: 512 registers a thread, less rounding.
  static constexpr int kSupportRegisters = kShape.support_registers;
  static constexpr int kMathRegisters =
      (512 / (kMathGroups + 1) / 8 * 8 * (kMathGroups + 1) - kSupportRegisters) / kMathGroups / 8 *
      8;

  using QueryTile = hw::Tile<Element, kRows, kHeadDim>;
  using KeyTile = typename ScoreProduct::KeyTile;
  using ValueTile = typename OutputProduct::ValueTile;
  using Bits = TileBits<kRows, kKeys>;

  struct SharedMemory {
    QueryTile queries[kQueryStages];
    KeyTile keys[kKeyStages];
    ValueTile values[kKeyStages];
    SentPanel<Element> staging[kMathWarps]
                              [min_of(kShape.value_dim / kStagedColumns, kShape.sent_panels)];
    Bits bits[kBitStages];
    typename OutputProduct::Scratch output_scratch;

    RunQueue queue;
    hw::Ring<kQueryStages> query_ring;
    hw::Ring<kKeyStages> key_ring;
    hw::Ring<kKeyStages> value_ring;
    hw::Ring<kBitStages> bit_ring;

    TS_DEVICE void init_barriers() {
      queue.ring.init(1, 1 + kMaskWarps + kMathWarps);
      query_ring.init(1, kMathWarps);
      key_ring.init(1, kMathWarps);
      value_ring.init(1, kMathWarps);
      bit_ring.init(kMaskWarps, kMathWarps);
    }
  };
};

}  // namespace tilesieve::attn::sm90
