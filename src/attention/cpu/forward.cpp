#include <algorithm>
#include <cfloat>
#include <cmath>
#include <optional>

#include "attention/cpu/eight_bit.hpp"
#include "attention/cpu/passes.hpp"

namespace tilesieve::attn::cpu {
namespace {

struct RowBlockState {
  Panel queries;
  Panel output;  // not yet divided by the softmax's sum
  Softmax softmax;

  void take_from(Arena& arena) { arena.give(queries, output); }
};

struct Scratch {
  std::array<RowBlockState, kBlocksPerItem> blocks;
  Tile weights;
  std::array<Rows, 2> buffers;
  TileModifiers::Scratch modifiers;

  void take_from(Arena& arena) { arena.give(blocks, buffers, modifiers); }
};

void attend(const Heads& heads, const Plan& plan, const std::optional<eight_bit::CpuScales>& scales,
            const Item& item, Scratch& scratch) {
  const TileMath& math = heads.math;
  const ForwardProblem& problem = heads.problem;
  TileModifiers modifiers(heads, item.head, InLanes::kRows, scratch.modifiers);
  const Scoring& scoring = modifiers.scoring();
  std::optional<eight_bit::CpuRounding> rounding;
  if (scales) rounding.emplace(*scales, heads, plan, item);

  for (int block = 0; block < item.blocks.size(); ++block) {
    RowBlockState& state = scratch.blocks[block];
    heads.like_keys(problem.q, item.head)
        .read_panel(plan.row_block(item.slice, item.blocks.begin + block).rows, scratch.buffers[0],
                    state.queries);
    if (rounding) rounding->round_queries(block, state.queries);
    std::fill_n(state.output.begin(), problem.size.value_dim, Line{});
    state.softmax = {filled_line(-FLT_MAX)};  // finite, so that hidden scores give 0 and not NaN
  }

  for_each_live_tile(
      plan, item.slice, item.blocks, InLanes::kRows,
      [&](Range keys) {
        const KeysAndValues tile = heads.read_for(item.head, keys, scratch.buffers);
        if (rounding) rounding->round_keys_and_values(keys, scratch.buffers);
        return tile;
      },
      [&](int block, const KeysAndValues& tile, TileMask& mask) {
        if (!modifiers.read(mask)) return;
        RowBlockState& state = scratch.blocks[block];
        Line* const weights = scratch.weights.data();
        math.multiply(tile.keys, state.queries.data(), mask.lanes, nullptr, weights);
        if (rounding) rounding->restore_key_means(block, mask, weights);
        modifiers.add(mask, scratch.weights);
        math.softmax_step(mask, scoring, weights, state.softmax);
        modifiers.drop(mask, scratch.weights);
        if (rounding) rounding->round_weights(mask, weights);
        math.multiply(modifiers.seen_only(tile.values).transposed(), weights, mask.lanes,
                      &state.softmax.rescale, state.output.data());
      });

  const float sink = problem.sinks ? problem.sinks[item.head] : -INFINITY;
  for (int block = 0; block < item.blocks.size(); ++block) {
    RowBlockState& state = scratch.blocks[block];
    if (rounding) rounding->restore_value_means(block, state.softmax.sum, state.output);
    const Range rows = plan.row_block(item.slice, item.blocks.begin + block).rows;
    Line factors;
    for (int row = 0; row < rows.size(); ++row) {
      const double max_logit = double{state.softmax.max.lane[row]} * scoring.unit;
      const float sum = state.softmax.sum.lane[row];
      const auto [factor, lse] = finish_row(max_logit, sum, sink);
      factors.lane[row] = factor;
      const std::int64_t at = heads.statistics_offset(item.head) + rows.begin + row;
      if (problem.lse) problem.lse[at] = lse;
      if (problem.max_logit)
        problem.row_maxima[at] = sum == 0 ? -INFINITY : static_cast<float>(max_logit);
    }
    const HeadView out = heads.like_values(problem.out, item.head);
    out.write_panel(rows, state.output, factors, scratch.buffers[0]);
    if (problem.residual == nullptr) continue;
    const Extents& size = problem.size;
    const std::int64_t stride = std::int64_t{size.heads} * size.value_dim;
    out.write_residual(rows, scratch.buffers[0],
                       problem.residual + item.batch * stride * size.q_len +
                           std::int64_t{item.head} * size.value_dim,
                       stride);
  }
}

void find_max_logits(const ForwardProblem& problem) {
  const Extents& size = problem.size;
  std::fill_n(problem.max_logit, size.heads, -INFINITY);
  for (std::int64_t head = 0; head < std::int64_t{size.batch} * size.heads; ++head) {
    float& largest = problem.max_logit[head % size.heads];
    for (const float of_row : std::span(problem.row_maxima + head * size.q_len, size.q_len)) {
      largest = std::max(largest, of_row);
    }
  }
}

}  // namespace

void run_forward(const ForwardProblem& problem, const Plan& plan, void* workspace) {
  const TileMath& math = chosen_tile_math();
  std::optional<eight_bit::CpuScales> scales;
  if (problem.precision != Precision::kNative) scales.emplace(problem, plan, workspace);
  for_each_item<Scratch>(plan, problem.size, InLanes::kRows,
                         [&](const Item& item, Scratch& scratch) {
                           attend({math, problem, item.batch}, plan, scales, item, scratch);
                         });
  if (problem.max_logit) find_max_logits(problem);
}

}  // namespace tilesieve::attn::cpu
