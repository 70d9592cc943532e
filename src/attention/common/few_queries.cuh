// A call whose queries fit one tile, as in decoding, would fill neither its tiles nor the GPU. So
// the heads that share keys are packed into one tile, and the keys are split between blocks. The
// forward kernel then writes partial results, which a second kernel merges in a fixed order.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "attention/common/scores.cuh"
#include "attention/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

struct SplitKv {
  int pack_shift = 0;  // tile row r is query r >> pack_shift; the bits shifted out pick its head
  int splits = 1;

  [[nodiscard]] TS_HOST_DEVICE bool packed() const { return pack_shift > 0; }
  [[nodiscard]] bool needs_merge() const { return packed() || splits > 1; }
  [[nodiscard]] TS_HOST_DEVICE int heads_per_tile(const Extents& size) const {
    return packed() ? size.group_size() : 1;
  }

  // From the shape alone, never from the device: the result's bits depend on it.
  static SplitKv of(const Extents& size, mask::TileShape tile, bool group_shares_mask) {
    constexpr std::int64_t kNominalBlocks = 132;
    constexpr int kMostSplits = 64;
    constexpr int kItemCost = 1;  // in tiles, like the next
    constexpr int kMergeCost = 2;
    SplitKv best;
    if (size.q_len > tile.rows) return best;
    const int shift = std::bit_width(static_cast<unsigned>(size.group_size() - 1));
    if (group_shares_mask && (std::int64_t{size.q_len} << shift) <= tile.rows)
      best.pack_shift = shift;

    const std::int64_t items = std::int64_t{size.batch} * size.heads / best.heads_per_tile(size);
    const int tiles = ceil_div(size.kv_len, tile.keys);
    const auto cost = [&](SplitKv division) {
      return ceil_div(items * division.splits, kNominalBlocks) *
                 (ceil_div(tiles, division.splits) + kItemCost) +
             (division.needs_merge() ? kMergeCost : 0);
    };
    if (items >= 4 * kNominalBlocks) return best;
    for (int splits = 2; splits <= std::min(tiles, kMostSplits); ++splits) {
      const SplitKv candidate{best.pack_shift, splits};
      if (cost(candidate) < cost(best)) best = candidate;
    }
    return best;
  }
};

// Where the forward kernel writes instead of `out` and `lse`. Their batch axis counts splits too,
// and a packed tile's rows run on through the room of all its heads.
struct PartialResults {
  Operand out;
  Operand lse;
  std::size_t bytes;

  // With a null `memory`, good only for `bytes`.
  static PartialResults in(void* memory, const Extents& size, SplitKv division) {
    const std::int64_t rows =
        ceil_div(size.q_len << division.pack_shift, division.heads_per_tile(size));
    const std::int64_t batch_rows = rows * size.heads;
    const std::int64_t all_rows =
        division.needs_merge() ? batch_rows * size.batch * division.splits : 0;
    const std::int64_t out_bytes = all_rows * size.value_dim * std::int64_t{sizeof(BFloat16)};
    void* const lse = memory == nullptr ? nullptr : static_cast<std::byte*>(memory) + out_bytes;
    return {{memory, batch_rows * size.value_dim, size.value_dim, rows * size.value_dim},
            {lse, batch_rows, 1, rows},
            out_bytes + all_rows * sizeof(float)};
  }
};

// The forward workspace holds the ticket counter, then any partial results.
inline constexpr int kTicketBytes = 256;

inline std::size_t forward_workspace_bytes(const Extents& size, mask::TileShape tile) {
  const auto partial_bytes = [&](bool group_shares_mask) {
    return PartialResults::in(nullptr, size, SplitKv::of(size, tile, group_shares_mask)).bytes;
  };
  return kTicketBytes + std::max(partial_bytes(false), partial_bytes(true));
}

// A warp merges one row of one head, eight channels to a lane.
template <class Element, bool kStartsEarly>
struct MergeKernel {
  struct Params {
    ForwardProblem problem;
    SplitKv division;
    PartialResults partial;
  };
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = "attention_merge";

  static TS_HOST_DEVICE std::int64_t rows(const Extents& size) {
    return std::int64_t{size.batch} * size.heads * size.q_len;
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    if constexpr (kStartsEarly) hw::let_next_kernel_start();
    const ForwardProblem& problem = params.problem;
    const Extents& size = problem.size;
    const int splits = params.division.splits;
    const int index = hw::block_index() * kWarps + hw::warp_index();
    if (index >= rows(size)) return;
    const int row = index % size.q_len;
    const int head = index / size.q_len % size.heads;
    const int batch = index / size.q_len / size.heads;
    const int member = head % params.division.heads_per_tile(size);
    const int tile_row = (row << params.division.pack_shift) + member;
    const float* lses =
        params.partial.lse.template row<float>(batch * splits, tile_row, head - member);
    const Element* outs =
        params.partial.out.template row<Element>(batch * splits, tile_row, head - member);
    const auto lse_of = [&](int split) {
      return hw::load_global(lses + split * params.partial.lse.batch_stride);
    };

    if constexpr (kStartsEarly) hw::wait_for_previous_kernel();
    const float sink =
        problem.sinks == nullptr ? -kInfinity : hw::load_global(problem.sinks + head);
    float largest = hw::max(sink, kNoShift);
    for (int split = hw::lane_index(); split < splits; split += hw::kWarpSize) {
      largest = hw::max(largest, lse_of(split));
    }
    TS_UNROLL
    for (int span = 1; span < hw::kWarpSize; span *= 2) {
      largest = hw::max(largest, hw::shuffle_xor(largest, span));
    }
    const int column = hw::lane_index() * 8;
    if (column >= size.value_dim) return;

    const auto weight_of = [&](float lse) { return hw::exp2((lse - largest) * kLog2E); };
    float total = weight_of(sink);
    hw::Array<float, 8> sums{};
    // In batches, whose loads are in flight together.
    constexpr int kBatch = 8;
    for (int first = 0; first < splits; first += kBatch) {
      TS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int split = min_of(first + i, splits - 1);
        const float lse = lse_of(split);
        const auto part = hw::load_global(reinterpret_cast<const Chunk*>(
            outs + split * params.partial.out.batch_stride + column));
        const float weight = first + i < splits ? weight_of(lse) : 0;
        total += weight;
        TS_UNROLL
        for (int channel = 0; channel < 8; ++channel) {
          sums[channel] =
              hw::fma(weight, hw::unpack<Element>(part[channel / 2])[channel % 2], sums[channel]);
        }
      }
    }

    const float normaliser = total == 0 ? 0 : hw::reciprocal(total);
    Chunk out;
    TS_UNROLL
    for (int word = 0; word < 4; ++word) {
      out[word] = hw::pack<Element>(sums[2 * word] * normaliser, sums[2 * word + 1] * normaliser);
    }
    hw::store_global(reinterpret_cast<Chunk*>(problem.out.row<Element>(batch, row, head) + column),
                     out);
    if (problem.lse != nullptr && column == 0) {
      hw::store_global(problem.lse + index, hw::fma(hw::log2(total), kLn2, largest));
    }
  }
};

}  // namespace tilesieve::attn
