// What the forward kernels write besides `out`, straight from a warp's registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/common/work.cuh"
#include "attention/residual.hpp"
#include "attention/schedule/forward.cuh"

namespace tilesieve::attn {

// Not a plain product: ptxas 13.0 may move the integer multiplication that follows onto `factor`.
template <class Element>
TS_DEVICE std::uint32_t encode_product(float sum, float factor) {
  return Residual<Element>::encode(hw::fma(sum, factor, 0));
}

// What a split of the keys leaves of a row, beside its sums of weighted values.
struct alignas(16) PartialRow {
  float shift;
  float sum;
  float rounded_sum;
};

// The forward workspace holds the ticket counter, then any partial results.
inline constexpr int kTicketBytes = 256;

struct RowResults {
  Extents size;
  mask::HeadPacking packing;
  const float* sinks;
  float* lse;              // null if it is not wanted, like the next
  std::uint8_t* residual;  // contiguous
  int splits;
  PartialRow* partial_rows;  // [batch, q_len, heads, splits]
  float* partial_sums;       // [batch, q_len, heads, splits, value_dim]

  static std::size_t workspace_bytes(const Extents& size, int splits) {
    return kTicketBytes +
           partial_count(size, splits) * (sizeof(PartialRow) + size.value_dim * sizeof(float));
  }

  static RowResults of(const ForwardProblem& problem, const mask::Tiling& tiling, int splits,
                       void* workspace) {
    auto* const rows =
        reinterpret_cast<PartialRow*>(static_cast<std::byte*>(workspace) + kTicketBytes);
    return {problem.size,
            tiling.packing,
            problem.sinks,
            problem.lse,
            problem.residual,
            splits,
            rows,
            reinterpret_cast<float*>(rows + partial_count(problem.size, splits))};
  }

  [[nodiscard]] TS_DEVICE RowResults with_splits(int count) const {
    RowResults other = *this;
    other.splits = count;
    return other;
  }

  [[nodiscard]] TS_DEVICE RowPair sinks_of(const Slab& slab) const {
    if (sinks == nullptr) return {-kInfinity, -kInfinity};
    const int lane = late_lane();
    return {hw::load_global(sinks + row_of(slab, lane / 4).head),
            hw::load_global(sinks + row_of(slab, lane / 4 + 8).head)};
  }

  // Writes lse, or a split's part of it.
  TS_DEVICE void store_totals(const Slab& slab, int split,
                              const OnlineSoftmax::Totals& totals) const {
    // The first two lanes of each quad store one row each.
    const int lane = late_lane();
    const auto own = [&](const RowPair& pair) { return lane % 2 == 0 ? pair[0] : pair[1]; };
    const auto [query, head] = row_of(slab, lane / 4 + lane % 2 * 8);
    if (lane % 4 >= 2 || query >= slab.queries.end) return;
    if (splits > 1) [[unlikely]] {
      PartialRow* const row = partial_rows + (index_of(slab.batch, query, head) * splits + split);
      hw::store_global(&row->shift, own(totals.shift));
      hw::store_global(&row->sum, own(totals.sum));
    } else if (lse != nullptr) {
      hw::store_global(lse + like_lse(slab.batch, query, head), own(totals.lse));
    }
  }

  // To an array that is laid out like lse.
  TS_DEVICE void store_numbers(const Slab& slab, float* to, const RowPair& numbers) const {
    const int lane = late_lane();
    const auto [query, head] = row_of(slab, lane / 4 + lane % 2 * 8);
    if (lane % 4 >= 2 || query >= slab.queries.end) return;
    hw::store_global(to + like_lse(slab.batch, query, head),
                     lane % 2 == 0 ? numbers[0] : numbers[1]);
  }

