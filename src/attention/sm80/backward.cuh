// The backward kernel: a block takes one work item after another. It works on transposed tiles, 16
// keys to a warp, so that the weights and their gradients feed the products for dV and dK straight
// from registers. docs/internals/sm80.md explains it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/common/backward_rows.cuh"
#include "attention/common/modified_keys.cuh"
#include "attention/common/row_numbers.cuh"
#include "attention/common/store_rows.cuh"
#include "attention/common/tile_bits.cuh"
#include "attention/sm80/backward_steps.cuh"
#include "attention/sm80/query_gradients.cuh"
#include "attention/sm80/split_sums.cuh"
#include "attention/sm80/tiles.cuh"

namespace tilesieve::attn::sm80 {

struct BackwardShape {
  int head_dim;
  int value_dim;
  int rows = 64;   // of a tile
  int keys = 128;  // with fewer than 16 a warp, warps share their keys and divide the channels
  int rows_at_once = 32;  // whose scores are in registers
  int piece_rows = 32;    // a warp's piece of dQ
  int piece_columns = 32;
  int held_values =
      value_dim;  // channels of V that are in registers; the rest are in shared memory
  int query_stages = 2;
  int warps = 8;
  int blocks = 1;         // that an SM's registers hold
  bool modifies = false;  // it serves score modifiers
  // Warps that share keys each make a part of the scores' sums, instead of all. Only Hopper has the
  // shared memory for that.
  bool splits_depth = false;

  // With a null `memory`, good only for bytes().
  [[nodiscard]] BackwardWorkspace workspace(const ForwardProblem& problem, void* memory) const {
    return {problem, {rows, keys}, head_dim, /*slot_panels=*/0, memory};
  }
};

template <class Element, BackwardShape kShape>
class BackwardKernel {
  static constexpr int kRows = kShape.rows;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kRowsAtOnce = kShape.rows_at_once;
  static constexpr int kKeyWarps = kKeys / kWarpRows;
  static constexpr int kChannelParts = kShape.warps / kKeyWarps;
  static constexpr int kKeyChannels = kShape.head_dim / kChannelParts;
  static constexpr int kValueChannels = kShape.value_dim / kChannelParts;
  static constexpr int kPiecesAcross = kShape.head_dim / kShape.piece_columns;
  static constexpr int kHeldValues = kShape.held_values;
  static constexpr int kQueryStages = kShape.query_stages;
  static_assert(kPiecesAcross * kRows / kShape.piece_rows == kShape.warps);
  static_assert(kRows % kRowsAtOnce == 0 && kQueryStages <= 2);
  static_assert(!kShape.splits_depth ||
                (kShape.modifies && kRows == kRowsAtOnce && kHeldValues == 0));

 public:
  using Params = BackwardParams;
  static constexpr int kThreads = kShape.warps * hw::kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = kShape.blocks;
  static constexpr const char* kName = "sm80_attention_backward";

  // dO has one stage, which fills during the product for dQ: there is no room for more.
  struct SharedMemory {
    hw::Tile<Element, kKeys, kShape.head_dim> keys;
    union {
      hw::Tile<Element, kRows, kShape.head_dim> queries[kQueryStages];
      hw::Tile<Element, kWarpRows, kStagedColumns> staging[kShape.warps];
    };
    hw::Tile<Element, kRows, kShape.value_dim> d_outs;
    hw::Tile<Element, kKeys, round_up(kRows, 64)> d_scores;  // transposed
    std::conditional_t<kHeldValues == kShape.value_dim, hw::NoSharedMemory,
                       hw::Tile<Element, kKeys, kShape.value_dim - kHeldValues>>
        other_values;
    std::conditional_t<kShape.splits_depth, SplitSums<kRows, kKeyWarps, kChannelParts>,
                       hw::NoSharedMemory>
        split_sums;
    hw::Shared<RowNumbers> statistics[kQueryStages][kRows];
    StepList steps;
  };
  static_assert(kShape.splits_depth || sizeof(SharedMemory) <= hw::kPortableSharedBytes);

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    hw::name_role("math");
    for (;;) {
      // Tickets, not the block's index: nothing promises that blocks start in that order.
      if (warp() == kStepFinder) StepFinder::start(params, shared.steps);
      hw::sync_block();
      if (shared.steps.walk().keys().empty()) return;
      BackwardKernel(params, shared).differentiate();
      hw::sync_block();
    }
  }

