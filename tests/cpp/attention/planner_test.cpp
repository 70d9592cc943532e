// The planner against brute force, on seeded random intervals.
#include "mask/planner.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <set>
#include <span>

#include "attention/api/backend_ops.hpp"
#include "scenario.hpp"

namespace tilesieve::mask {
namespace {

using test::Guarded;

// An outline and the intervals that it points at.
class RandomMask {
 public:
  explicit RandomMask(unsigned seed) : random_(seed) {
    constexpr TileShape kTiles[] = {{64, 64}, {128, 128}, {16, 8}, {128, 80}, {192, 176}};
    constexpr int kHeads[] = {1, 1, 1, 4, 6, 7, 32};
    outline = {.q_len = 1 + below(600), .kv_len = 1 + below(600), .tiling = {kTiles[below(5)]}};
    if (below(2)) {
      outline.tiling.items = Axis::kKeys;
    } else {
      outline.tiling.packing = HeadPacking::of(kHeads[below(7)]);
    }
    outline.kv_heads = 1 + below(2);
    if (below(2)) outline.band.min_lag = below(500) - 350;
    if (below(3) == 0) outline.band.max_lag = below(500) - 50;
    outline.mask_batch = 1 + below(2);
    outline.mask_heads = 1 + below(2);

    // Real masks keep their intervals over a stretch of keys, or move them along with the key.
    const int stretch = 1 + below(400);
    const bool slides = below(3) == 0;
    const bool has_documents = below(2) == 0;
    HiddenRows runs{};
    for (int key = 0; key < outline.slice_count() * outline.kv_len; ++key) {
      if (key % outline.kv_len == 0 || below(stretch) == 0) {
        // Documents, with rows and keys between them that belong to none.
        const int first = key % outline.kv_len == 0 ? below(3) : runs.second.begin + 9 * below(2);
        runs = has_documents ? HiddenRows{{0, first}, {first + below(stretch + 1), kFar}}
                             : HiddenRows{{bound(), bound()}, {bound(), bound()}};
      }
      if (slides && !has_documents) runs.first.begin = std::min(runs.first.begin + 1, kFar);
      hidden.push_back(runs);
    }
    outline.hidden = hidden.data();
  }

  Plan outline;
  std::vector<HiddenRows> hidden;

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  int bound() {
    const int choices[] = {0, kFar, 64 * below(10), below(outline.q_len + 9)};
    return choices[std::min(below(6), 3)];
  }

