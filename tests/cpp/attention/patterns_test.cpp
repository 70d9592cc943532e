// Masks of any pattern: their kernels on the simulator, and their plans against brute force.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "attention/api/backend_ops.hpp"
#include "mask/arguments.hpp"
#include "mask/state.hpp"

namespace tilesieve::mask {
namespace {

const Routines& simulated() { return attn::ops_of(Backend::kSim).masks; }

TEST(PatternKernels, AgreeWithTheCpu) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const int block : {1, 5, 100}) {
    constexpr int kRows = 150;
    constexpr int kKeys = 200;
    std::vector<std::int32_t> keep(std::size_t{2} * kRows * kKeys);
    std::ranges::generate(keep, [&] { return random() % 3 == 0; });
    const Integers values{keep.data(), DType::kInt32, 0, std::int64_t{kRows} * kKeys, 1, kKeys};
    const Pattern pattern{values, 1, 2, kRows, kKeys, block, block};
    std::vector<int> cells(pattern.cell_count());
    std::iota(cells.rbegin(), cells.rend(), 0);

    const auto results = [&](const Routines& routines) {
      std::vector<std::uint8_t> found(cells.size());
      std::vector<Bitmap> bitmaps(cells.size());
      routines.survey(pattern, found.data(), nullptr);
      routines.pack(pattern, cells.data(), pattern.cell_count(), bitmaps.data(), nullptr);
      const auto bytes = std::as_bytes(std::span(bitmaps));
      return std::pair(found, std::vector(bytes.begin(), bytes.end()));
    };
    EXPECT_TRUE(results(simulated()) == results(routines_for(Device::cpu()))) << block;
  }
}

TEST(PatternKernels, FillWholeCells) {
  constexpr int kBatch = 2;
  constexpr int kHeads = 3;
  constexpr int kRows = 150;
  constexpr int kKeys = 650;  // more than one strip
  std::mt19937 random(1);     // NOLINT(bugprone-random-generator-seed)
  for (const BlockSize block : {BlockSize{64, 64}, {128, 192}, {kMaxLength, 64}}) {
    const auto down = ceil_div<std::int64_t>(kRows, block.rows);
    const auto across = ceil_div<std::int64_t>(kKeys, block.keys);
    std::vector<std::int32_t> keep(down * across * kBatch * kHeads);
    std::ranges::generate(keep, [&] { return random() % 2; });
    const TensorView view = TensorView::contiguous(keep.data(), DType::kInt32, Device::cpu(),
                                                   {kBatch, kHeads, down, across});
    Pattern pattern = pairs(view, "keep");
    pattern.q_len = kRows;
    pattern.kv_len = kKeys;
    pattern.block_rows = static_cast<int>(block.rows);
    pattern.block_keys = static_cast<int>(block.keys);

    const auto dense = [](const Mask& mask) {
      std::vector<std::uint8_t> visible(std::size_t{kBatch} * kHeads * kRows * kKeys);
      mask.to_dense(TensorView::contiguous(visible.data(), DType::kBool, Device::cpu(),
                                           {kBatch, kHeads, kRows, kKeys}));
      return visible;
    };
    const Mask filled = State::from_whole_cells(pattern, simulated(), Device::cpu(), nullptr);
    const auto expected = dense(Mask::from_blocks(view, kRows, kKeys, block));
    EXPECT_TRUE(dense(filled) == expected) << block.rows;
    EXPECT_TRUE(dense(Mask::deserialize(filled.serialize())) == expected) << block.rows;
  }
}

constexpr int kRows = 450;
constexpr int kKeys = 4500;

// Scattered squares, of which some are striped.
bool scattered(std::int64_t /*b*/, std::int64_t h, std::int64_t i, std::int64_t j) {
  const std::int64_t square = (i / 128 * 7 + j / 128 * (j / 128) + h) % (i < 128 ? 3 : 23);
  return square == 0 || (square == 1 && (i + j) % 3 == 0);
}

TileClass true_class(const Plan& plan, int slice, Range rows, int tile) {
  const Range keys = plan.key_tile(slice, tile).keys;
  int visible = 0;
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int key = keys.begin; key < std::min(keys.end, kKeys); ++key) {
      visible += plan.band.covers({row, row + 1}, {key, key + 1}) && scattered(0, slice, row, key);
    }
  }
  if (visible == 0) return TileClass::kEmpty;
  return visible == rows.size() * plan.tile().keys ? TileClass::kWhole : TileClass::kPartial;
}

// Returns the block's live tiles, having checked that the walk over them finds exactly those.
std::int64_t check_row_block(const Plan& plan, int slice, const RowBlock& block, bool exact) {
  int previous = -1;
  std::int64_t live = 0;
  for (int tile = 0; tile < plan.counts(slice).key_tiles; ++tile) {
    const TileClass planned = plan.classify(slice, block, tile);
    EXPECT_TRUE(planned == true_class(plan, slice, block.rows, tile) ||
                (!exact && planned == TileClass::kPartial));
    if (planned == TileClass::kEmpty) continue;
    ++live;
    EXPECT_FALSE(intersection(block.rows, plan.key_tile(slice, tile).seen_by).empty());
    EXPECT_EQ(
        previous < 0 ? block.key_tiles.hull.begin : plan.next_live_tile(slice, block, previous),
        tile);
    previous = tile;
  }
  EXPECT_EQ(block.key_tiles.hull.end, previous + 1);
  return live;
}

TEST(PatternPlans, FindEveryLiveTile) {
  const Mask mask = Mask::from_function(scattered, 1, 2, kRows, kKeys);
  ASSERT_TRUE(mask.has_bitmaps());
  for (const Routines* routines : {&routines_for(Device::cpu()), &simulated()}) {
    for (const TileShape tile : {TileShape{64, 64}, {128, 128}, {48, 128}, {128, 96}}) {
      const bool exact = tile.rows == tile.keys;
      const Plan call{kRows, kKeys, {tile}, exact ? Band{} : Band{-3000, 50}};
      const PlanInUse held = State::of(mask).plan(call, *routines, {});
      std::int64_t live = 0;
      for (int slice = 0; slice < 2; ++slice) {
        for (int index = 0; index < held.plan.counts(slice).row_blocks; ++index) {
          live += check_row_block(held.plan, slice, held.plan.row_block(slice, index), exact);
        }
      }
      EXPECT_EQ(held.plan.arrays.workload->steps, static_cast<float>(live));
    }
  }
}

}  // namespace
}  // namespace tilesieve::mask
