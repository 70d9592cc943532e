// The small kernels before and after a backward kernel, which work row by row.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <numbers>

#include "attention/common/backward_workspace.cuh"
#include "attention/common/block_reduce.cuh"
#include "attention/problem.hpp"
#include "attention/residual.hpp"
#include "attention/score/scale.cuh"
#include "hw/hw.cuh"

namespace tilesieve::attn {

// A row's lse and delta, in the form that a backward kernel reads.
template <class T>
concept RowStatistics = requires(const T statistics, float number) {
  // A missing or blind row's lse is -inf. `to_score` is the score that has a weight of one, over
  // lse.
  { T::of(/*lse=*/number, /*delta=*/number, /*to_score=*/number) } -> std::same_as<T>;
  { statistics.delta() } -> std::same_as<float>;
};

struct RowParams {
  BackwardProblem problem;
  mask::Plan plan;
  BackwardSchedule schedule;
  BackwardWorkspace workspace;
  float lse_to_score;

  static RowParams of(const BackwardProblem& problem, const mask::Plan& plan,
                      const BackwardWorkspace& workspace, const ScoreScale& scale, int ticket_steps,
                      TileSpacing spacing = {}) {
    return {problem, plan,
            BackwardSchedule(problem.forward.size, plan, workspace.slots(), ticket_steps, spacing),
            workspace, static_cast<float>(std::numbers::log2e / scale.to_exponent)};
  }
};

// Writes each row's statistics and the order of the work, clears the counters, and zeroes dQ where
// no key tile will write it. A warp takes 16 rows of one head, and eight lanes a row.
template <class Element, RowStatistics Statistics, bool kNextStartsEarly>
struct PrepareRowsKernel {
  using Params = RowParams;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = 3;
  static constexpr const char* kName = "attention_prepare_rows";

  static TS_HOST_DEVICE int slabs_per_head(const Params& params) {
    return params.workspace.rows_per_head() / kWarpRows;
  }

  static TS_HOST_DEVICE std::int64_t slabs(const Params& params) {
    const Extents& size = params.problem.forward.size;
    return std::int64_t{size.batch} * size.heads * slabs_per_head(params);
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    if constexpr (kNextStartsEarly) hw::let_next_kernel_start();
    const BackwardProblem& problem = params.problem;
    const BackwardWorkspace& workspace = params.workspace;
    const Extents& size = problem.forward.size;
    const int thread = hw::block_index() * kThreads + hw::thread_index();
    if (thread == 0) hw::store_global(workspace.order(), params.schedule.order(params.plan));
    for (std::int64_t counter = std::int64_t{hw::block_index()} * kThreads + hw::thread_index();
         counter < workspace.counter_count();
         counter += std::int64_t{hw::block_count()} * kThreads) {
      hw::store_global(workspace.counters() + counter, 0);
    }

    const int index = hw::block_index() * kWarps + hw::warp_index();
    if (index >= slabs(params)) return;
    const int lane = hw::lane_index();
    const int head = index % size.heads;
    const int slab = index / size.heads % slabs_per_head(params);
    const int batch = index / size.heads / slabs_per_head(params);
    const int slice = params.plan.slice_of(batch, head, size.heads);
    const int blocks = params.plan.counts(slice).row_blocks;

    // Lanes 0 to 3 of each eight finish one row each.
    const int first_row = slab * kWarpRows + lane / 8;
    const int row = first_row + lane % 4 * 4;
    float lse = -kInfinity;
    float d_lse = 0;
    if (row < size.q_len) {
      const std::int64_t at = (std::int64_t{batch} * size.heads + head) * size.q_len + row;
      lse = hw::load_global(problem.forward.lse + at);
      if (problem.d_lse != nullptr) d_lse = hw::load_global(problem.d_lse + at);
    }
    const float dot = slab * kWarpRows < size.q_len ? dot_rows(problem, batch, first_row, head) : 0;
    if (lane % 8 < 4) {
      hw::store_global(
          workspace.statistics<Statistics>(batch * size.heads + head, row),
          Statistics::of(lowered(lse), row < size.q_len ? dot - d_lse : 0.0F, params.lse_to_score));
    }

    for (int each = slab; each < blocks; each += slabs_per_head(params)) {
      const mask::RowBlock block = params.plan.row_block(slice, each);
      if (block.key_tiles.hull.empty()) zero_query_gradients(problem, batch, block.rows, head);
    }
  }

 private:
  // A huge lse is too coarse to give its row's largest weight back. Taken a few units too low, it
  // makes that weight too large, and the kernels cut weights off at one.
  static TS_DEVICE float lowered(float lse) {
    return fabsf(lse) > kHugeLse ? lse - fabsf(lse) * 0x1p-21F : lse;
  }

  static TS_DEVICE Chunk* chunk_at(const Operand& operand, int batch, int row, int head,
                                   int column) {
    return reinterpret_cast<Chunk*>(operand.row<Element>(batch, row, head) + column);
  }

