// The forward pass's work items, and the order in which they start. `Params` are a kernel's.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/common/few_queries.cuh"
#include "attention/common/work.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn {

// How a call is cut into items, and where those put their results.
struct ForwardWork {
  SplitKv division;
  bool merges;
  PartialResults partial;
  Operand out;
  Operand lse;  // with no data, if it is not wanted
  const float* sinks;
  int items;
  int closing_heads;  // see item_of

  // A kernel that `unpacks` can store a tile of packed heads straight into the result.
  static ForwardWork of(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                        bool unpacks) {
    // Enough items for the short ones to even out the long ones.
    constexpr int kClosingItems = 1024;
    const Extents& size = problem.size;
    const auto division = problem.precision == Precision::kNative
                              ? SplitKv::of(size, plan.tile, plan.mask_heads <= size.kv_heads)
                              : SplitKv{};
    const auto partial =
        PartialResults::in(static_cast<std::byte*>(workspace) + kTicketBytes, size, division);
    const bool is_whole = division.splits == 1 && problem.sinks == nullptr &&
                          size.group_size() == 1 << division.pack_shift;
    const bool merges = division.needs_merge() && !(unpacks && is_whole);
    const std::int64_t heads =
        std::int64_t{size.batch} * size.heads / division.heads_per_tile(size);
    const int items_per_head = plan.row_block_count() * division.splits;
    return {
        .division = division,
        .merges = merges,
        .partial = partial,
        .out = merges ? partial.out : problem.out,
        .lse = merges ? partial.lse
                      : Operand{problem.lse, std::int64_t{size.heads} * size.q_len, 1, size.q_len},
        .sinks = merges ? nullptr : problem.sinks,
        .items = checked_item_count(heads * items_per_head),
        .closing_heads = static_cast<int>(
            std::min<std::int64_t>(heads, ceil_div(kClosingItems, items_per_head))),
    };
  }

  // Follows the forward kernel.
  template <class Element, bool kStartsEarly>
  void merge(const ForwardProblem& problem, Stream stream) const {
    using Merge = MergeKernel<Element, kStartsEarly>;
    if (!merges) return;
    hw::launch<Merge>(ceil_div(checked_item_count(Merge::rows(problem.size)), Merge::kWarps),
                      {problem, division, partial}, stream, {.starts_early = kStartsEarly});
  }
};

struct RowItem {
  int batch;
  int head;  // the first, if heads are packed
  int rank;  // of the row block, longest first
  int split;
};

// Heads run one after another, so that their keys stay in L2. The closing heads run all together,
// longest items first, so that the blocks finish together.
template <class Params>
TS_DEVICE RowItem item_of(const Params& params, int ticket) {
  const int splits = params.division.splits;
  const int per_head = params.plan.row_block_count() * splits;
  const int opening_items = params.items - params.closing_heads * per_head;
  const bool closing = ticket >= opening_items;
  const int together = closing ? params.closing_heads : 1;
  const int within = closing ? ticket - opening_items : ticket % per_head;
  const int head = ((ticket - within) / per_head + within % together) *
                   params.division.heads_per_tile(params.size);
  return {head / params.size.heads, head % params.size.heads, within / together / splits,
          within / together % splits};
}

// An item's even share of its rows' key tiles. With none, it takes the tile past the last key:
// that is all hidden, which gives the rows their zeros.
template <class Params>
TS_DEVICE mask::Range key_tiles_of(const Params& params, mask::Range live_span, int split) {
  const auto edge = [&](int index) {
    return live_span.begin + live_span.size() * index / params.division.splits;
  };
  const mask::Range share{edge(split), edge(split + 1)};
  const int past_the_end = params.plan.key_tile_count();
  return share.empty() ? mask::Range{past_the_end, past_the_end + 1} : share;
}

}  // namespace tilesieve::attn
