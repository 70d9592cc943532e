// The planner against brute force, on seeded random intervals.
#include "mask/planner.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "attention/api/backend_ops.hpp"
#include "scenario.hpp"

namespace tilesieve::mask {
namespace {

using test::Guarded;

// An outline and the intervals that it points at.
class RandomMask {
 public:
  explicit RandomMask(unsigned seed) : random_(seed) {
    constexpr TileShape kTiles[] = {{64, 64}, {128, 128}, {8, 8}, {128, 80}, {192, 176}};
    outline = {.q_len = 1 + below(600), .kv_len = 1 + below(600), .tile = kTiles[below(5)]};
    if (below(2)) outline.band.min_lag = below(500) - 350;
    if (below(3) == 0) outline.band.max_lag = below(500) - 50;
    outline.mask_batch = 1 + below(2);
    outline.mask_heads = 1 + below(2);

    // Real masks keep their intervals over a stretch of keys, or move them along with the key.
    const int stretch = 1 + below(400);
    const bool slides = below(3) == 0;
    HiddenRows runs{};
    for (int key = 0; key < outline.slice_count() * outline.kv_len; ++key) {
      if (key == 0 || below(stretch) == 0) runs = {{bound(), bound()}, {bound(), bound()}};
      if (slides) runs.first.begin = std::min(runs.first.begin + 1, kFar);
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

TileClass true_class(const Plan& plan, int slice, Range rows, int key_tile) {
  int visible = 0;
  for (int key = key_tile * plan.tile.keys; key < (key_tile + 1) * plan.tile.keys; ++key) {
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
  return visible == rows.size() * plan.tile.keys ? TileClass::kWhole : TileClass::kPartial;
}

// Pairs that come out wrong if only the tile's cuts are tested.
int missed_by_cuts(const Plan& plan, int slice, Range rows, int key_tile) {
  const Cuts cuts = plan.cuts_of(slice, rows, key_tile);
  int missed = 0;
  for (int key = key_tile * plan.tile.keys; key < (key_tile + 1) * plan.tile.keys; ++key) {
    const HiddenRows runs = plan.hidden_rows(slice, key);
    for (int row = rows.begin; row < rows.end; ++row) {
      const bool hidden = (cuts.by(Cuts::kBand) && (plan.hidden_bits({}, key, row) & 1U) != 0) ||
                          (cuts.by(Cuts::kFirstRun) && runs.first.contains(row)) ||
                          (cuts.by(Cuts::kSecondRun) && runs.second.contains(row));
      missed += hidden == sees(plan, slice, row, key);
    }
  }
  return missed;
}

// Tiles by their class: what the plan says, then the truth.
using Census = std::map<std::pair<TileClass, TileClass>, int>;

// Returns the block's live tiles.
int check_row_block(const Plan& plan, int slice, const RowBlock& block, Census& census) {
  int live = 0;
  for (int key_tile = 0; key_tile < plan.key_tile_count(); ++key_tile) {
    const TileClass planned = plan.classify(slice, block.rows, key_tile);
    const TileClass truth = true_class(plan, slice, block.rows, key_tile);
    ++census[{planned, truth}];
    EXPECT_TRUE(planned == truth || planned == TileClass::kPartial)
        << "row " << block.rows.begin << ", key tile " << key_tile;
    if (planned == TileClass::kEmpty) continue;
    ++live;
    EXPECT_TRUE(block.key_tiles.contains(key_tile));
    EXPECT_EQ(missed_by_cuts(plan, slice, block.rows, key_tile), 0);
  }
  return live;
}

void check_slice(const Plan& plan, int slice, Census& census) {
  std::vector<int> live;
  for (int index = 0; index < plan.row_block_count(); ++index) {
    const RowBlock block = plan.row_block(slice, index);
    EXPECT_EQ(block.rows.begin, index * plan.tile.rows);
    EXPECT_EQ(block.rows.end, std::min((index + 1) * plan.tile.rows, plan.q_len));
    live.push_back(check_row_block(plan, slice, block, census));
  }
  if (!plan.has_intervals()) return;

  std::int64_t total = 0;
  std::vector<int> order;
  for (int rank = 0; rank < plan.row_block_count(); ++rank) {
    order.push_back(plan.row_block_by_rank(slice, rank).rows.begin / plan.tile.rows);
    total += live.at(order.back());
  }
  EXPECT_EQ(plan.live_tiles[slice], total);
  // Blocks are ordered by the power of two of their work, from 16 tiles up.
  const auto work = [&](int index) { return std::bit_width(live[index] / 16U); };
  EXPECT_TRUE(std::ranges::is_sorted(order, std::greater(), work));
  std::ranges::sort(order);
  EXPECT_EQ(std::ranges::adjacent_find(order), order.end()) << "a block is listed twice";
}

TEST(Planner, NeverHidesAVisiblePairNorCallsAPartialTileWhole) {
  Census census;
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const RandomMask mask(seed);
    Guarded storage = Guarded::of_bytes(plan_bytes(mask.outline), Device::cpu());
    const Plan plan = plan_on_cpu(mask.outline, storage.view().data);
    storage.read_bytes();
    for (int slice = 0; slice < plan.slice_count(); ++slice) check_slice(plan, slice, census);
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

class GpuPlanner : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override { test::skip_without(GetParam()); }
};

template <class T>
std::vector<std::byte> bytes_of(const T* array, std::int64_t count, Guarded& storage) {
  const auto offset = reinterpret_cast<const std::byte*>(array) -
                      static_cast<const std::byte*>(storage.view().data);
  const std::vector<std::byte> all = storage.read_bytes();
  return {all.begin() + offset, all.begin() + offset + count * sizeof(T)};
}

// The plan's arrays, without their padding.
std::vector<std::vector<std::byte>> contents(const Plan& plan, Guarded& storage) {
  const std::int64_t blocks = plan.slice_count() * plan.row_block_count();
  std::vector arrays{bytes_of(plan.row_blocks, blocks, storage),
                     bytes_of(plan.longest_first, blocks, storage),
                     bytes_of(plan.live_tiles, plan.slice_count(), storage)};
  for (int tile = 0; tile < plan.slice_count() * plan.key_tile_count(); ++tile) {
    arrays.push_back(bytes_of(plan.bounds + tile, 1, storage));
    arrays.back().resize(offsetof(KeyTileBounds, seen_by) + sizeof(Range));
  }
  return arrays;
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
