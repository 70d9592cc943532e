// The forward kernel: a block for each work item, whose warps all copy and all multiply. Two blocks
// share an SM, and each fills the other's gaps. docs/internals/sm80.md explains it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/common/few_queries.cuh"
#include "attention/common/forward_order.cuh"
#include "attention/common/softmax.cuh"
#include "attention/common/store_rows.cuh"
#include "attention/sm80/tiles.cuh"
#include "attention/sm80/warp_bits.cuh"

namespace tilesieve::attn::sm80 {

struct ForwardShape {
  int head_dim;
  int value_dim;
  int keys = 64;        // of a tile
  int slabs = 2;        // of 16 rows, that a warp holds
  int early_keys = 32;  // whose exponentials come before the wait for the values
  int warps = 4;
  int blocks = 2;  // that an SM's registers hold

  [[nodiscard]] TS_HOST_DEVICE constexpr int rows() const { return warps * slabs * kWarpRows; }
};

struct ForwardParams {
  Operand q, k, v, out;
  Operand lse;  // with no data, if it is not wanted
  const float* sinks;
  mask::Plan plan;
  Extents size;
  ScoreScale scale;
  SplitKv division;
  int items;
  int closing_heads;  // see item_of
};

struct KeyStep {
  int key_tile;  // negative after the last
  bool partial;
};

// An item's live key tiles, which every warp works out for itself, 32 at a time.
template <int kRows>
class LiveTiles {
 public:
  TS_DEVICE LiveTiles(const mask::Plan& plan, int slice, int first_row, mask::Range tiles)
      : plan_(plan), slice_(slice), first_row_(first_row), base_(tiles.begin), end_(tiles.end) {}

  // The first tile stays even if it is empty, so that its copy need not wait for the plan.
  TS_DEVICE KeyStep first() {
    classify();
    live_ |= 1;
    return next();
  }

  TS_DEVICE KeyStep next() {
    while (live_ == 0) {
      base_ += hw::kWarpSize;
      if (base_ >= end_) return {-1, false};
      classify();
    }
    const int lane = hw::lowest_bit(live_);
    live_ &= live_ - 1;
    return {base_ + lane, (partial_ >> lane & 1) != 0};
  }

 private:
  TS_DEVICE void classify() {
    const int tile = base_ + late_lane();
    const mask::Range rows{first_row_, min_of(hw::opaque(first_row_) + kRows, plan_.q_len)};
    const auto kind = tile < min_of(end_, plan_.key_tile_count())
                          ? plan_.classify(slice_, rows, tile)
                          : mask::TileClass::kEmpty;
    live_ = hw::ballot(kind != mask::TileClass::kEmpty);
    partial_ = hw::ballot(kind != mask::TileClass::kWhole);
  }

  const mask::Plan& plan_;
  int slice_;
  int first_row_;
  int base_;
  int end_;
  std::uint32_t live_ = 0;
  std::uint32_t partial_ = 0;
};

template <class Element, ForwardShape kShape>
class ForwardKernel {
  static constexpr int kKeys = kShape.keys;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kRows = kShape.rows();
  static_assert(kSlabs <= 2, "a warp makes the mask's bits for 32 rows");

 public:
  using Params = ForwardParams;
  static constexpr int kThreads = kShape.warps * hw::kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = kShape.blocks;
  static constexpr const char* kName = "sm80_attention_forward";

  // One stage of each: keys arrive during the product with the values, and values during the other.
  struct SharedMemory {
    hw::Tile<Element, kRows, kShape.head_dim> queries;
    hw::Tile<Element, kKeys, kShape.value_dim> values;
    union {
      hw::Tile<Element, kKeys, kShape.head_dim> keys;
      hw::Tile<Element, kWarpRows, kStagedColumns> staging[kShape.warps];
    };
  };
  static_assert(sizeof(SharedMemory) <= hw::kPortableSharedBytes);

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    hw::name_role("math");
    ForwardKernel(params, shared).attend();
  }

