// Two passes: one owns query rows and sums dQ, the other owns keys and sums dK and dV. That takes
// seven products a tile instead of five, but no sum is shared between threads, so nothing waits,
// every order is fixed, and the workspace is one or two floats a row.
#include <algorithm>
#include <cmath>

#include "attention/cpu/passes.hpp"

namespace tilesieve::attn::cpu {
namespace {

template <class BlockState>
struct Scratch {
  std::array<BlockState, kBlocksPerItem> blocks;
  GradientTile::Scratch tile;
  std::array<Rows, 2> buffers;

  void take_from(Arena& arena) { arena.give(blocks, tile, buffers); }
};

struct RowBlockState {
  Panel queries;
  Panel d_out;
  Panel d_queries;
  Line lse;
  Line delta;
  Line total;  // of the recomputed probabilities

  void take_from(Arena& arena) { arena.give(queries, d_out, d_queries); }
};

struct KeyTileState {
  Panel keys;
  Panel values;
  Panel d_keys;
  Panel d_values;

  void take_from(Arena& arena) { arena.give(keys, values, d_keys, d_values); }
};

struct StreamedRows {
  Matrix queries;
  Matrix d_out;
  RowStatistics statistics;
};

void dot_rows(const Matrix& rows, const Panel& panel, Line& products) {
  for (int row = 0; row < rows.rows; ++row) {
    double sum = 0;
    for (int c = 0; c < rows.columns; ++c) {
      sum += double{rows.data[row * rows.row_stride + c]} * panel[c].lane[row];
    }
    products.lane[row] = static_cast<float>(sum);
  }
}

bool is_huge(float lse) { return std::isfinite(lse) && std::abs(lse) > kHugeLse; }

std::int64_t row_count(const Extents& size) {
  return std::int64_t{size.batch} * size.heads * size.q_len;
}

class Backward {
 public:
  Backward(const BackwardProblem& problem, const Plan& plan, const RowTerms& terms)
      : problem_(problem), forward_(problem.forward), plan_(plan), terms_(terms) {}

  // Also fills the rows' terms, which the others read.
  void sum_query_gradients(const Item& item, Scratch<RowBlockState>& scratch) const {
    const Heads heads{math_, forward_, item.batch};
    GradientTile tile(heads, item.head, InLanes::kRows, terms_, scratch.tile);
    const Scoring& scoring = tile.modifiers.scoring();
    const auto for_each_block = [&](auto visit) {
      for (int block = 0; block < item.blocks.size(); ++block) {
        visit(plan_.row_block(item.slice, item.blocks.begin + block).rows, scratch.blocks[block]);
      }
    };
    const auto for_each_tile = [&](auto visit) {
      for_each_live_tile(
          plan_, item.slice, item.blocks, InLanes::kRows,
          [&](Range keys) { return heads.read_for(item.head, keys, scratch.buffers); },
          [&](int block, const KeysAndValues& streamed, TileMask& mask) {
            RowBlockState& state = scratch.blocks[block];
            if (tile.score(mask, streamed.keys, state.queries)) visit(streamed, mask, state);
          });
    };
    Rows& buffer = scratch.buffers[0];
    const std::int64_t first = heads.statistics_offset(item.head);

    bool has_huge_lse = false;
    for_each_block([&](Range rows, RowBlockState& state) {
      heads.like_keys(forward_.q, item.head).read_panel(rows, buffer, state.queries);
      heads.like_values(problem_.d_out, item.head).read_panel(rows, buffer, state.d_out);
      std::fill_n(state.d_queries.begin(), forward_.size.head_dim, Line{});
      state.lse = state.delta = state.total = Line{};
      std::copy_n(forward_.lse + first + rows.begin, rows.size(), state.lse.lane);
      has_huge_lse |= std::ranges::any_of(state.lse.lane, is_huge);
    });

    if (terms_.corrections != nullptr) {
      if (has_huge_lse) {
        tile.gradients.fill(ones_);
        for_each_tile([&](const KeysAndValues&, const TileMask& mask, RowBlockState& state) {
          math_.mean_step(mask, scoring, state.lse, tile.probabilities.data(),
                          tile.gradients.data(), state.total);
        });
      }
      for_each_block([&](Range rows, const RowBlockState& state) {
        for (int row = 0; row < rows.size(); ++row) {
          terms_.corrections[first + rows.begin + row] =
              correction(item.head, state.lse.lane[row], state.total.lane[row]);
        }
      });
    }

    // The mean gradient of a row's probabilities is the product of its `out` and `d_out`. But where
    // one key dominates, a 16-bit `out` is too coarse for the difference that is taken from it.
    const bool from_out = forward_.dtype == DType::kFloat32;
    if (from_out) {
      for_each_block([&](Range rows, RowBlockState& state) {
        dot_rows(heads.like_values(forward_.out, item.head).read(rows, buffer), state.d_out,
                 state.delta);
      });
    } else {
      for_each_tile([&](const KeysAndValues& streamed, const TileMask& mask, RowBlockState& state) {
        tile.weigh(mask, streamed.values, state.d_out);
        math_.mean_step(mask, scoring, state.lse, tile.probabilities.data(), tile.gradients.data(),
                        state.delta);
      });
    }
    for_each_block([&](Range rows, RowBlockState& state) {
      for (int row = rows.begin; row < rows.end; ++row) {
        float& delta = state.delta.lane[row - rows.begin];
        if (!from_out) delta *= correction_at(first + row);
        if (problem_.d_lse) delta -= problem_.d_lse[first + row];
        terms_.delta[first + row] = delta;
      }
    });

    for_each_tile([&](const KeysAndValues& streamed, const TileMask& mask, RowBlockState& state) {
      tile.weigh(mask, streamed.values, state.d_out);
      tile.differentiate(mask, {state.lse.lane, state.delta.lane, true});
      tile.modifiers.undo_add(mask, tile.gradients);
      accumulate(tile.modifiers.seen_only(streamed.keys), tile.gradients, mask, state.d_queries);
    });
    for_each_block([&](Range rows, const RowBlockState& state) {
      heads.like_keys(problem_.d_q, item.head).write_panel(rows, state.d_queries, scale_, buffer);
    });
  }

