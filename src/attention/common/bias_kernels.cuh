// The two kernels that a bias adds to the backward pass. In both, a warp makes squares of the score
// matrix straight from global memory, so that it can visit them in whichever order its sum needs.
#pragma once

#include <cstdint>

#include "attention/common/backward_rows.cuh"
#include "attention/common/modified_keys.cuh"
#include "attention/common/row_numbers.cuh"
#include "attention/common/softmax.cuh"

namespace tilesieve::attn {

struct BiasParams {
  RowParams rows;
  ScoreScale scale;
  PairModifier modifier;
};

// 32 keys by 32 rows, transposed like the backward kernels' tiles.
template <class Element>
class Square {
 public:
  static constexpr int kSide = mask::kWordRows;
  static constexpr int kSlabs = kSide / kWarpRows;
  using Slab = hw::Accumulator<kSide>;
  using Slabs = hw::Array<Slab, kSlabs>;

  TS_DEVICE Square(const BiasParams& params, TileCorner corner) : params_(params), corner_(corner) {
    const mask::Plan& plan = params.rows.plan;
    const int slice = plan.slice_of(corner.batch, corner.head, size().heads);
    const std::uint32_t missing = hw::ones_from(min_of(size().q_len - corner.row, kSide));
    const int key = corner.key + hw::lane_index();
    const std::uint32_t word =
        key < size().kv_len ? plan.hidden_word(slice, key, corner.row) | missing : ~0U;
    is_empty_ = !hw::warp_any(word != ~0U);
    TS_UNROLL
    for (int line = 0; line < 2 * kSlabs; ++line)
      hidden_[line] =
          hw::shuffle(word, 8 * line + hw::lane_index() / 4) >> hw::lane_index() % 4 * 2;
  }

  [[nodiscard]] TS_DEVICE bool is_empty() const { return is_empty_; }

  [[nodiscard]] TS_DEVICE bool hides(int slab, int i) const {
    return (hidden_[2 * slab + row_of_element(i)] >> column_of_element(i) & 1) != 0;
  }

  [[nodiscard]] TS_DEVICE KeyPairs pairs(int slab) const {
    return corner_.pairs(slab * kWarpRows, hw::lane_index());
  }

  // K Q^T, capped. With kSteps of 1 it has the bits that the other kernels get; 2 is faster.
  template <int kSteps>
  [[nodiscard]] TS_DEVICE Slabs scores() const {
    const ForwardProblem& forward = params_.rows.problem.forward;
    Slabs scores = product<kSteps>(forward.k, forward.q, size().head_dim);
    if (params_.scale.capped) {
      TS_UNROLL
      for (Slab& slab : scores.values) params_.scale.cap(slab);
    }
    return scores;
  }

  // V dO^T
  [[nodiscard]] TS_DEVICE Slabs weight_gradients() const {
    const BackwardProblem& problem = params_.rows.problem;
    return product<2>(problem.forward.v, problem.d_out, size().value_dim);
  }

  // Of the row that holds element i.
  [[nodiscard]] TS_DEVICE RowNumbers* numbers(int i) const {
    return params_.rows.workspace.statistics<RowNumbers>(
        corner_.batch * size().heads + corner_.head,
        min_of(pairs(0).first_column + column_of_element(i), size().q_len));
  }
  [[nodiscard]] TS_DEVICE float minus_lse(int i) const {
    return hw::load_constant(&numbers(i)->minus_lse);
  }
  [[nodiscard]] TS_DEVICE float minus_delta(int i) const {
    return hw::load_constant(&numbers(i)->minus_delta);
  }
  [[nodiscard]] TS_DEVICE float minus_top(int i) const {
    return hw::load_constant(&numbers(i)->minus_top);
  }

 private:
  [[nodiscard]] TS_DEVICE const Extents& size() const { return params_.rows.problem.forward.size; }

