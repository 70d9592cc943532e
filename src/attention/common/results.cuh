// What the forward kernels write besides `out`, straight from a warp's registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/residual.hpp"
#include "attention/schedule/forward.cuh"
#include "attention/work.cuh"

namespace tilesieve::attn {

// Residual::encode for two numbers at once, into bytes 1 and 3. What the first spills into the
// second moves its rounding by at most a quarter of a unit.
template <class Element>
TS_DEVICE std::uint32_t encode_pair(float first, float second) {
  constexpr int kLowestBit = Residual<Element>::kLowestBit;
  constexpr int kDropped = kLowestBit > 8 ? 8 : 0;
  const std::uint32_t halves =
      hw::permute_bytes(same_bits<std::uint32_t>(first), same_bits<std::uint32_t>(second),
                        kDropped == 0 ? 0x5410 : 0x6521);
  return halves * (1U << (8 + kDropped - kLowestBit)) + 0x00800080U;
}

// What a split of the keys leaves of a row, beside its sums of weighted values.
struct alignas(16) PartialRow {
  float shift;
  float sum;
  float rounded_sum;
  int splits;  // that the row has
};

// The forward workspace holds the ticket counter, then any partial results.
inline constexpr int kTicketBytes = 256;

// Which part of its rows' keys an item has.
struct alignas(8) KeyPart {
  int split = 0;
  std::uint16_t room = 1;    // for splits, in each row's partial results; 1 if it has none
  std::uint8_t splits = 1;   // of those, how many are used; only the merge of a dense call reads it
  std::uint8_t segment = 0;  // a Segment's place

  static TS_DEVICE KeyPart of(int split, int room, int splits, std::uint8_t segment = 0) {
    return {split, static_cast<std::uint16_t>(room), static_cast<std::uint8_t>(splits), segment};
  }
  [[nodiscard]] TS_DEVICE bool is_split() const { return room > 1; }
};

// Where a slab's first row goes.
struct alignas(16) SlabPlace {
  Slab slab;
  float* totals;  // its lse, or null; with splits, its PartialRow
  int per_query;  // floats from there to another row's
  int per_head;
  std::uint8_t* residual;
  KeyPart part;
};

struct RowResults {
  Extents size;
  mask::HeadPacking packing;
  const float* sinks;
  float* lse;                // null if it is not wanted, like the next
  std::uint8_t* residual;    // contiguous
  int splits;                // that each row has room for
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

  [[nodiscard]] TS_DEVICE SlabPlace place_of(const Slab& slab, const KeyPart& part) const {
    const std::int64_t index = index_of(slab.batch, slab.queries.begin, slab.head);
    if (part.is_split()) [[unlikely]] {
      const int floats = part.room * int{sizeof(PartialRow) / sizeof(float)};
      float* const first = &partial_rows[index * part.room + part.split].shift;
      return {slab, first, size.heads * floats, floats, nullptr, part};
    }
    return {slab,
            lse == nullptr ? nullptr : lse + like_lse(slab.batch, slab.queries.begin, slab.head),
            1,
            size.q_len,
            residual == nullptr ? nullptr : residual + index * size.value_dim,
            part};
  }

  [[nodiscard]] TS_DEVICE RowPair sinks_of(const Slab& slab) const {
    if (sinks == nullptr) return {-kInfinity, -kInfinity};
    const int lane = late_lane();
    return {hw::load_global(sinks + row_of(slab, lane / 4).head),
            hw::load_global(sinks + row_of(slab, lane / 4 + 8).head)};
  }

  // Writes lse, or a split's part of it.
  TS_DEVICE void store_totals(const SlabPlace& place, const OnlineSoftmax::Totals& totals,
                              bool wanted = true) const {
    // The first two lanes of each quad store one row each, and the others a split's sums.
    static_assert(offsetof(PartialRow, sum) == sizeof(float));
    const int lane = late_lane();
    const auto own = [&](const RowPair& pair) { return lane % 2 == 0 ? pair[0] : pair[1]; };
    const auto [query, head] = packing.within_slab(lane / 4 + lane % 2 * 8);
    const int word = lane / 2 % 2;
    const float of_split = word == 0 ? own(totals.shift) : own(totals.sum);
    hw::store_global_if(
        wanted & has_query(place, query) & (place.totals != nullptr) & (word < place.part.room),
        place.totals + (query * place.per_query + head * place.per_head + word),
        place.part.is_split() ? of_split : own(totals.lse));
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
  TS_DEVICE void store_residual(const SlabPlace& place, const Sums& sums, const RowPair& factors,
                                int first_channel = 0) const {
    const int left = size.value_dim - first_channel;
    const int lane = late_lane();
    // Bytes 1 and 3 are those of two neighbouring channels.
    const auto pair_at = [&](int row, int column) {
      const int i = column / 2 + 2 * row;
      return encode_pair<Element>(sums[i] * factors[row], sums[i + 1] * factors[row]);
    };
    hw::Array<std::uint8_t*, 2> starts;
    hw::Array<bool, 2> exists;
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto [query, head] = packing.within_slab(lane / 4 + 8 * row);
      exists[row] = has_query(place, query);
      starts[row] =
          place.residual + first_channel + std::int64_t{query * size.heads + head} * size.value_dim;
      TS_UNROLL
      for (int run = 0; run + kResidualRun <= kColumns; run += kResidualRun) {
        const auto four_at = [&](int column) {
          return hw::permute_bytes(pair_at(row, column), pair_at(row, column + 8), 0x7531);
        };
        hw::store_global_if(exists[row] & (run + kResidualRun <= left),
                            starts[row] + run + lane % 4 * 8,
                            hw::Vector<std::uint32_t, 2>{four_at(run), four_at(run + 16)});
      }
    }
    if (left % kResidualRun == 0) return;
    TS_UNROLL
    for (int column = 0; column < kColumns; column += 8) {
      if (column % kResidualRun == kResidualRun - 8) continue;  // it would complete a run
      if (column >= left || column < left / kResidualRun * kResidualRun) continue;
      TS_UNROLL
      for (int row = 0; row < 2; ++row) {
        if (!exists[row]) continue;
        hw::store_global(
            reinterpret_cast<std::uint16_t*>(starts[row] + column) + lane % 4,
            static_cast<std::uint16_t>(hw::permute_bytes(pair_at(row, column), 0, 0x31)));
      }
    }
  }

  template <int kColumns, class Sums>
  TS_DEVICE void store_partial(const SlabPlace& place, const Sums& sums,
                               const RowPair& rounded_sums, int first_channel = 0) const {
    for_each_row(place.slab, [&](int row, std::int64_t index, int quad_lane) {
      using Pair = hw::Vector<float, 2>;
      index = index * place.part.room + place.part.split;
      if (quad_lane == 0 && first_channel == 0) {
        hw::store_global(reinterpret_cast<Pair*>(&partial_rows[index].rounded_sum),
                         Pair{rounded_sums[row], same_bits<float>(int{place.part.splits})});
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

  static TS_DEVICE bool has_query(const SlabPlace& place, int query) {
    return place.slab.queries.begin + query < place.slab.queries.end;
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