  // These two read the first kColumns of `sums`, which are the channels from `first_channel`.
  template <class Element, int kColumns, class Sums>
  TS_DEVICE void store_residual(const Slab& slab, const Sums& sums, const RowPair& factors,
                                int first_channel = 0) const {
    const int left = size.value_dim - first_channel;
    for_each_row(slab, [&](int row, std::int64_t index, int quad_lane) {
      std::uint8_t* const first = residual + (index * size.value_dim + first_channel);
      const auto pair_at = [&](int column) {
        const int i = column / 2 + 2 * row;
        return hw::permute_bytes(encode_product<Element>(sums[i], factors[row]),
                                 encode_product<Element>(sums[i + 1], factors[row]), 0x62);
      };
      const auto store_pair = [&](int column, int channels) {
        hw::store_global(reinterpret_cast<std::uint16_t*>(
                             first + residual_position(column + 2 * quad_lane, channels)),
                         static_cast<std::uint16_t>(pair_at(column)));
      };
      constexpr int kInRuns = kColumns / kResidualRun * kResidualRun;
      if (left < kInRuns) [[unlikely]] {
        TS_UNROLL
        for (int column = 0; column < kInRuns; column += 8) {
          if (column < left) store_pair(column, left);
        }
        return;
      }
      TS_UNROLL
      for (int run = 0; run < kInRuns; run += kResidualRun) {
        using Eight = hw::Vector<std::uint32_t, 2>;
        hw::store_global(reinterpret_cast<Eight*>(first + run) + quad_lane,
                         Eight{hw::permute_bytes(pair_at(run), pair_at(run + 8), 0x5410),
                               hw::permute_bytes(pair_at(run + 16), pair_at(run + 24), 0x5410)});
      }
      TS_UNROLL
      for (int column = kInRuns; column < kColumns; column += 8) {
        if (column < left) store_pair(column, kColumns);
      }
    });
  }

  template <int kColumns, class Sums>
  TS_DEVICE void store_partial(const Slab& slab, int split, const Sums& sums,
                               const RowPair& rounded_sums, int first_channel = 0) const {
    for_each_row(slab, [&](int row, std::int64_t index, int quad_lane) {
      using Pair = hw::Vector<float, 2>;
      index = index * splits + split;
      if (quad_lane == 0 && first_channel == 0) {
        hw::store_global(reinterpret_cast<Pair*>(&partial_rows[index].rounded_sum),
                         Pair{rounded_sums[row], 0});
      }
      Pair* const first =
          reinterpret_cast<Pair*>(partial_sums + (index * size.value_dim + first_channel)) +
          quad_lane;
      TS_UNROLL
      for (int column = 0; column < kColumns; column += 8) {
        const int i = column / 2 + 2 * row;
        if (column < size.value_dim - first_channel)
          hw::store_global(first + column / 2, Pair{sums[i], sums[i + 1]});
      }
    });
  }

 private:
  static std::int64_t partial_count(const Extents& size, int splits) {
    return splits == 1 ? 0 : std::int64_t{size.batch} * size.q_len * size.heads * splits;
  }

  [[nodiscard]] TS_DEVICE mask::HeadPacking::Corner row_of(const Slab& slab, int row) const {
    const auto [query, head] = packing.within_slab(row);
    return {slab.queries.begin + query, slab.head + head};
  }

  [[nodiscard]] TS_DEVICE std::int64_t index_of(int batch, int query, int head) const {
    return (std::int64_t{batch} * size.q_len + query) * size.heads + head;
  }

  [[nodiscard]] TS_DEVICE std::int64_t like_lse(int batch, int query, int head) const {
    return (std::int64_t{batch} * size.heads + head) * size.q_len + query;
  }

  // Calls visit(row, its index in [batch, q_len, heads], the lane in its quad) for those of the
  // thread's two rows that exist.
  template <class Visit>
  TS_DEVICE void for_each_row(const Slab& slab, Visit visit) const {
    const int lane = late_lane();
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto [query, head] = row_of(slab, lane / 4 + 8 * row);
      if (query >= slab.queries.end) continue;
      visit(row, index_of(slab.batch, query, head), lane % 4);
    }
  }
};

}  // namespace tilesieve::attn