  // A lane loads neighbouring channels, for kSteps slices at once: a dot product may take its terms
  // in any order that both sides share.
  template <int kSteps>
  [[nodiscard]] TS_DEVICE Slabs product(const Operand& keys, const Operand& rows,
                                        int channels) const {
    using Words = hw::Vector<std::uint32_t, 2 * kSteps>;
    constexpr int kLines = kSide / 8;
    const int lane = hw::lane_index();
    const int kv_head = corner_.head / size().group_size();
    Slabs sums{};
    for (int first = 0; first < channels; first += kSteps * kProductDepth) {
      const int channel = first + lane % 4 * 4 * kSteps;
      const auto load = [&](const Element* line) {
        return channel < channels
                   ? hw::load_constant(reinterpret_cast<const Words*>(line + channel))
                   : Words{};
      };
      hw::Array<Words, kLines> left;
      hw::Array<Words, kLines> right;
      TS_UNROLL
      for (int line = 0; line < kLines; ++line) {
        const int key = min_of(corner_.key + 8 * line + lane / 4, size().kv_len - 1);
        const int row = min_of(corner_.row + 8 * line + lane / 4, size().q_len - 1);
        left[line] = load(keys.row<Element>(corner_.batch, key, kv_head));
        right[line] = load(rows.row<Element>(corner_.batch, row, corner_.head));
      }
      TS_UNROLL
      for (int word = 0; word < 2 * kSteps; word += 2) {
        TS_UNROLL
        for (int quarter = 0; quarter < 4; ++quarter) {
          const int down = quarter / 2 * 2;
          const int across = quarter % 2 * 2;
          hw::mma(sums[down / 2], 8 * across,
                  hw::Fragment<Element>{{left[down][word], left[down + 1][word],
                                         left[down][word + 1], left[down + 1][word + 1]}},
                  {right[across][word], right[across][word + 1], right[across + 1][word],
                   right[across + 1][word + 1]});
        }
      }
    }
    return sums;
  }

  const BiasParams& params_;
  TileCorner corner_;
  hw::Array<std::uint32_t, 2 * kSlabs> hidden_;  // a bit a row, from the thread's first
  bool is_empty_;
};

// A padded row of an additive mask has -1e9 on all its keys, and its lse is then too coarse to give
// its weights back. This finds such rows' largest logits and sums again. A warp takes 32 rows.
template <class Element>
struct RenormalizeKernel {
  using Params = BiasParams;
  using SharedMemory = hw::NoSharedMemory;
  using Tile = Square<Element>;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = "attention_renormalize";

  static TS_HOST_DEVICE std::int64_t warps(const Extents& size) {
    return std::int64_t{size.batch} * size.heads * ceil_div(size.q_len, Tile::kSide);
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    const ForwardProblem& forward = params.rows.problem.forward;
    const Extents& size = forward.size;
    const int index = hw::block_index() * kWarps + hw::warp_index();
    if (index >= warps(size)) return;
    const int down = ceil_div(size.q_len, Tile::kSide);
    const int flat_head = index / down;
    TileCorner corner{flat_head / size.heads, flat_head % size.heads, index % down * Tile::kSide,
                      0};
    const int lane = hw::lane_index();
    const int row = corner.row + lane;
    const float lse =
        row < size.q_len
            ? hw::load_global(forward.lse + (std::int64_t{flat_head} * size.q_len + row))
            : 0;
    const bool is_huge = fabsf(lse) > kHugeLse && lse != -kInfinity;
    if (!hw::warp_any(is_huge)) return;

    hw::Array<Total, kHeld> totals;
    for (; corner.key < size.kv_len; corner.key += Tile::kSide) {
      const Tile square(params, corner);
      if (!square.is_empty()) add_logits(params, square, totals);
    }
    Total own = own_total(totals);
    if (!is_huge) return;
    if (forward.sinks != nullptr) own.add({hw::load_global(forward.sinks + corner.head), 1});
    auto* const numbers = params.rows.workspace.template statistics<RowNumbers>(flat_head, row);
    hw::store_global(&numbers->minus_lse, -hw::log2(own.sum));
    hw::store_global(&numbers->minus_top, -own.top);
  }

 private:
  static constexpr int kHeld = Tile::kSide / 4;  // rows, by a thread

  struct Total {
    float top = kNoShift;
    float sum = 0;  // of exp(logit - top)

    TS_DEVICE void add(Total other) {
      const float higher = hw::max(top, other.top);
      sum = hw::fma(sum, hw::exp2((top - higher) * kLog2E),
                    other.sum * hw::exp2((other.top - higher) * kLog2E));
      top = higher;
    }
  };

  static TS_DEVICE void add_logits(const Params& params, const Tile& square,
                                   hw::Array<Total, kHeld>& totals) {
    auto logits = square.template scores<1>();
    TS_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      params.modifier.add<Element>(logits[slab], square.pairs(slab));
      TS_UNROLL
      for (int i = 0; i < Tile::Slab::kSize; ++i)
        totals[i / 4 * 2 + i % 2].add({square.hides(slab, i) ? -kInfinity : logits[slab][i], 1});
    }
  }

  // The total of the row with the lane's number. Eight lanes each hold a part of it.
  static TS_DEVICE Total own_total(const hw::Array<Total, kHeld>& totals) {
    const int lane = hw::lane_index();
    Total own;
    TS_UNROLL
    for (int held = 0; held < kHeld; ++held) {
      TS_NO_UNROLL
      for (int from = lane % 8 / 2; from < hw::kWarpSize; from += 4) {
        const Total part{hw::shuffle(totals[held].top, from), hw::shuffle(totals[held].sum, from)};
        if (held == lane / 8 * 2 + lane % 2) own.add(part);
      }
    }
    return own;
  }
};