  std::mt19937 random_;
};

bool sees(const Plan& plan, int slice, int row, int key) {
  if (key >= plan.kv_len) return false;
  if (row - key < plan.band.min_lag || row - key > plan.band.max_lag) return false;
  if (plan.hidden == nullptr) return true;
  const auto [first, second] = plan.hidden[slice * plan.kv_len + key];
  return (row < first.begin || row >= first.end) && (row < second.begin || row >= second.end);
}

TileClass true_class(const Plan& plan, int slice, Range rows, Range keys) {
  int visible = 0;
  for (int key = keys.begin; key < keys.end; ++key) {
    const HiddenRows runs = plan.hidden_rows(slice, key);
    for (int first = rows.begin; first < rows.end; first += 32) {
      const std::uint32_t hidden = plan.hidden_bits(runs, key, first);
      for (int row = first; row < std::min(first + 32, rows.end); ++row) {
        visible += sees(plan, slice, row, key);
        if (sees(plan, slice, row, key) == (hidden >> (row - first) & 1U)) {
          ADD_FAILURE() << "wrong bit for row " << row << " and key " << key;
          return TileClass::kPartial;
        }
      }
    }
  }
  if (visible == 0) return TileClass::kEmpty;
  return visible == rows.size() * plan.tile().keys ? TileClass::kWhole : TileClass::kPartial;
}

// Pairs that come out wrong if only the tile's cuts are tested, those that fill it up included.
int missed_by_cuts(const Plan& plan, int slice, Range rows, const KeyTile& tile) {
  const Cuts cuts = plan.cuts(rows, tile);
  int missed = 0;
  const int end =
      plan.tiling.items == Axis::kRows ? tile.keys.end : tile.keys.begin + plan.tile().keys;
  for (int key = tile.keys.begin; key < end; ++key) {
    const HiddenRows runs = plan.hidden_rows(slice, key);
    for (int row = rows.begin; row < rows.end; ++row) {
      const bool hidden = (cuts.by(Cuts::kBand) && (plan.hidden_bits({}, key, row) & 1U) != 0) ||
                          (cuts.by(Cuts::kFirstRun) && runs.first.contains(row)) ||
                          (cuts.by(Cuts::kSecondRun) && runs.second.contains(row));
      missed += hidden == (key < tile.keys.end && sees(plan, slice, row, key));
    }
  }
  return missed;
}

// Tiles by their class: what the plan says, then the truth.
using Census = std::map<std::pair<TileClass, TileClass>, int>;

// Returns the block's live tiles.
int check_row_block(const Plan& plan, int slice, const RowBlock& block, Census& census) {
  std::vector<int> live;
  for (int index = 0; index < plan.counts(slice).key_tiles; ++index) {
    const KeyTile tile = plan.key_tile(slice, index);
    const TileClass planned = plan.classify(slice, block, index);
    const TileClass truth = true_class(plan, slice, block.rows, tile.keys);
    ++census[{planned, truth}];
    EXPECT_TRUE(planned == truth || planned == TileClass::kPartial)
        << "row " << block.rows.begin << ", key tile " << index;
    if (planned == TileClass::kEmpty) continue;
    const auto& [hull, gap] = block.key_tiles;
    EXPECT_TRUE(hull.contains(index) && !gap.contains(index));
    EXPECT_EQ(tile.keys.begin, block.first_key + (index - hull.begin) * plan.tile().keys);
    EXPECT_EQ(missed_by_cuts(plan, slice, block.rows, tile), 0);
    EXPECT_EQ(plan.next_live_tile(slice, block, index, -1), live.empty() ? -1 : live.back());
    EXPECT_EQ(live.empty() ? hull.begin : plan.next_live_tile(slice, block, live.back()), index);
    live.push_back(index);
    if (plan.tiling.items == Axis::kRows) continue;
    const Sequence sequence = plan.sequence(slice, plan.sequence_of_tile(slice, index));
    const Span blocks = plan.blocks_seeing(tile, sequence);
    const int own = block.index - plan.own_block(sequence);
    EXPECT_TRUE(blocks.hull.contains(own) && !blocks.gap.contains(own));
  }
  EXPECT_EQ(block.key_tiles.hull.end, live.empty() ? 0 : live.back() + 1);
  return static_cast<int>(live.size());
}

// The sequences by their definition: each grows until no visible pair leaves it.
std::vector<std::array<int, 4>> true_sequences(const Plan& plan, int slice) {
  std::vector<std::array<int, 4>> found;  // first row, end of rows, first key, end of keys
  const int alike = plan.slices_per_kv_head();
  for (int key = 0; key < plan.kv_len; ++key) {
    std::array own{kFar, 0, key, key + 1};
    for (int each = slice / alike * alike; each < (slice / alike + 1) * alike; ++each) {
      for (int row = 0; row < plan.q_len; ++row) {
        if (sees(plan, each, row, key))
          own = {std::min(own[0], row), std::max(own[1], row + 1), key, key + 1};
      }
    }
    if (own[1] == 0) continue;
    for (; !found.empty() && found.back()[1] > own[0]; found.pop_back()) {
      own = {std::min(own[0], found.back()[0]), std::max(own[1], found.back()[1]), found.back()[2],
             key + 1};
    }
    found.push_back(own);
  }
  return found;
}

void check_sequences(const Plan& plan, int slice) {
  std::vector<std::array<int, 4>> planned;
  for (int index = 0; index + 1 < plan.counts(slice).sequences; ++index) {
    const Sequence sequence = plan.sequence(slice, index);
    planned.push_back(
        {sequence.rows.begin, sequence.rows.end, sequence.keys.begin, sequence.keys.end});
    EXPECT_EQ(plan.row_block(slice, plan.own_block(sequence)).rows.begin, sequence.rows.begin);
    EXPECT_EQ(plan.key_tile(slice, plan.own_tile(sequence)).keys.begin, sequence.keys.begin);
  }
  EXPECT_EQ(planned, true_sequences(plan, slice));
}

// Each key is in one tile, and each row of each packed head in one slab.
void check_cover(const Plan& plan, int slice) {
  int end = 0;
  for (int index = 0; index < plan.counts(slice).key_tiles; ++index) {
    const Range keys = plan.key_tile(slice, index).keys;
    EXPECT_EQ(keys.begin, end);
    end = keys.end;
  }
  EXPECT_EQ(end, plan.kv_len);

  const HeadPacking& packing = plan.tiling.packing;
  std::vector<int> times(std::size_t{1} * plan.q_len * packing.heads());
  for (int index = 0; index < plan.counts(slice).row_blocks; ++index) {
    const RowBlock block = plan.row_block(slice, index);
    for (int row = 0; row < plan.tile().rows; ++row) {
      const auto corner = packing.corner_of(block.first_slab + row / kSlabRows);
      const auto within = packing.within_slab(row % kSlabRows);
      const int query = block.rows.begin + corner.query + within.query;
      if (query < block.rows.end) ++times.at(query * packing.heads() + corner.head + within.head);
    }
  }
  EXPECT_EQ(std::ranges::count(times, 1), std::ssize(times));
}

// Returns each block's live tiles.
std::vector<int> check_slice(const Plan& plan, int slice, Census& census) {
  const Counts most = most_counts(plan);
  EXPECT_LE(plan.counts(slice).row_blocks, most.row_blocks);
  EXPECT_LE(plan.counts(slice).key_tiles, most.key_tiles);
  check_cover(plan, slice);
  if (plan.has_intervals()) check_sequences(plan, slice);
  std::vector<int> live(plan.counts(slice).row_blocks);
  for (int index = 0; index < std::ssize(live); ++index) {
    live[index] = check_row_block(plan, slice, plan.row_block(slice, index), census);
  }
  return live;
}

// `live` has the live tiles of each slice's blocks.
void check_order(const Plan& plan, const std::vector<std::vector<int>>& live) {
  const std::span order(plan.arrays.longest_first, plan.arrays.workload->items);
  EXPECT_EQ(plan.arrays.class_begins[kLengthClasses], std::ssize(order));
  std::set<std::pair<int, int>> listed;
  for (const auto [slice, index] : order) {
    if (plan.tiling.items == Axis::kKeys && index > 0) {
      // Key tiles that add to the same rows must keep their order.
      const int own = slice * plan.slices_per_item();
      const bool follows =
          plan.sequence_of_tile(own, index) == plan.sequence_of_tile(own, index - 1) &&
          index > plan.own_tile(plan.sequence(own, plan.sequence_of_tile(own, index)));
      EXPECT_TRUE(!follows || listed.contains({slice, index - 1}));
    }
    EXPECT_TRUE(listed.insert({slice, index}).second) << "an item is listed twice";
  }
  if (plan.tiling.items == Axis::kKeys) return;
  const int longest = plan.arrays.workload->longest;
  const auto kind = [&](ItemIndex item) {
    int found = 0;
    while (found < kLengthClasses - 1 && live[item.slice][item.index] <= longest >> (found + 1))
      ++found;
    return found;
  };
  EXPECT_TRUE(std::ranges::is_sorted(order, std::less(), kind));
}

TEST(Planner, NeverHidesAVisiblePairNorCallsAPartialTileWhole) {
  Census census;
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(seed);
    Guarded storage = Guarded::of_bytes(plan_bytes(mask.outline), Device::cpu());
    const Plan plan = plan_on_cpu(mask.outline, storage.view().data);
    storage.read_bytes();
    std::vector<std::vector<int>> live(plan.slice_count());
    for (int slice = 0; slice < plan.slice_count(); ++slice)
      live[slice] = check_slice(plan, slice, census);
    check_order(plan, live);
  }
  // Calling every tile partial would be safe, and useless.
  for (const TileClass truth : {TileClass::kEmpty, TileClass::kWhole}) {
    EXPECT_GT((census[{truth, truth}]), (4 * census[{TileClass::kPartial, truth}]));
  }
}

TEST(Planner, IsExactOnABand) {
  Census census;
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Plan plan = RandomMask(seed).outline;
    plan.hidden = nullptr;
    check_slice(plan, 0, census);
  }
  EXPECT_EQ(census.size(), 3U);
}