 private:
  // Half of the warps copy Q and the others dO. So the halves fall out of step, and one keeps
  // shared memory busy while the other computes addresses or exponentials.
  using HalfCopier = Copier<Element, kThreads / 2>;
  static TS_DEVICE bool copies_queries() { return warp() >= kShape.warps / 2; }

  using Bits = KeyBits<kRows>;
  using Scores = Sums<1, kRowsAtOnce>;

  // Two threads and a warp. Each stalls for round trips to L2, so they have different schedulers.
  static constexpr int kTurnTaker = 0;
  static constexpr int kTurnPasser = hw::kWarpSize;
  static constexpr int kStepFinder = 2;

  TS_DEVICE BackwardKernel(const Params& params, SharedMemory& shared)
      : params_(params), shared_(shared) {}

  static TS_DEVICE int warp() {
    return static_cast<int>(own_index() / hw::kWarpSize % kShape.warps);
  }
  static TS_DEVICE int warp_key() { return warp() % kKeyWarps * kWarpRows; }
  static TS_DEVICE int channel_part() { return kChannelParts == 1 ? 0 : warp() / kKeyWarps; }

  TS_DEVICE void differentiate() {
    fetch_keys_and_values();
    if (warp() == kStepFinder) StepFinder::list_up_to(1, params_, shared_.steps);
    hw::sync_block();
    const BackwardStep first = shared_.steps.at(0);
    copy_queries(0);
    copy_d_outs(first);
    Bits hidden = find_hidden(first, fetch_hidden(first));

    for (int index = 0;; ++index) {
      // The step's rows are here, and all warps have handed over the last step's dQ.
      hw::commit_copies();
      hw::wait_copies<0>();
      hw::sync_block();
      if (index > 0 && hw::thread_index() == kTurnPasser) pass_turn(shared_.steps.at(index - 1));
      const BackwardStep step = shared_.steps.at(index);
      if (step.flags.stop()) break;
      if (kQueryStages > 1) copy_queries(index + 1);
      if (warp() == kStepFinder) StepFinder::list_up_to(index + 2, params_, shared_.steps);

      bool awaits_turn = step.follows() && hw::thread_index() == kTurnTaker;
      TS_UNROLL
      for (int top = 0; top < kRows; top += kRowsAtOnce) {
        // An early look, so that the other warps seldom wait for the one below.
        if (top + kRowsAtOnce == kRows && awaits_turn)
          awaits_turn = !has_turn(shared_.steps.at(index));
        add_key_gradients(step.flags.partial(), hidden, index, top);
      }
      if (awaits_turn) await_turn(shared_.steps.at(index));

      // dS is complete, dO is free, and it is this block's turn.
      hw::sync_block();
      const BackwardStep next = shared_.steps.at(index + 1);
      if (kQueryStages == 1) copy_queries(index + 1);
      copy_d_outs(next);
      const auto hidden_source = fetch_hidden(next);
      share_query_gradients(index);
      hidden = find_hidden(next, hidden_source);
    }
    store(d_values_[0], 1, params_.d_v, params_.size.value_dim);
    store(d_keys_[0], params_.gradient_scale, params_.d_k, params_.size.head_dim);
  }

  [[nodiscard]] TS_DEVICE int* turn_of(const BackwardStep& step) const {
    return params_.workspace.turn(step.slab, 0);
  }

  [[nodiscard]] TS_DEVICE bool has_turn(const BackwardStep& step) const {
    return hw::is_equal(turn_of(step), step.turn);
  }

  TS_DEVICE void await_turn(const BackwardStep& step) const {
    hw::wait_until_equal(turn_of(step), step.turn);
  }

  TS_DEVICE void pass_turn(const BackwardStep& step) const {
    if (!step.closes()) hw::store_release(turn_of(step), step.next_turn());
  }