// A warp sums one square of the gradient, in a fixed order, over all that the bias broadcasts to.
// The four of a block are neighbours, which share their operands in L1.
template <class Element>
struct BiasGradientKernel {
  using Params = BiasParams;
  using SharedMemory = hw::NoSharedMemory;
  using Tile = Square<Element>;
  static constexpr int kThreads = 4 * hw::kWarpSize;
  static constexpr int kBlockSide = 2 * Tile::kSide;
  static constexpr const char* kName = "attention_bias_gradient";

  static std::int64_t blocks(const Strided::Index& shape) {
    return shape[0] * shape[1] * blocks_along(shape[2]) * blocks_along(shape[3]);
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    const Extents& size = params.rows.problem.forward.size;
    const Strided::Index& shape = params.rows.problem.d_bias.shape;
    const int across = blocks_along(shape[3]);
    const int down = blocks_along(shape[2]);
    const int plane = hw::block_index() / across / down;
    const int warp = hw::warp_index();
    const TileCorner first{plane / static_cast<int>(shape[1]), plane % static_cast<int>(shape[1]),
                           hw::block_index() / across % down * kBlockSide + warp / 2 * Tile::kSide,
                           hw::block_index() % across * kBlockSide + warp % 2 * Tile::kSide};
    if (first.row >= shape[2] || first.key >= shape[3]) return;

    const auto end = [&](int axis, int begin, int whole) {
      return shape[axis] == 1 ? whole : begin + 1;
    };
    typename Tile::Slabs sums{};
    for (int batch = first.batch; batch < end(0, first.batch, size.batch); ++batch) {
      for (int head = first.head; head < end(1, first.head, size.heads); ++head) {
        for (int row = first.row; row < end(2, first.row, size.q_len); row += Tile::kSide) {
          for (int key = first.key; key < end(3, first.key, size.kv_len); key += Tile::kSide)
            add_gradients(params, Tile(params, {batch, head, row, key}), sums);
        }
      }
    }
    if (shape[2] == 1) sum_over_rows(sums);
    if (shape[3] == 1) sum_over_keys(sums);
    store(params.rows.problem.d_bias, first, sums);
  }

 private:
  using Slabs = typename Tile::Slabs;
  static constexpr int kSize = Tile::Slab::kSize;

  static TS_HOST_DEVICE int blocks_along(std::int64_t length) {
    return ceil_div(static_cast<int>(length), kBlockSide);
  }

  static TS_DEVICE void add_gradients(const Params& params, const Tile& square, Slabs& sums) {
    if (square.is_empty()) return;
    Slabs weights = square.template scores<2>();
    Slabs d_weights = square.weight_gradients();
    TS_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const ModifiedKeys<Element, Tile::kSide, const Tile&> keys(
          params.modifier, square.pairs(slab), square, /*centers_early=*/true);
      keys.weigh(weights[slab]);
      keys.center(d_weights[slab]);
      TS_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (!square.hides(slab, i))
          sums[slab][i] = hw::fma(weights[slab][i], d_weights[slab][i], sums[slab][i]);
      }
    }
  }

  // These two leave their sums in the square's first row, or key.
  static TS_DEVICE void sum_over_rows(Slabs& sums) {
    TS_UNROLL
    for (auto& slab : sums.values) {
      TS_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (column_of_element(i) > 0) slab[2 * row_of_element(i)] += slab[i];
      }
      slab[0] = quad_sum(slab[0]);
      slab[2] = quad_sum(slab[2]);
    }
  }

  static TS_DEVICE void sum_over_keys(Slabs& sums) {
    TS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (row_of_element(i) != 0) continue;
      float sum = sums[0][i] + sums[0][i + 2] + (sums[1][i] + sums[1][i + 2]);
      TS_UNROLL
      for (int span = 4; span < hw::kWarpSize; span *= 2) sum += hw::shuffle_xor(sum, span);
      sums[0][i] = sum;
    }
  }

  static TS_DEVICE void store(const Strided& d_bias, const TileCorner& first, const Slabs& sums) {
    TS_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const KeyPairs pairs = first.pairs(slab * kWarpRows, hw::lane_index());
      TS_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const Strided::Index index{first.batch, first.head,
                                   pairs.first_column + column_of_element(i),
                                   pairs.lines[row_of_element(i)]};
        if (!d_bias.holds(index)) continue;
        d_bias.write(index, sums[slab][i],
                     [](auto* to, auto value) { hw::store_global(to, value); });
      }
    }
  }
};

}  // namespace tilesieve::attn