 private:
  using Copy = Copier<Element, kThreads>;
  using Bits = WarpBits<kKeys>;
  using Scores = Sums<kSlabs, kKeys>;
  using Weights = hw::Array<Fragments<Element, kKeys>, kSlabs>;

  TS_DEVICE ForwardKernel(const Params& params, SharedMemory& shared)
      : params_(params), shared_(shared) {}

  static TS_DEVICE int warp() { return static_cast<int>(own_index() / hw::kWarpSize); }
  static TS_DEVICE int first_slab() { return warp() * kSlabs; }

  TS_DEVICE void attend() {
    const Extents& size = params_.size;
    const RowItem item = item_of(params_, hw::block_index());
    const int kv_head = item.head / size.group_size();
    const Element* const keys = Copy().origin(params_.k, item.batch, kv_head);
    const Element* const values = Copy().origin(params_.v, item.batch, kv_head);
    slice_ = params_.plan.slice_of(item.batch, item.head, size.heads);
    const mask::RowBlock block = params_.plan.row_block_by_rank(slice_, item.rank);
    first_row_ = block.rows.begin;
    const mask::Range tiles = key_tiles_of(params_, block.key_tiles, item.split);
    copy_queries(item);
    copy_tile(shared_.keys, keys, params_.k, tiles.begin, size.head_dim);
    LiveTiles<kRows> steps(params_.plan, slice_, first_row_, tiles);

    for (KeyStep step = steps.first(); step.key_tile >= 0;) {
      const KeyStep next = steps.next();
      Bits bits;
      if (step.partial) bits.fetch(params_.plan, slice_, step.key_tile * kKeys);

      // The keys are here, and all warps are done with the last values.
      hw::wait_copies<0>();
      hw::sync_block();
      copy_tile(shared_.values, values, params_.v, step.key_tile, params_.size.value_dim);
      Scores scores = score();
      if (step.partial) hide(scores, bits, step.key_tile);
      follow_maxima(scores);
      Weights weights;
      weigh<0, kShape.early_keys>(scores, weights);

      // The values are here, and all warps are done with the keys.
      hw::wait_copies<0>();
      hw::sync_block();
      if (next.key_tile >= 0)
        copy_tile(shared_.keys, keys, params_.k, next.key_tile, params_.size.head_dim);
      weigh<kShape.early_keys, kKeys>(scores, weights);
      add_values(weights);
      step = next;
    }
    store_results();
  }

  // With packed heads, tile row r is query r >> pack_shift, of the head that the other bits pick.
  TS_DEVICE void copy_queries(const RowItem& item) {
    const Copy copy;
    const int shift = params_.division.pack_shift;
    TS_UNROLL
    for (int top = 0; top < kRows; top += Copy::kRowsAtOnce) {
      const int row = first_row_ + ((top + copy.row()) >> shift);
      const int member = (top + copy.row()) & ((1 << shift) - 1);
      copy.copy_row(shared_.queries, top,
                    params_.q.row<Element>(item.batch, row, item.head + member) + copy.column(),
                    row < params_.size.q_len && member < params_.size.group_size(),
                    params_.size.head_dim);
    }
  }

  template <class Tile>
  TS_DEVICE void copy_tile(Tile& tile, const Element* origin, const Operand& operand, int key_tile,
                           int channels, hw::Site site = {}) {
    Copy().copy_tile(tile, origin, operand.row_stride, key_tile * kKeys, params_.size.kv_len,
                     channels, site);
    hw::commit_copies(site);
  }

