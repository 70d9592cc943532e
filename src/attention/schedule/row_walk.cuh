// The steps of a backward item.
#pragma once

#include <cstdint>

#include "attention/schedule/backward.cuh"
#include "attention/schedule/step_flags.cuh"

namespace tilesieve::attn {

// A tile's rows or keys, in one word.
class ShortRange {
 public:
  ShortRange() = default;
  TS_DEVICE explicit ShortRange(mask::Range range)
      : bits_(static_cast<std::uint32_t>(range.begin) << 8 | range.size()) {}

  [[nodiscard]] TS_DEVICE int begin() const { return static_cast<int>(bits_ >> 8); }
  [[nodiscard]] TS_DEVICE int size() const { return static_cast<int>(bits_ & 0xFFU); }
  // All but the first `skipped`.
  [[nodiscard]] TS_DEVICE mask::Range after(int skipped = 0) const {
    return {begin() + skipped, begin() + size()};
  }

 private:
  static_assert(mask::kMaxLength <= 1 << 24);
  std::uint32_t bits_;
};

// One live tile of one query head.
struct alignas(16) BackwardStep {
  // What becomes of the step's share of dQ. With neither bit set, it is added to the running sum.
  static constexpr std::uint32_t kCloses = StepFlags::kFirstFree;  // the last: round and store dQ
  static constexpr std::uint32_t kNoShare = 2 * kCloses;           // the tile is empty
  static constexpr std::uint32_t kFollows = 4 * kCloses;           // there is a running sum
  static constexpr std::uint32_t kSplit = 8 * kCloses;  // its item has only a part of the heads
  static constexpr int kCutsShift = 8;                  // of a partial tile's mask::Cuts
  static constexpr int kSlotShift = 16;                 // of a split item's slot

  // Hopper's math warps read these four alone.
  StepFlags flags;
  ShortRange rows;  // none if no row sees the keys, which must then not be read
  ShortRange keys;
  int mask_slice;

  int batch;
  int head;
  int slab;  // the first of the rows' running sum
  int turn;  // the next_turn() of the step whose share comes just before, or 0

  static TS_DEVICE bool adds(StepFlags flags) { return !flags.has(kCloses | kNoShare); }
  static TS_DEVICE bool has_share(StepFlags flags) { return !flags.has(kNoShare); }
  [[nodiscard]] TS_DEVICE mask::Cuts cuts() const { return {flags.bits >> kCutsShift}; }
  [[nodiscard]] TS_DEVICE int slot() const { return static_cast<int>(flags.bits >> kSlotShift); }
  [[nodiscard]] TS_DEVICE bool closes() const { return flags.has(kCloses); }
  [[nodiscard]] TS_DEVICE bool adds() const { return adds(flags); }
  [[nodiscard]] TS_DEVICE bool follows() const { return flags.has(kFollows); }
  [[nodiscard]] TS_DEVICE int next_turn() const { return keys.begin() + 1; }
};

// The order in which an item visits its rows and query heads.
class alignas(16) RowWalk {
 public:
  RowWalk() = default;

  // By a whole warp.
  TS_DEVICE RowWalk(const mask::Plan& plan, const BackwardSchedule& schedule,
                    const BackwardOrder* order, int ticket)
      : item_(schedule.item(plan, order, ticket)) {
    const int slice = item_.mask_slice;
    const int number = plan.sequence_of_tile(slice, item_.key_tile);
    mask::KeyTile tile = plan.key_tile(slice, item_.key_tile);
    const mask::Sequence sequence = plan.sequence(slice, number);
    for (int member = 1; member < plan.slices_per_item(); ++member) {
      const mask::Range more = plan.key_tile(slice + member, item_.key_tile).seen_by;
      const mask::Range own = tile.seen_by.empty() ? more : tile.seen_by;
      if (!more.empty()) tile.seen_by = {min_of(own.begin, more.begin), max_of(own.end, more.end)};
      tile.from_all = {};
    }
    keys_ = ShortRange(tile.keys);
    blocks_ = plan.blocks_seeing(tile, sequence);
    first_block_ = plan.own_block(sequence);
    // Only sequences of several key tiles have running sums, and each starts a slab of its own.
    first_slab_ = sequence.rows.begin / mask::kSlabRows +
                  min_of(number, sequence.keys.begin / plan.tile().keys);

    // Head after head keeps fewer rows in L2. But where the tiles' rows are not in order, or the
    // longest tile leads, short tiles would wait for long ones.
    const bool in_order = hw::load_global(&order->all.in_order) != 0;
    cut_ = in_order && item_.step > 0 ? kHeadAfterHead : 0;
    if (in_order || blocks_.hull.empty()) return;

    // Rows that come back to the first keys after a gap, as a last document does that reads all
    // others, come first: tiles would otherwise reach them out of turn.
    const mask::KeyTile first = plan.key_tile(slice, plan.own_tile(sequence));
    const int returning = plan.blocks_seeing(first, sequence).gap.end;
    const int before =
        returning - blocks_.hull.begin - (returning >= blocks_.gap.end ? blocks_.gap.size() : 0);
    if (before > 0 && before < blocks_.size()) cut_ = before;
  }

