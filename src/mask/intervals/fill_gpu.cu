// A rule without flags takes one kernel, a thread for each key. One with flags takes two, a block
// for each chunk: the first notes each chunk's outermost flags; in the second, a key finds its
// nearest flags in its warp, else in its block, else in those notes.
#include "hw/for_each.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"
#include "mask/intervals/fill.hpp"

namespace tilesieve::mask {
namespace {

constexpr int kWarps = kChunkTokens / hw::kWarpSize;
static_assert(kWarps == hw::kWarpSize, "a warp reads the spans of all warps, one in each lane");

template <class Plain>
struct FillKey {
  static constexpr const char* kName = "mask_fill";
  Plain rule;
  Table table;

  TS_DEVICE void operator()(std::int64_t position) const {
    hw::store_global(table.values + position, rule.hidden(table.key_at(position)));
  }
};

struct ExpandPair {
  static constexpr const char* kName = "mask_expand";
  Plan outline;
  bool* visible;

  TS_DEVICE void operator()(std::int64_t position) const {
    hw::store_global(visible + position, is_visible(outline, position));
  }
};

template <class Flagged>
struct FlaggedParams {
  Flagged rule;
  Table table;
  FlagSpan* spans;  // [batch, kind, chunk]
  int chunks;
};

struct WarpSpans {
  hw::Shared<FlagSpan> of[kMaxFlagKinds][kWarps];
};

// One thread's token, and the flags of its chunk.
template <class Flagged>
class ChunkScan {
 public:
  // Every thread of the block constructs one.
  TS_DEVICE ChunkScan(const FlaggedParams<Flagged>& params, WarpSpans& shared)
      : params_(params),
        shared_(shared),
        batch_(hw::block_index() / params.chunks),
        chunk_(hw::block_index() % params.chunks),
        token_(chunk_ * kChunkTokens + hw::thread_index()) {
    TS_UNROLL
    for (int kind = 0; kind < Flagged::kFlagKinds; ++kind) {
      const bool flagged = in_range() && params.rule.flag(kind, batch_, token_);
      votes_[kind] = hw::ballot(flagged);
      const FlagSpan span = merge_lanes(flagged ? FlagSpan{token_, token_} : no_flags());
      if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.of[kind][warp()]), span);
    }
    hw::sync_block();
  }

  [[nodiscard]] TS_DEVICE bool in_range() const { return token_ < params_.table.kv_len; }
  [[nodiscard]] TS_DEVICE Key key() const { return {batch_, 0, token_}; }

  TS_DEVICE void note_span(int kind) const {
    const FlagSpan span = merge_lanes(span_of_warp(kind, hw::lane_index()));
    if (hw::thread_index() == 0) hw::store_global(spans(kind) + chunk_, span);
  }

  // A whole warp calls this.
  [[nodiscard]] TS_DEVICE Flags nearest(int kind) const {
    const int lane = hw::lane_index();
    Flags found{-1, params_.table.kv_len, -1};
    const auto consider = [&found](FlagSpan span, int place, int own_place) {
      if (place < own_place) found.previous = max_of(found.previous, span.last);
      if (place > own_place) found.next = min_of(found.next, span.first);
      found.last = max_of(found.last, span.last);
    };
    consider(span_of_warp(kind, lane), lane, warp());
    for (int chunk = lane; chunk < params_.chunks; chunk += hw::kWarpSize) {
      consider(hw::load_constant(spans(kind) + chunk), chunk, chunk_);
    }
    found = {hw::warp_max(found.previous), hw::warp_min(found.next), hw::warp_max(found.last)};

    const std::uint32_t after = hw::ones_from(lane + 1);
    if ((votes_[kind] & after) != 0)
      found.next = token_ - lane + hw::lowest_bit(votes_[kind] & after);
    for (std::uint32_t rest = votes_[kind] & ~after; rest != 0; rest &= rest - 1) {
      found.previous = token_ - lane + hw::lowest_bit(rest);
    }
    return found;
  }

 private:
  static TS_DEVICE int warp() { return hw::thread_index() / hw::kWarpSize; }
  static TS_DEVICE FlagSpan merge_lanes(FlagSpan span) {
    return {hw::warp_min(span.first), hw::warp_max(span.last)};
  }
  [[nodiscard]] TS_DEVICE FlagSpan no_flags() const { return {params_.table.kv_len, -1}; }
  [[nodiscard]] TS_DEVICE FlagSpan span_of_warp(int kind, int warp) const {
    return hw::load_shared<FlagSpan>(hw::address_of(shared_.of[kind][warp]));
  }
  [[nodiscard]] TS_DEVICE FlagSpan* spans(int kind) const {
    return params_.spans + (std::int64_t{batch_} * kMaxFlagKinds + kind) * params_.chunks;
  }

  const FlaggedParams<Flagged>& params_;
  WarpSpans& shared_;
  int batch_;
  int chunk_;
  int token_;
  hw::Array<std::uint32_t, kMaxFlagKinds> votes_;
};

template <class Flagged>
struct NoteSpans {
  using Params = FlaggedParams<Flagged>;
  using SharedMemory = WarpSpans;
  static constexpr int kThreads = kChunkTokens;
  static constexpr const char* kName = "mask_note_flags";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const ChunkScan<Flagged> scan(params, shared);
    for (int kind = 0; kind < Flagged::kFlagKinds; ++kind) scan.note_span(kind);
  }
};

template <class Flagged>
struct FillChunk {
  using Params = FlaggedParams<Flagged>;
  using SharedMemory = WarpSpans;
  static constexpr int kThreads = kChunkTokens;
  static constexpr const char* kName = "mask_fill_flagged";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const ChunkScan<Flagged> scan(params, shared);
    hw::Array<Flags, kMaxFlagKinds> flags{};
    TS_UNROLL
    for (int kind = 0; kind < Flagged::kFlagKinds; ++kind) flags[kind] = scan.nearest(kind);
    if (!scan.in_range()) return;
    const Key key = scan.key();
    hw::store_global(
        params.table.values + std::int64_t{key.batch} * params.table.kv_len + key.index,
        hidden_by(params.rule, key, [&](int kind) { return flags[kind]; }));
  }
};

template <class OneRule>
void fill(const OneRule& rule, const Table& table, void* scratch, Stream stream) {
  if constexpr (OneRule::kFlagKinds == 0) {
    hw::for_each(table.size(), FillKey<OneRule>{rule, table}, stream);
  } else {
    const int chunks = ceil_div(table.kv_len, kChunkTokens);
    const FlaggedParams<OneRule> params{rule, table, static_cast<FlagSpan*>(scratch), chunks};
    hw::launch<NoteSpans<OneRule>>(table.batch * chunks, params, stream);
    hw::launch<FillChunk<OneRule>>(table.batch * chunks, params, stream);
  }
}

}  // namespace

void fill_on_gpu(const Rule& rule, const Table& table, void* scratch, Stream stream) {
  std::visit([&](const auto& one) { fill(one, table, scratch, stream); }, rule);
}

void expand_on_gpu(const Plan& outline, bool* visible, Stream stream) {
  hw::for_each(outline.slice_count() * outline.q_len * outline.kv_len, ExpandPair{outline, visible},
               stream);
}

}  // namespace tilesieve::mask
