// Sizes the quantizer's teams, and starts it.
#pragma once

#include <bit>
#include <cstdint>

#include "core/errors.hpp"
#include "gemm/common/quantize_kernel.cuh"
#include "hw/carveout.cuh"

namespace tilesieve::gemm {

// The smallest team whose registers hold a region; a wider one if that leaves SMs without work.
inline QuantizeParams plan_teams(const Quantization& work, std::int64_t regions) {
  constexpr int kSectorOctets = 4;  // so many neighbours store a whole sector
  const auto shift_for = [](std::int64_t threads) {
    return static_cast<int>(
        std::bit_width(static_cast<unsigned>(min_of<std::int64_t>(threads, kQuantizeThreads) - 1)));
  };
  const std::int64_t octets = max_of(ceil_div(work.region_columns, kOctet), 1);
  const std::int64_t idle = std::int64_t{hw::multiprocessor_count()} * kQuantizeThreads / regions;
  const std::int64_t wanted = max_of<std::int64_t>(work.region_rows == 1 ? idle : 0, kSectorOctets);
  const int across_shift =
      shift_for(max_of(ceil_div<std::int64_t>(octets, kHeldOctets), min_of(octets, wanted)));
  return {.work = work,
          .regions = static_cast<unsigned>(regions),
          .regions_across = static_cast<unsigned>(work.regions_across()),
          .regions_down = static_cast<unsigned>(work.regions_down()),
          .team_shift = shift_for(std::int64_t{work.region_rows} << across_shift),
          .across_shift = across_shift,
          .aligned = work.k > 0 && work.k % kOctet == 0 && work.x.rows_are_aligned(16) &&
                     work.out.rows_are_aligned(kOctet)};
}

// The same code for a few rows, which need little L1. A product's blocks can then wait beside it,
// one on each SM; else they would crowd in pairs onto the SMs that it does not use.
template <class Element>
struct QuantizeFewKernel : QuantizeKernel<Element, true, true> {};

template <Backend kBackend>
void quantize(const Quantization& work, Stream stream) {
  constexpr bool kStartsEarly = kBackend == Backend::kSm90;
  const std::int64_t regions =
      std::int64_t{work.batch} * work.regions_down() * work.regions_across();
  if (regions > INT32_MAX)
    fail_value("x has ", regions, " rows or groups, too many for one launch");
  const QuantizeParams params = plan_teams(work, regions);
  const auto blocks =
      static_cast<int>(ceil_div<std::int64_t>(regions, kQuantizeThreads >> params.team_shift));
  const bool plain = params.aligned &&
                     work.region_rows <= 1 << (params.team_shift - params.across_shift) &&
                     work.region_columns <= kHeldOctets * kOctet << params.across_shift;
  with_float_element(work.x.dtype, [&]<class Element>(Element) {
    if constexpr (kStartsEarly) {
      if (plain && blocks <= hw::multiprocessor_count()) {
        hw::prefer_shared_memory<QuantizeFewKernel<Element>>();
        return hw::launch<QuantizeFewKernel<Element>>(blocks, params, stream,
                                                      {.starts_early = true});
      }
    }
    const auto launch = plain ? hw::launch<QuantizeKernel<Element, true, kStartsEarly>>
                              : hw::launch<QuantizeKernel<Element, false, kStartsEarly>>;
    launch(blocks, params, stream, {.starts_early = kStartsEarly});
  });
}

}  // namespace tilesieve::gemm