  // dO . O of rows first_row + 4i, for i from 0 to 3; a lane returns that of i = lane % 4.
  static TS_DEVICE float dot_rows(const BackwardProblem& problem, int batch, int first_row,
                                  int head) {
    const Extents& size = problem.forward.size;
    hw::Array<float, 4> sums{};
    for (int column = hw::lane_index() % 8 * 8; column < size.value_dim; column += 64) {
      const int first_pair = residual_position(column, size.value_dim);
      const int pair_stride = (residual_position(column + 2, size.value_dim) - first_pair) / 2;
      hw::Array<Chunk, 4> outs;
      hw::Array<Chunk, 4> d_outs;
      hw::Array<hw::Array<std::uint16_t, 4>, 4> residuals;
      TS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = min_of(first_row + 4 * i, size.q_len - 1);
        outs[i] = hw::load_global(chunk_at(problem.forward.out, batch, row, head, column));
        d_outs[i] = hw::load_global(chunk_at(problem.d_out, batch, row, head, column));
        const auto* const pairs = reinterpret_cast<const std::uint16_t*>(
            problem.forward.residual + first_pair +
            ((std::int64_t{batch} * size.q_len + row) * size.heads + head) * size.value_dim);
        TS_UNROLL
        for (int word = 0; word < 4; ++word)
          residuals[i][word] = hw::load_global(pairs + word * pair_stride);
      }
      TS_UNROLL
      for (int i = 0; i < 4; ++i) {
        TS_UNROLL
        for (int channel = 0; channel < 8; ++channel) {
          const int word = channel / 2;
          const float out = Residual<Element>::decode(
              hw::unpack<Element>(outs[i][word])[channel % 2],
              hw::permute_bytes(residuals[i][word], 0, channel % 2 == 0 ? 0x0444 : 0x1444));
          sums[i] = hw::fma(out, hw::unpack<Element>(d_outs[i][word])[channel % 2], sums[i]);
        }
      }
    }
    float mine = 0;
    TS_UNROLL
    for (int i = 0; i < 4; ++i) {
      TS_UNROLL
      for (int span = 1; span < 8; span *= 2) sums[i] += hw::shuffle_xor(sums[i], span);
      if (hw::lane_index() % 4 == i) mine = sums[i];
    }
    return mine;
  }

  static TS_DEVICE void zero_query_gradients(const BackwardProblem& problem, int batch,
                                             mask::Range rows, int head) {
    const int lane = hw::lane_index();
    for (int row = rows.begin + lane / 8; row < rows.end; row += 4) {
      for (int column = lane % 8 * 8; column < problem.forward.size.head_dim; column += 64) {
        hw::store_global(chunk_at(problem.d_q, batch, row, head, column), Chunk{});
      }
    }
  }
};

// A sink's gradient is minus the sum, over its head's rows, of its weight times the row's delta.
// One block a head, so that the order of the sum is fixed.
template <RowStatistics Statistics>
struct SinkGradientKernel {
  using Params = RowParams;
  using SharedMemory = BlockReduction<16>;
  static constexpr int kThreads = SharedMemory::kThreads;
  static constexpr const char* kName = "attention_sink_gradient";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const ForwardProblem& forward = params.problem.forward;
    const Extents& size = forward.size;
    const int head = hw::block_index();
    const float sink = hw::load_global(forward.sinks + head);

    float sum = 0;
    for (int batch = 0; batch < size.batch && sink != -kInfinity; ++batch) {
      const int flat_head = batch * size.heads + head;
      for (int row = hw::thread_index(); row < size.q_len; row += kThreads) {
        const float lse =
            hw::load_global(forward.lse + (std::int64_t{flat_head} * size.q_len + row));
        const float delta =
            hw::load_global(params.workspace.template statistics<Statistics>(flat_head, row))
                .delta();
        sum = hw::fma(-hw::exp2((sink - lse) * kLog2E), delta, sum);
      }
    }
    shared.store(params.problem.d_sinks + head, sum, [](float a, float b) { return a + b; });
  }
};

template <class Element, RowStatistics Statistics, bool kNextStartsEarly>
void prepare_rows(const RowParams& rows, Stream stream) {
  using Kernel = PrepareRowsKernel<Element, Statistics, kNextStartsEarly>;
  hw::launch<Kernel>(ceil_div(checked_item_count(Kernel::slabs(rows)), Kernel::kWarps), rows,
                     stream);
}

template <RowStatistics Statistics>
void sum_sink_gradients(const RowParams& rows, Stream stream) {
  if (rows.problem.d_sinks == nullptr) return;
  hw::launch<SinkGradientKernel<Statistics>>(rows.problem.forward.size.heads, rows, stream);
}

// The same two for RowNumbers, with the kernels of a bias.
void prepare_row_numbers(const RowParams& rows, Stream stream);
void finish_with_row_numbers(const RowParams& rows, Stream stream);

}  // namespace tilesieve::attn