  [[nodiscard]] TS_DEVICE const KeyItem& item() const { return item_; }
  [[nodiscard]] TS_DEVICE mask::Range keys() const { return keys_.after(); }

  // Those that may be live; at least one.
  [[nodiscard]] TS_DEVICE int step_count() const {
    return max_of(blocks_.size() * item_.heads.size(), 1);
  }

  // Not marked as first or last. `member` counts through the bundle.
  [[nodiscard]] TS_DEVICE BackwardStep step(const mask::Plan& plan, const Extents& size,
                                            int slabs_per_head, int index, int member = 0) const {
    const std::uint32_t cells = plan.has_cells() ? mask::Cuts::kCells : 0;
    const std::uint32_t all_cuts =
        mask::Cuts::kBand | (cells != 0 ? cells : mask::Cuts::kFirstRun | mask::Cuts::kSecondRun);
    BackwardStep step{flags_with(all_cuts, BackwardStep::kNoShare),
                      ShortRange({0, 0}),
                      keys_,
                      item_.mask_slice,
                      item_.batch,
                      item_.heads.begin + member * item_.heads.size(),
                      0,
                      0};
    const int count = blocks_.size();
    if (count == 0) return step;

    const int inner = cut_ == kHeadAfterHead ? count : item_.heads.size();
    const int outer = index / inner;
    step.head += cut_ == kHeadAfterHead ? outer : index - outer * inner;
    int position = cut_ == kHeadAfterHead ? index - outer * inner : outer + cut_;
    if (position >= count) position -= count;
    const int own = blocks_.at(item_.step > 0 ? position : count - 1 - position);
    if (plan.mask_heads > plan.kv_heads) step.mask_slice += step.head % plan.slices_per_item();
    step.slab = (item_.batch * size.heads + step.head) * slabs_per_head + first_slab_ +
                own * (plan.tile().rows / mask::kSlabRows);
    const mask::RowBlock block = plan.row_block(step.mask_slice, first_block_ + own);
    step.rows = ShortRange(block.rows);
    const mask::TileClass kind = plan.classify(step.mask_slice, block, item_.key_tile);
    if (kind == mask::TileClass::kEmpty) return step;

    // The rows that would fill up the block are another sequence's, and must be hidden too.
    const mask::Range filled{block.rows.begin,
                             min_of(block.rows.begin + plan.tile().rows, plan.q_len)};
    const std::uint32_t cuts =
        plan.cuts(filled, plan.key_tile(step.mask_slice, item_.key_tile)).bits |
        (kind == mask::TileClass::kPartial ? cells : 0);
    const mask::Range tiles = block.key_tiles.hull;
    const bool closes = item_.key_tile == (item_.step > 0 ? tiles.begin : tiles.end - 1);
    const int before = plan.next_live_tile(step.mask_slice, block, item_.key_tile, item_.step);
    if (before >= 0) step.turn = step.next_turn() + (before - item_.key_tile) * plan.tile().keys;
    step.flags = flags_with(
        cuts, (closes ? BackwardStep::kCloses : 0) | (before >= 0 ? BackwardStep::kFollows : 0));
    return step;
  }

 private:
  static constexpr int kHeadAfterHead = -1;

  [[nodiscard]] TS_DEVICE StepFlags flags_with(std::uint32_t cuts, std::uint32_t others) const {
    const std::uint32_t split =
        item_.slot < 0 ? 0 : BackwardStep::kSplit | item_.slot << BackwardStep::kSlotShift;
    return {split | cuts << BackwardStep::kCutsShift | (cuts != 0 ? StepFlags::kPartial : 0) |
            others};
  }

  KeyItem item_{};
  mask::Span blocks_{};
  ShortRange keys_{};
  int first_block_ = 0;
  int first_slab_ = 0;
  int cut_ = 0;  // the row blocks that go after the others, or kHeadAfterHead
};

}  // namespace tilesieve::attn
