// The backward pass's two small kernels, which work row by row.
#pragma once

#include <cstdint>

#include "attention/common/backward_workspace.cuh"
#include "attention/common/scores.cuh"
#include "attention/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

struct RowParams {
  BackwardProblem problem;
  mask::Plan plan;
  BackwardWorkspace workspace;
  float lse_to_score = 0;  // for RowTerms: the score that has a weight of one, over lse
};

// Writes each row's statistics, clears the counters, and zeroes dQ where no key tile will write it.
// A warp takes 16 rows of one head, and eight lanes a row.
template <class Element>
struct PrepareRowsKernel {
  using Params = RowParams;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = "attention_prepare_rows";

  static TS_HOST_DEVICE int slabs_per_head(const mask::Plan& plan) {
    return plan.row_block_count() * (plan.tile.rows / kWarpRows);
  }

  static TS_HOST_DEVICE std::int64_t slabs(const Params& params) {
    const Extents& size = params.problem.forward.size;
    return std::int64_t{size.batch} * size.heads * slabs_per_head(params.plan);
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    const auto& [problem, plan, workspace, lse_to_score] = params;
    const Extents& size = problem.forward.size;
    const int slab = hw::block_index() * kWarps + hw::warp_index();
    if (slab >= slabs(params)) return;
    const int lane = hw::lane_index();
    const int head = slab % size.heads;
    const int first_row = slab / size.heads % slabs_per_head(plan) * kWarpRows;
    const int batch = slab / size.heads / slabs_per_head(plan);
    const int row_block = first_row / plan.tile.rows;

    // Lanes 0 to 3 of each eight finish one row each.
    const int row = first_row + lane / 8 + lane % 4 * 4;
    float lse = -kInfinity;
    float d_lse = 0;
    if (row < size.q_len) {
      const std::int64_t at = (std::int64_t{batch} * size.heads + head) * size.q_len + row;
      lse = hw::load_global(problem.forward.lse + at);
      if (problem.d_lse != nullptr) d_lse = hw::load_global(problem.d_lse + at);
    }
    const bool unreached =
        plan.row_block(plan.slice_of(batch, head, size.heads), row_block).key_tiles.empty();
    const float dot = dot_rows(problem, batch, first_row + lane / 8, head);
    if (lane % 8 < 4) {
      float* at =
          workspace.statistics(batch, head, row_block) + statistic_position(row % plan.tile.rows);
      // +inf makes every weight of a missing or blind row zero.
      hw::store_global(at, lse == -kInfinity ? kInfinity : lse * kLog2E);
      const float delta = row < size.q_len ? dot - d_lse : 0.0F;
      hw::store_global(at + plan.tile.rows, delta);
      if (lse_to_score != 0) {
        // Any term will do where all pairs are hidden, or the operands are zeros.
        const float score = lse == -kInfinity ? 0 : lse * lse_to_score;
        hw::store_global(workspace.terms(batch, head, row_block) + row % plan.tile.rows,
                         RowTerms{RowTerms::split(-score), RowTerms::split(-delta)});
      }
    }

    if (slab == 0 && lane == 0) hw::store_global(workspace.tickets(), 0);
    if (first_row % plan.tile.rows == 0 && lane < kBackwardGroups) {
      hw::store_global(workspace.turn(batch, head, row_block, lane), 0);
    }
    if (unreached) zero_query_gradients(problem, batch, first_row + lane / 8, head);
  }

 private:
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
      TS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = min_of(first_row + 4 * i, size.q_len - 1);
        const Chunk out = hw::load_global(chunk_at(problem.forward.out, batch, row, head, column));
        const Chunk d_out = hw::load_global(chunk_at(problem.d_out, batch, row, head, column));
        TS_UNROLL
        for (int word = 0; word < 4; ++word) {
          const auto a = hw::unpack<Element>(out[word]);
          const auto b = hw::unpack<Element>(d_out[word]);
          sums[i] = hw::fma(a[1], b[1], hw::fma(a[0], b[0], sums[i]));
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
                                             int first_row, int head) {
    const Extents& size = problem.forward.size;
    for (int row = first_row; row < min_of(first_row + kWarpRows, size.q_len); row += 4) {
      for (int column = hw::lane_index() % 8 * 8; column < size.head_dim; column += 64) {
        hw::store_global(chunk_at(problem.d_q, batch, row, head, column), Chunk{});
      }
    }
  }
};

// A sink's gradient is minus the sum, over its head's rows, of its weight times the row's delta.
// One block a head, so that the order of the sum is fixed.
struct SinkGradientKernel {
  using Params = RowParams;
  static constexpr int kWarps = 16;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = "attention_sink_gradient";

  struct SharedMemory {
    hw::Shared<float> warp_sums[kWarps];
  };

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const auto& [problem, plan, workspace, lse_to_score] = params;
    const int head = hw::block_index();
    const int rows = plan.tile.rows;
    const float sink = hw::load_global(problem.forward.sinks + head) * kLog2E;
    const int blocks = plan.row_block_count();

    float sum = 0;
    for (int block = hw::warp_index(); block < problem.forward.size.batch * blocks;
         block += kWarps) {
      const float* statistics = workspace.statistics(block / blocks, head, block % blocks);
      for (int row = hw::lane_index(); row < rows; row += hw::kWarpSize) {
        const float weight = hw::exp2(sink - hw::load_global(statistics + row));
        sum = hw::fma(-weight, hw::load_global(statistics + rows + row), sum);
      }
    }
    TS_UNROLL
    for (int span = 1; span < hw::kWarpSize; span *= 2) sum += hw::shuffle_xor(sum, span);
    const int warp = hw::warp_index();
    if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.warp_sums[warp]), sum);
    hw::sync_block();
    if (hw::thread_index() != 0) return;
    for (int other = 1; other < kWarps; ++other) {
      sum += hw::load_shared<float>(hw::address_of(shared.warp_sums[other]));
    }
    hw::store_global(problem.d_sinks + head, sum);
  }
};

}  // namespace tilesieve::attn
