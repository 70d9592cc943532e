// Two passes: one owns query rows and sums dQ, the other owns keys and sums dK and dV. That takes
// seven products a tile instead of five, but no sum is shared between threads, so nothing waits,
// every order is fixed, and the workspace is one float a row.
#include <algorithm>
#include <cmath>

#include "attention/cpu/passes.hpp"

namespace tilesieve::attn::cpu {
namespace {

template <class BlockState>
struct Scratch {
  std::array<BlockState, kBlocksPerItem> blocks;
  Tile probabilities;
  Tile gradients;
  std::array<Rows, 2> buffers;
};

struct RowBlockState {
  Panel queries;
  Panel d_out;
  Panel d_queries;
  Line lse;
  Line delta;
};

struct KeyTileState {
  Panel keys;
  Panel values;
  Panel d_keys;
  Panel d_values;
};

struct StreamedRows {
  Matrix queries;
  Matrix d_out;
  RowStatistics statistics;
};

class Backward {
 public:
  Backward(const BackwardProblem& problem, const Plan& plan, float* delta)
      : problem_(problem), forward_(problem.forward), plan_(plan), delta_(delta) {}

  // Also fills `delta`, which the other two read.
  void sum_query_gradients(const Item& item, Scratch<RowBlockState>& scratch) const {
    const Heads heads{math_, forward_, item.batch};
    for (int block = 0; block < item.blocks.size(); ++block) {
      start_rows(heads, item.head, plan_.rows_of(item.blocks.begin + block), scratch.buffers[0],
                 scratch.blocks[block]);
    }

    for_each_live_tile(
        plan_, slice_of(item.batch, item.head), item.blocks, InLanes::kRows,
        [&](Range keys) { return heads.read_for(item.head, keys, scratch.buffers); },
        [&](int block, const KeysAndValues& tile, const TileMask& mask) {
          RowBlockState& state = scratch.blocks[block];
          differentiate(tile.keys, state.queries, tile.values, state.d_out, mask,
                        {state.lse.lane, state.delta.lane, true}, scratch);
          accumulate(tile.keys, scratch.gradients, mask, state.d_queries);
        });

    for (int block = 0; block < item.blocks.size(); ++block) {
      heads.like_keys(problem_.d_q, item.head)
          .write_panel(plan_.rows_of(item.blocks.begin + block), scratch.blocks[block].d_queries,
                       scale_, scratch.buffers[0]);
    }
  }

  void sum_key_gradients(const Item& item, Scratch<KeyTileState>& scratch) const {
    const Heads heads{math_, forward_, item.batch};
    for (int block = 0; block < item.blocks.size(); ++block) {
      KeyTileState& state = scratch.blocks[block];
      const Range keys = real_keys(plan_, item.blocks.begin + block);
      heads.like_keys(forward_.k, item.head).read_panel(keys, scratch.buffers[0], state.keys);
      heads.like_values(forward_.v, item.head).read_panel(keys, scratch.buffers[0], state.values);
      std::fill_n(state.d_keys.begin(), forward_.size.head_dim, Line{});
      std::fill_n(state.d_values.begin(), forward_.size.value_dim, Line{});
    }

    const int group_size = forward_.size.group_size();
    for (int head = item.head * group_size; head < (item.head + 1) * group_size; ++head) {
      for_each_live_tile(
          plan_, slice_of(item.batch, head), item.blocks, InLanes::kKeys,
          [&](Range rows) {
            const std::int64_t first = heads.statistics_offset(head) + rows.begin;
            return StreamedRows{
                heads.like_keys(forward_.q, head).read(rows, scratch.buffers[0]),
                heads.like_values(problem_.d_out, head).read(rows, scratch.buffers[1]),
                {forward_.lse + first, delta_ + first, false}};
          },
          [&](int block, const StreamedRows& rows, const TileMask& mask) {
            KeyTileState& state = scratch.blocks[block];
            differentiate(rows.queries, state.keys, rows.d_out, state.values, mask, rows.statistics,
                          scratch);
            accumulate(rows.d_out, scratch.probabilities, mask, state.d_values);
            accumulate(rows.queries, scratch.gradients, mask, state.d_keys);
          });
    }

    for (int block = 0; block < item.blocks.size(); ++block) {
      const KeyTileState& state = scratch.blocks[block];
      const Range keys = real_keys(plan_, item.blocks.begin + block);
      heads.like_keys(problem_.d_k, item.head)
          .write_panel(keys, state.d_keys, scale_, scratch.buffers[0]);
      heads.like_values(problem_.d_v, item.head)
          .write_panel(keys, state.d_values, ones_, scratch.buffers[0]);
    }
  }