  TS_DEVICE void fetch_keys_and_values() {
    const RowWalk walk = shared_.steps.walk();
    const Copier<Element, kThreads> copy;
    const auto copy_from = [&](auto& tile, const Operand& operand, int first_channel,
                               int channels) {
      copy.copy_tile(
          tile, copy.origin(operand, walk.item().batch, walk.item().kv_head) + first_channel,
          operand.row_stride, walk.keys().begin, walk.keys().end, channels - first_channel);
    };
    copy_from(shared_.keys, params_.k, 0, params_.size.head_dim);
    if constexpr (kHeldValues < kShape.value_dim) {
      copy_from(shared_.other_values, params_.v, kHeldValues, params_.size.value_dim);
    }
    hold_values(walk.item(), walk.keys());
  }

  // Any values will do for keys past the end, which are hidden, and for channels where dO is zero.
  TS_DEVICE void hold_values(const KeyItem& item, mask::Range keys) {
    const int lane = hw::lane_index();
    TS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = min_of(keys.begin + warp_key() + lane / 4 + 8 * half, keys.end - 1);
      const Element* const first =
          hw::opaque(params_.v.row<Element>(item.batch, key, item.kv_head) + lane % 4 * 2);
      TS_UNROLL
      for (int column = 0; column < kHeldValues; column += 8) {
        values_[column / 16][column % 16 / 4 + half] =
            hw::load_constant(reinterpret_cast<const std::uint32_t*>(
                first + min_of(column, params_.size.value_dim - 8)));
      }
    }
  }

  // And the rows' statistics.
  TS_DEVICE void copy_queries(int index) {
    if (!copies_queries()) return;
    const BackwardStep step = shared_.steps.at(index);
    if (step.flags.stop()) return;
    const int stage = index & (kQueryStages - 1);
    const HalfCopier copy;
    copy.copy_tile(shared_.queries[stage], copy.origin(params_.q, step.batch, step.head),
                   params_.q.row_stride, step.rows.begin(), step.rows.after().end,
                   params_.size.head_dim);
    if (const int row = copy.index(); row < kRows) {
      hw::copy_async(hw::address_of(shared_.statistics[stage][row]),
                     params_.workspace.statistics<RowNumbers>(
                         step.batch * params_.size.heads + step.head, step.rows.begin() + row));
    }
  }

  TS_DEVICE void copy_d_outs(const BackwardStep& step) {
    if (copies_queries() || step.flags.stop()) return;
    const HalfCopier copy;
    copy.copy_tile(shared_.d_outs, copy.origin(params_.d_out, step.batch, step.head),
                   params_.d_out.row_stride, step.rows.begin(), step.rows.after().end,
                   params_.size.value_dim);
  }

  [[nodiscard]] TS_DEVICE typename Bits::Source fetch_hidden(const BackwardStep& step) const {
    if (!step.flags.partial()) return {};
    return Bits::fetch(params_.plan, step.mask_slice, step.rows.begin(),
                       step.keys.begin() + warp_key(), late_lane());
  }

  [[nodiscard]] TS_DEVICE Bits find_hidden(const BackwardStep& step,
                                           const typename Bits::Source& source) const {
    if (!step.flags.partial()) return {};
    const auto make = [&](std::uint32_t cuts) {
      return Bits::make(params_.plan, source, {mask::Cuts::kBand | cuts}, step.rows.begin(),
                        step.keys.begin() + warp_key(), late_lane());
    };
    return params_.plan.has_cells() ? make(mask::Cuts::kCells)
                                    : make(mask::Cuts::kFirstRun | mask::Cuts::kSecondRun);
  }

  [[nodiscard]] TS_DEVICE SharedRowNumbers numbers(int stage, int top) const {
    return {hw::address_of(shared_.statistics[stage][top]), hw::lane_index()};
  }

  // number(i) for each element of the scores.
  template <class Number>
  static TS_DEVICE Scores spread(Number number) {
    Scores all;
    TS_UNROLL
    for (int i = 0; i < kRowsAtOnce / 2; ++i)
      all[0][i] = row_of_element(i) == 1 ? all[0][i - 2] : number(i);
    return all;
  }

  // Where the depth is split, the next two sum over the warp's own channels.
  static constexpr int kDepthParts = kShape.splits_depth ? kChannelParts : 1;
  static TS_DEVICE int depth_part() { return kShape.splits_depth ? channel_part() : 0; }

  // K Q^T
  [[nodiscard]] TS_DEVICE Scores score(const SquareLoader& load, int stage, int top) const {
    constexpr int kDepth = kShape.head_dim / kDepthParts;
    const int first = depth_part() * kDepth;
    Scores scores{};
    multiply_add<kDepth>(
        scores, [&](int /*slab*/, int k) { return load.left(shared_.keys, warp_key(), first + k); },
        [&](int k, int row) {
          return load.right_transposed(shared_.queries[stage], top + row, first + k);
        });
    return scores;
  }

  // sums += V dO^T
  TS_DEVICE void add_weight_gradients(const SquareLoader& load, int top, Scores& sums) const {
    constexpr int kDepth = kShape.value_dim / kDepthParts;
    const int first = depth_part() * kDepth;
    multiply_add<kDepth>(
        sums,
        [&](int /*slab*/, int k) {
          if constexpr (kHeldValues < kShape.value_dim) {
            if (k >= kHeldValues)
              return load.left(shared_.other_values, warp_key(), first + k - kHeldValues);
          }
          return values_[k / kProductDepth];
        },
        [&](int k, int row) {
          return load.right_transposed(shared_.d_outs, top + row, first + k);
        });
  }

  // The cap's slope goes into the gradient.
  TS_DEVICE void cap(hw::Accumulator<kRowsAtOnce>& p, hw::Accumulator<kRowsAtOnce>& d_s) const {
    if (!params_.scale.capped) return;
    params_.scale.cap(p);
    TS_UNROLL
    for (int i = 0; i < p.kSize; ++i) d_s[i] *= hw::fma(-p[i], p[i], 1);
  }

  // For kRowsAtOnce rows: makes the weights P and the scores' gradient dS = P (V dO^T - delta),
  // adds P dO to dV and dS Q to dK, and leaves dS in shared memory.
  TS_DEVICE void add_key_gradients(bool partial, const Bits& hidden, int index, int top) {
    const SquareLoader load(hw::lane_index());
    const int stage = index & (kQueryStages - 1);
    const auto& queries = shared_.queries[stage];
    const SharedRowNumbers rows = numbers(stage, top);
    Scores scores = score(load, stage, top);
    Scores d_weights = spread([&](int i) { return kShape.modifies ? 0 : rows.minus_delta(i); });
    add_weight_gradients(load, top, d_weights);
    auto& p = scores[0];
    auto& d_s = d_weights[0];
    if constexpr (kShape.splits_depth) shared_.split_sums.complete(warp(), p, d_s);

    if constexpr (kShape.modifies) {
      KeyPairs pairs = TileCorner::of(shared_.steps.at(index)).pairs(warp_key(), late_lane());
      pairs.first_column += top;
      const ModifiedKeys<Element, kRowsAtOnce> keys(params_.modifier, pairs, rows,
                                                    params_.scale.capped);
      keys.center(d_s);
      cap(p, d_s);
      keys.weigh(p);
      keys.differentiate(p, d_s);
    } else {
      const Scores lses = spread([&](int i) { return rows.minus_lse(i); });
      cap(p, d_s);
      TS_UNROLL
      for (int i = 0; i < p.kSize; ++i) {
        p[i] = hw::saturate(hw::exp2(hw::fma(p[i], params_.scale.to_exponent, lses[0][i])));
        d_s[i] *= p[i];
      }
    }
    // Last of all, since a hidden key may hold values so large that either is infinite.
    if (partial) {
      hidden.for_each([&](int of_tile) {
        const int i = of_tile - top / 2;
        if (i >= 0 && i < p.kSize) p[i] = d_s[i] = 0;
      });
    }
    Fragments<Element, kRowsAtOnce> weights;
    Fragments<Element, kRowsAtOnce> d_scores;
    round_to_fragments(p, weights);
    round_to_fragments(d_s, d_scores);

    multiply_add<kRowsAtOnce>(
        d_values_, [&](int /*slab*/, int row) { return weights[row / kProductDepth]; },
        [&](int row, int column) {
          return load.right(shared_.d_outs, top + row, channel_part() * kValueChannels + column);
        });
    multiply_add<kRowsAtOnce>(
        d_keys_, [&](int /*slab*/, int row) { return d_scores[row / kProductDepth]; },
        [&](int row, int column) {
          return load.right(queries, top + row, channel_part() * kKeyChannels + column);
        });
    if (channel_part() != 0) return;
    TS_UNROLL
    for (int row = 0; row < kRowsAtOnce; row += kProductDepth) {
      const auto& words = d_scores[row / kProductDepth];
      store_fragment<Staged::kByWords>(shared_.d_scores, warp_key(), top + row,
                                       {words[0], words[1], words[2], words[3]}, late_lane());
    }
  }

  // dQ = dS K
  TS_DEVICE void share_query_gradients(int index) {
    const unsigned thread = hw::opaque(own_index()) % kThreads;
    const SquareLoader load(static_cast<int>(thread % hw::kWarpSize));
    const int piece = static_cast<int>(thread / hw::kWarpSize);
    const int top = piece / kPiecesAcross * kShape.piece_rows;
    const int left = piece % kPiecesAcross * kShape.piece_columns;
    Sums<kShape.piece_rows / kWarpRows, kShape.piece_columns> share{};
    multiply_add<kKeys>(
        share,
        [&](int slab, int key) {
          return load.left_transposed(shared_.d_scores, key, top + slab * kWarpRows);
        },
        [&](int key, int column) { return load.right(shared_.keys, key, left + column); });
    hand_over_share<Element, kShape.head_dim>(params_, shared_.steps.at(index), top, left, share);
  }

  template <int kColumns>
  TS_DEVICE void store(const hw::Accumulator<kColumns>& values, float factor, const Operand& to,
                       int channels) {
    const int first = channel_part() * kColumns;
    const RowWalk walk = shared_.steps.walk();
    const int key = walk.keys().begin + warp_key();
    store_rows<Element, Staged::kByWords>(
        values, {factor, factor}, shared_.staging[warp()],
        {to.row<Element>(walk.item().batch, key, walk.item().kv_head) + first, to.row_stride,
         walk.keys().end - key, channels - first});
  }

  const Params& params_;
  SharedMemory& shared_;
  Fragments<Element, max_of(kHeldValues, kProductDepth)> values_;  // [keys, channels]
  Sums<1, kKeyChannels> d_keys_{};
  Sums<1, kValueChannels> d_values_{};
};