  void sum_key_gradients(const Item& item, Scratch<KeyTileState>& scratch) const {
    const Heads heads{math_, forward_, item.batch};
    for (int block = 0; block < item.blocks.size(); ++block) {
      KeyTileState& state = scratch.blocks[block];
      const Range keys = plan_.key_tile(item.slice, item.blocks.begin + block).keys;
      heads.like_keys(forward_.k, item.head).read_panel(keys, scratch.buffers[0], state.keys);
      heads.like_values(forward_.v, item.head).read_panel(keys, scratch.buffers[0], state.values);
      std::fill_n(state.d_keys.begin(), forward_.size.head_dim, Line{});
      std::fill_n(state.d_values.begin(), forward_.size.value_dim, Line{});
    }

    const int group_size = forward_.size.group_size();
    for (int head = item.head * group_size; head < (item.head + 1) * group_size; ++head) {
      GradientTile tile(heads, head, InLanes::kKeys, terms_, scratch.tile);
      for_each_live_tile(
          plan_, slice_of(item.batch, head), item.blocks, InLanes::kKeys,
          [&](Range rows) {
            const std::int64_t first = heads.statistics_offset(head) + rows.begin;
            return StreamedRows{
                heads.like_keys(forward_.q, head).read(rows, scratch.buffers[0]),
                heads.like_values(problem_.d_out, head).read(rows, scratch.buffers[1]),
                {forward_.lse + first, terms_.delta + first, false}};
          },
          [&](int block, const StreamedRows& rows, TileMask& mask) {
            KeyTileState& state = scratch.blocks[block];
            if (!tile.score(mask, rows.queries, state.keys)) return;
            tile.weigh(mask, rows.d_out, state.values);
            tile.differentiate(mask, rows.statistics);
            const TileModifiers& modifiers = tile.modifiers;
            modifiers.drop(mask, tile.probabilities);
            modifiers.undo_add(mask, tile.gradients);
            accumulate(modifiers.seen_only(rows.d_out), tile.probabilities, mask, state.d_values);
            accumulate(modifiers.seen_only(rows.queries), tile.gradients, mask, state.d_keys);
          });
    }

    for (int block = 0; block < item.blocks.size(); ++block) {
      const KeyTileState& state = scratch.blocks[block];
      const Range keys = plan_.key_tile(item.slice, item.blocks.begin + block).keys;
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
        sum -= std::exp(sink - forward_.lse[row]) * correction_at(row) * terms_.delta[row];
      }
    }
    return static_cast<float>(sum);
  }

 private:
  [[nodiscard]] int slice_of(int batch, int head) const {
    return plan_.slice_of(batch, head, forward_.size.heads);
  }

  // A huge lse, as of a padded row under an additive mask, has lost the log of the row's sum.
  [[nodiscard]] float correction(int head, float lse, float total) const {
    if (!is_huge(lse)) return 1;
    if (forward_.sinks) total += std::exp(forward_.sinks[head] - lse);
    return total > 0 ? 1 / total : 1;
  }

  [[nodiscard]] float correction_at(std::int64_t row) const {
    return terms_.corrections == nullptr ? 1 : terms_.corrections[row];
  }

  void accumulate(const Matrix& streamed, const Tile& tile, const TileMask& mask,
                  Panel& sum) const {
    math_.multiply(streamed.transposed(), tile.data(), mask.lanes, &ones_, sum.data());
  }

  const BackwardProblem& problem_;
  const ForwardProblem& forward_;
  const Plan& plan_;
  RowTerms terms_;
  const TileMath& math_ = chosen_tile_math();
  Line scale_ = filled_line(forward_.scale);
  Line ones_ = filled_line(1);
};

}  // namespace

std::size_t backward_workspace_bytes(const ForwardProblem& problem) {
  return sizeof(float) * row_count(problem.size) * (problem.modifiers.adds() ? 2 : 1);
}

void run_backward(const BackwardProblem& problem, const Plan& plan, void* workspace) {
  const Extents& size = problem.forward.size;
  auto* const delta = static_cast<float*>(workspace);
  const RowTerms terms{delta, problem.forward.modifiers.adds() ? delta + row_count(size) : nullptr};
  const Backward backward(problem, plan, terms);
  for_each_item<Scratch<RowBlockState>>(
      plan, size, InLanes::kRows,
      [&](const Item& item, auto& scratch) { backward.sum_query_gradients(item, scratch); });
  for_each_item<Scratch<KeyTileState>>(
      plan, size, InLanes::kKeys,
      [&](const Item& item, auto& scratch) { backward.sum_key_gradients(item, scratch); });
  if (problem.d_bias.data != nullptr) sum_bias_gradient(problem, plan, terms);
  if (problem.d_sinks) {
    for (int head = 0; head < size.heads; ++head)
      problem.d_sinks[head] = backward.sink_gradient(head);
  }
}

}  // namespace tilesieve::attn::cpu