// Far more tiles than a search takes one by one.
TEST(Planner, FindsAWindowBehindGlobalTokens) {
  constexpr int kLength = 600'000;
  std::vector<HiddenRows> hidden(kLength);
  for (int key = 8; key < kLength; ++key) hidden[key] = {{0, key}, {key + 16, kFar}};
  const Plan outline{
      .q_len = kLength, .kv_len = kLength, .tiling = {{16, 8}}, .hidden = hidden.data()};
  Guarded storage = Guarded::of_bytes(plan_bytes(outline), Device::cpu());
  const Plan plan = plan_on_cpu(outline, storage.view().data);
  for (int index = 2; index < kLength / 16 && !HasFailure(); ++index) {
    const auto [hull, gap] = plan.row_block(0, index).key_tiles;
    EXPECT_EQ((std::array{hull.begin, gap.begin, gap.end, hull.end}),
              (std::array{0, 1, 2 * index - 2, 2 * index + 2}));
  }
}

class GpuPlanner : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override { test::skip_without(GetParam()); }
};

// The numbers in a plan's arrays, without their padding and spare room.
std::vector<int> contents(const Plan& plan, Guarded& storage) {
  const std::vector<std::byte> all = storage.read_bytes();
  std::vector<int> numbers;
  const auto take = [&]<class T>(const T* address, std::size_t bytes = sizeof(T)) {
    const std::byte* const from = all.data() + (reinterpret_cast<const std::byte*>(address) -
                                                static_cast<const std::byte*>(storage.view().data));
    const std::size_t taken = numbers.size();
    numbers.resize(taken + bytes / sizeof(int));
    std::memcpy(numbers.data() + taken, from, bytes);
    T value{};
    std::memcpy(static_cast<void*>(&value), from, bytes);
    return value;
  };
  const PlanArrays& arrays = plan.arrays;
  for (int slice = 0; slice < plan.slice_count(); ++slice) {
    const Counts counts = take(arrays.counts + slice, 3 * sizeof(int));
    for (int i = 0; i < counts.sequences; ++i)
      take(arrays.sequences + Plan::at(slice, arrays.room.sequences, i));
    for (int i = 0; i < counts.key_tiles; ++i)
      take(arrays.key_tiles + Plan::at(slice, arrays.room.key_tiles, i));
    for (int i = 0; i < counts.row_blocks; ++i) {
      take(arrays.row_blocks + Plan::at(slice, arrays.room.row_blocks, i),
           offsetof(RowBlock, first_slab) + sizeof(int));
    }
  }
  const int items = take(arrays.workload).items;
  for (int i = 0; i < items; ++i) take(arrays.longest_first + i);
  for (int i = 0; i <= kLengthClasses; ++i) take(arrays.class_begins + i);
  return numbers;
}

TEST_P(GpuPlanner, AgreesWithTheCpus) {
  const Device device = test::device_for(GetParam());
  for (unsigned seed = 0; seed < 30; ++seed) {
    RandomMask mask(seed);
    Guarded host_storage = Guarded::of_bytes(plan_bytes(mask.outline), Device::cpu());
    const Plan expected = plan_on_cpu(mask.outline, host_storage.view().data);

    std::vector<std::int32_t> words(mask.hidden.size() * 4);
    std::memcpy(words.data(), mask.hidden.data(), words.size() * sizeof(words[0]));
    const Guarded hidden = Guarded::of_ints(words, {std::ssize(words)}, device);
    mask.outline.hidden = static_cast<const HiddenRows*>(hidden.view().data);
    Guarded storage = Guarded::of_bytes(plan_bytes(mask.outline), device);
    const Plan actual =
        attn::ops_of(GetParam()).masks.plan(mask.outline, storage.view().data, nullptr);

    EXPECT_TRUE(contents(actual, storage) == contents(expected, host_storage)) << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuPlanner, testing::Values(Backend::kSim, Backend::kSm80),
                         [](const auto& test) { return std::string(backend_name(test.param)); });

}  // namespace
}  // namespace tilesieve::mask