template <class Element, BackwardShape kShape>
void launch_backward(const BackwardProblem& problem, const mask::Plan& plan, void* memory,
                     Stream stream) {
  const ForwardProblem& forward = problem.forward;
  const ScoreScale scale =
      kShape.modifies ? ScoreScale::invertible(forward) : ScoreScale::of(forward);
  const RowParams rows =
      RowParams::of(problem, plan, kShape.workspace(forward, memory), scale, /*ticket_steps=*/0);
  const BackwardParams params{.q = forward.q,
                              .k = forward.k,
                              .v = forward.v,
                              .d_out = problem.d_out,
                              .d_q = problem.d_q,
                              .d_k = problem.d_k,
                              .d_v = problem.d_v,
                              .plan = plan,
                              .size = forward.size,
                              .scale = scale,
                              .gradient_scale = forward.scale,
                              .workspace = rows.workspace,
                              .schedule = rows.schedule,
                              .modifier = {forward, scale}};
  prepare_row_numbers(rows, stream);
  hw::launch<BackwardKernel<Element, kShape>>(
      std::min(rows.schedule.most_tickets(), kShape.blocks * hw::multiprocessor_count()), params,
      stream);
  finish_with_row_numbers(rows, stream);
}

}  // namespace tilesieve::attn::sm80
