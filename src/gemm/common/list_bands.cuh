// The kernel that runs before a grouped product. It checks the offsets, lists the bands, and fills
// the rows that no expert owns. Every warp reads all the offsets, so none waits for another.
#pragma once

#include <climits>

#include "gemm/common/store_quads.cuh"
#include "hw/check_values.cuh"

namespace tilesieve::gemm {

template <bool kStartsEarly>
struct ListBandsKernel {
  using Params = ProductParams;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr const char* kName = "fp8 list bands";
  static constexpr int kThreads = 256;

  struct Survey {
    int rows;         // of tiles
    int rows_before;  // those of the experts before this warp's
    int tokens;       // that have an expert
    int first_bad;    // expert, or INT_MAX
  };

  // Thread `e` of the grid lists expert `e`.
  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    if constexpr (kStartsEarly) {
      hw::let_next_kernel_start();
      hw::wait_for_previous_kernel();
    }
    const int thread = hw::block_index() * kThreads + hw::thread_index();
    const int threads = hw::block_count() * kThreads;
    const TileOrder& order = params.order;
    const Survey all = survey(params, thread - hw::lane_index());
    const bool is_bad = all.first_bad != INT_MAX;
    const int rows = is_bad ? 0 : all.rows;
    if (!is_bad) list_expert(params, thread, all.rows_before);
    for (int row = rows + thread; row < order.rows; row += threads) {
      hw::store_global(order.list->of_row(row), Band{.first_row = row});
    }
    if (thread == 0) {
      hw::store_global(&order.list->rows, rows);
      if (is_bad) report(params.problem, all.first_bad);
    }
    fill_rows_from(params, is_bad ? 0 : all.tokens, is_bad ? __builtin_nanf("") : 0, thread,
                   threads);
  }

  // Where the tokens of all experts before `expert` end.
  static TS_DEVICE int start_of(const Problem& problem, int expert) {
    if (expert == 0) return 0;
    const Routing& routing = problem.routing;
    return hw::load_global(routing.ends + (min_of(expert, problem.batch) - 1) * routing.stride);
  }

  static TS_DEVICE void report(const Problem& problem, int expert) {
    const Routing& routing = problem.routing;
    if (routing.slot == nullptr) return;
    hw::report(routing.slot, {routing.explain, nullptr, expert, start_of(problem, expert + 1),
                              start_of(problem, expert), problem.m});
  }

  static TS_DEVICE int rows_between(const TileOrder& order, int token, int token_end) {
    return static_cast<int>(ceil_div<unsigned>(token_end - token, order.tile_tokens));
  }

  static TS_DEVICE Survey survey(const Params& params, int first_of_warp) {
    constexpr int kAtOnce = 4;  // loads in flight
    const Problem& problem = params.problem;
    Survey mine{0, 0, start_of(problem, problem.batch), INT_MAX};
    TS_NO_UNROLL
    for (int first = 0; first < problem.batch; first += kAtOnce * hw::kWarpSize) {
      TS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int expert = first + i * hw::kWarpSize + hw::lane_index();
        const int token = start_of(problem, expert);
        const int token_end = start_of(problem, expert + 1);
        const bool is_bad = token < 0 || token_end < token || token_end > problem.m;
        const int rows = is_bad ? 0 : rows_between(params.order, token, token_end);
        if (is_bad) mine.first_bad = min_of(mine.first_bad, expert);
        mine.rows += rows;
        mine.rows_before += expert < first_of_warp ? rows : 0;
      }
    }
    return {hw::warp_sum(mine.rows), hw::warp_sum(mine.rows_before), mine.tokens,
            hw::warp_min(mine.first_bad)};
  }

  static TS_DEVICE void list_expert(const Params& params, int expert, int rows_before_warp) {
    const TileOrder& order = params.order;
    const int token = start_of(params.problem, expert);
    const int token_end = start_of(params.problem, expert + 1);
    const int rows = rows_between(order, token, token_end);
    const int lane = hw::lane_index();
    int through_mine = rows;
    TS_UNROLL
    for (int distance = 1; distance < hw::kWarpSize; distance *= 2) {
      const int below = hw::shuffle(through_mine, max_of(lane - distance, 0));
      if (lane >= distance) through_mine += below;
    }
    const int before = rows_before_warp + through_mine - rows;
    TS_NO_UNROLL
    for (int row = 0; row < rows; ++row) {
      hw::store_global(order.list->of_row(before + row),
                       order.band_in(expert, token, token_end, before, rows, row));
    }
  }

  // A warp takes a row at a time.
  static TS_DEVICE void fill_rows_from(const Params& params, int first, float value, int thread,
                                       int threads) {
    const Problem& problem = params.problem;
    const Quad quad{value, value, value, value};
    TS_NO_UNROLL
    for (int row = first + thread / hw::kWarpSize; row < problem.m;
         row += threads / hw::kWarpSize) {
      TS_NO_UNROLL
      for (int column = 4 * hw::lane_index(); column < problem.n; column += 4 * hw::kWarpSize) {
        store_quads<1>(params, 0, {row, 1, problem.m}, column, quad, 1);
      }
    }
  }
};

template <Backend kBackend>
void list_bands(const Problem& problem, const Variant& variant, const Schedule& schedule,
                Stream stream) {
  constexpr bool kStartsEarly = kBackend == Backend::kSm90;
  using Kernel = ListBandsKernel<kStartsEarly>;
  constexpr int kWarps = Kernel::kThreads / hw::kWarpSize;
  const int to_fill = min_of(ceil_div(problem.m, kWarps), hw::multiprocessor_count());
  hw::launch<Kernel>(max_of(ceil_div(problem.batch, Kernel::kThreads), to_fill),
                     {problem, variant, schedule}, stream, {.starts_early = kStartsEarly});
}

}  // namespace tilesieve::gemm