  [[nodiscard]] float sink_gradient(int head) const {
    if (!forward_.sinks || forward_.sinks[head] == -INFINITY) return 0;
    const double sink = forward_.sinks[head];
    double sum = 0;
    for (int batch = 0; batch < forward_.size.batch; ++batch) {
      const std::int64_t first = Heads{math_, forward_, batch}.statistics_offset(head);
      for (std::int64_t row = first; row < first + forward_.size.q_len; ++row) {
        sum -= std::exp(sink - forward_.lse[row]) * delta_[row];
      }
    }
    return static_cast<float>(sum);
  }

 private:
  [[nodiscard]] int slice_of(int batch, int head) const {
    return plan_.slice_of(batch, head, forward_.size.heads);
  }

  void start_rows(const Heads& heads, int head, Range rows, Rows& buffer,
                  RowBlockState& state) const {
    heads.like_keys(forward_.q, head).read_panel(rows, buffer, state.queries);
    heads.like_values(problem_.d_out, head).read_panel(rows, buffer, state.d_out);
    std::fill_n(state.d_queries.begin(), forward_.size.head_dim, Line{});

    const Matrix out = heads.like_values(forward_.out, head).read(rows, buffer);
    const std::int64_t first = heads.statistics_offset(head) + rows.begin;
    state.lse = state.delta = Line{};
    for (int row = 0; row < rows.size(); ++row) {
      double delta = problem_.d_lse ? -problem_.d_lse[first + row] : 0;
      for (int c = 0; c < out.columns; ++c) {
        delta += double{out.data[row * out.row_stride + c]} * state.d_out[c].lane[row];
      }
      state.lse.lane[row] = forward_.lse[first + row];
      state.delta.lane[row] = delta_[first + row] = static_cast<float>(delta);
    }
  }

  // Fills the scratch tiles from the factors of Q K^T and of dO V^T, whichever lie in the lanes.
  template <class BlockState>
  void differentiate(const Matrix& score_lines, const Panel& score_lanes, const Matrix& value_lines,
                     const Panel& value_lanes, const TileMask& mask, const RowStatistics& rows,
                     Scratch<BlockState>& scratch) const {
    Line* const probabilities = scratch.probabilities.data();
    Line* const gradients = scratch.gradients.data();
    math_.multiply(score_lines, score_lanes.data(), mask.lanes, nullptr, probabilities);
    math_.multiply(value_lines, value_lanes.data(), mask.lanes, nullptr, gradients);
    math_.gradient_step(mask, scoring_, rows, probabilities, gradients);
  }

  void accumulate(const Matrix& streamed, const Tile& tile, const TileMask& mask,
                  Panel& sum) const {
    math_.multiply(streamed.transposed(), tile.data(), mask.lanes, &ones_, sum.data());
  }

  const BackwardProblem& problem_;
  const ForwardProblem& forward_;
  const Plan& plan_;
  float* delta_;
  const TileMath& math_ = chosen_tile_math();
  Scoring scoring_ = scoring_of(forward_);
  Line scale_ = filled_line(forward_.scale);
  Line ones_ = filled_line(1);
};

}  // namespace

void run_backward(const BackwardProblem& problem, const Plan& plan, float* delta) {
  const Extents& size = problem.forward.size;
  const Backward backward(problem, plan, delta);
  for_each_item<Scratch<RowBlockState>>(
      size.batch, size.heads, plan.row_block_count(), InLanes::kRows,
      [&](const Item& item, auto& scratch) { backward.sum_query_gradients(item, scratch); });
  for_each_item<Scratch<KeyTileState>>(
      size.batch, size.kv_heads, plan.key_tile_count(), InLanes::kKeys,
      [&](const Item& item, auto& scratch) { backward.sum_key_gradients(item, scratch); });
  if (problem.d_sinks) {
    for (int head = 0; head < size.heads; ++head)
      problem.d_sinks[head] = backward.sink_gradient(head);
  }
}

}  // namespace tilesieve::attn::cpu
