#include "gemm/sm90/kernels.hpp"

#include <bit>
#include <cstdint>

#include "core/errors.hpp"
#include "gemm/sm90/quantize_kernel.cuh"
#include "hw/for_each.cuh"

namespace tilesieve::gemm::sm90 {
namespace {

void multiply(const Problem& problem, int variant, const Schedule& schedule, Stream stream) {
  const auto launch = problem.summation == Summation::kFast ? launch_product<Summation::kFast>
                      : problem.summation == Summation::kPrecise
                          ? launch_product<Summation::kPrecise>
                          : launch_product<Summation::kScaled>;
  launch(problem, variant, schedule, stream);
}

// Gathers four bytes.
struct CopyWord {
  static constexpr const char* kName = "fp8 copy rows";
  RowCopy copy;

  TS_DEVICE void operator()(std::int64_t word) const {
    const std::int64_t line = 4 * word / copy.to.row_stride;
    const auto column = static_cast<int>(4 * word - line * copy.to.row_stride);
    const std::int64_t first = copy.from.index(static_cast<int>(line / copy.rows),
                                               static_cast<int>(line % copy.rows), column);
    const auto* from = static_cast<const std::uint8_t*>(copy.from.data);
    std::uint32_t bytes = 0;
    TS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (column + i >= copy.columns) continue;
      bytes |= std::uint32_t{hw::load_global(from + first + i * copy.from.column_stride)} << 8 * i;
    }
    hw::store_global(static_cast<std::uint32_t*>(copy.to.data) + word, bytes);
  }
};

void copy_rows(const RowCopy& copy, Stream stream) {
  hw::for_each(copy.to.row_stride / 4 * copy.rows * copy.batch, CopyWord{copy}, stream);
}

// The smallest team whose registers hold a region; a larger one if that leaves SMs without work.
int team_shift_for(const Quantization& work, std::int64_t regions) {
  const std::int64_t octets =
      std::int64_t{work.region_rows} * ceil_div(work.region_columns, kOctet);
  const std::int64_t threads_to_fill = std::int64_t{hw::multiprocessor_count()} * kQuantizeThreads;
  std::int64_t team = max_of<std::int64_t>(ceil_div<std::int64_t>(octets, kHeldOctets), 4);
  team = max_of(team, min_of(octets, threads_to_fill / regions));
  return std::bit_width(static_cast<unsigned>(min_of<std::int64_t>(team, kQuantizeThreads) - 1));
}

void quantize(const Quantization& work, Stream stream) {
  const std::int64_t regions =
      std::int64_t{work.batch} * work.regions_down() * work.regions_across();
  const QuantizeParams params{
      .work = work,
      .regions = regions,
      .regions_across = static_cast<unsigned>(work.regions_across()),
      .regions_down = static_cast<unsigned>(work.regions_down()),
      .team_shift = team_shift_for(work, regions),
      .aligned = work.k > 0 && work.k % kOctet == 0 && work.x.rows_are_aligned(16) &&
                 work.out.rows_are_aligned(kOctet),
  };
  const std::int64_t blocks =
      ceil_div<std::int64_t>(regions << params.team_shift, kQuantizeThreads);
  if (blocks > INT32_MAX) fail_value("x has ", regions, " rows or groups, too many for one launch");
  with_float_element(work.x.dtype, [&]<class Element>(Element) {
    hw::launch<QuantizeKernel<Element>>(static_cast<int>(blocks), params, stream,
                                        {.starts_early = true});
  });
}

}  // namespace

const Kernels& kernels() {
  static constexpr Kernels kKernels{multiply, copy_rows, quantize};
  return kKernels;
}

}  // namespace tilesieve::gemm::sm90

#ifdef TILESIEVE_SIM
const tilesieve::gemm::sm90::Kernels* tilesieve_sim_fp8_kernels() {
  return &tilesieve::gemm::sm90::kernels();
}
#endif