  // Q K^T, capped.
  TS_DEVICE Scores score() {
    Scores scores{};
    multiply_add<kShape.head_dim>(
        scores,
        [&](int slab, int k) {
          return load_.left(shared_.queries, (first_slab() + slab) * kWarpRows, k);
        },
        [&](int k, int key) { return load_.right_transposed(shared_.keys, key, k); });
    if (params_.scale.capped) {
      TS_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) params_.scale.cap(scores[slab]);
    }
    return scores;
  }

  TS_DEVICE void hide(Scores& scores, const Bits& bits, int key_tile) const {
    const auto held = bits.make(params_.plan, slice_, first_row_ + first_slab() / 2 * 32,
                                key_tile * kKeys, params_.division.pack_shift);
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab)
      Bits::Layout::for_each(held, first_slab() + slab, [&](int i, std::uint32_t is_hidden) {
        if (is_hidden != 0) scores[slab][i] = -kInfinity;
      });
  }

  [[nodiscard]] TS_DEVICE Exponent exponent() const {
    return {{params_.scale.to_exponent, params_.scale.to_exponent}};
  }

  TS_DEVICE void follow_maxima(const Scores& scores) {
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      RowPair correction{};
      // Such weights still fit fp16.
      if (softmax_[slab].follow_maximum(scores[slab], exponent(), {.lifted = 0, .highest = 8},
                                        correction)) {
        scale_rows(output_[slab], correction);
      }
    }
  }

  template <int kBegin, int kEnd>
  TS_DEVICE void weigh(Scores& scores, Weights& weights) {
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      softmax_[slab].template weigh<kBegin, kEnd>(
          scores[slab], [&](int i) { return scores[slab][i]; }, exponent());
      TS_UNROLL
      for (int i = kBegin / 2; i < kEnd / 2; i += 2) {
        weights[slab][i / 8][i / 2 % 4] =
            hw::opaque(hw::pack<Element>(scores[slab][i], scores[slab][i + 1]));
      }
    }
  }

  // output += weights V
  TS_DEVICE void add_values(const Weights& weights) {
    multiply_add<kKeys>(
        output_, [&](int slab, int key) { return weights[slab][key / kProductDepth]; },
        [&](int key, int column) { return load_.right(shared_.values, key, column); });
  }

  TS_DEVICE void store_results() {
    // Worked out again, because the main loop has no registers to spare.
    const RowItem item = item_of(params_, hw::opaque(hw::block_index()));
    const float sink =
        params_.sinks == nullptr ? -kInfinity : hw::load_global(params_.sinks + item.head);
    const int batch = item.batch * params_.division.splits + item.split;
    const int end = first_row_ +
                    (min_of(kRows, params_.size.q_len - first_row_) << params_.division.pack_shift);
    const int lane = late_lane();
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int top = first_row_ + (first_slab() + slab) * kWarpRows;
      const RunningSoftmax::Totals totals = softmax_[slab].finish(sink);
      // The first two lanes of each quad store one row each.
      const int row = top + lane / 4 + lane % 2 * 8;
      if (params_.lse.data != nullptr && lane % 4 < 2 && row < end) {
        hw::store_global(params_.lse.row<float>(batch, row, item.head),
                         lane % 2 == 0 ? totals.lse[0] : totals.lse[1]);
      }
      store_rows<Element, Staged::kByWords>(
          output_[slab], totals.normaliser, shared_.staging[warp()],
          {params_.out.row<Element>(batch, top, item.head), params_.out.row_stride, end - top,
           params_.size.value_dim});
    }
  }

  const Params& params_;
  SharedMemory& shared_;
  SquareLoader load_{hw::lane_index()};
  int slice_ = 0;
  int first_row_ = 0;
  hw::Array<RunningSoftmax, kSlabs> softmax_;
  Sums<kSlabs, kShape.value_dim> output_{};
};

template <class Element, ForwardShape kShape>
void launch_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                    Stream stream) {
  const ForwardWork work = ForwardWork::of(problem, plan, workspace, /*unpacks=*/false);
  const ForwardParams params{.q = problem.q,
                             .k = problem.k,
                             .v = problem.v,
                             .out = work.out,
                             .lse = work.lse,
                             .sinks = work.sinks,
                             .plan = plan,
                             .size = problem.size,
                             .scale = ScoreScale::of(problem),
                             .division = work.division,
                             .items = work.items,
                             .closing_heads = work.closing_heads};
  hw::launch<ForwardKernel<Element, kShape>>(work.items, params, stream);
  work.merge<Element, /*kStartsEarly=*/false>(problem, stream);
}

}  // namespace tilesieve::attn::sm80
