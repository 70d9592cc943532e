// A narrow block quantizes a layer's few tokens itself, which saves a kernel and the wait for it.
// Its math warps find the rows' scales while the first weights are on their way. Its factor warps
// then take turns to write the ring's tokens. The bits are those of the quantizer.
#pragma once

#include <cfloat>

#include "core/float8.hpp"
#include "gemm/common/octets.cuh"
#include "gemm/sm90/block.cuh"

namespace tilesieve::gemm::sm90 {

template <class Config>
class TokenQuantizer {
 public:
  // The blocks of a cluster that each scan only their own columns, and tell the others. That takes
  // 0.3 microseconds, so a block scans whole rows if L1 holds them.
  static TS_DEVICE int parts_of(const Params& params) {
    if constexpr (!Config::kVariant.quantizes) return 1;
    return can_hold_tokens(params.problem.m, params.problem.k) ? 1 : params.schedule.splits;
  }

  TS_DEVICE void init(int parts) {
    if (parts == 1) return;
    hw::init_barrier(told_, 1);
    hw::arrive_expecting(told_, parts * Config::kMathWarps * static_cast<int>(sizeof(float)));
  }

  // By the math warps, which are dealt to the rows in turn.
  TS_DEVICE void find_largest(const Params& params, const Work& work, int warp) {
    static_assert(kMostUnquantizedTokens == Config::kMathWarps);
    const Problem& problem = params.problem;
    const int parts = parts_of(params);
    const int lane = hw::lane_index();
    const int shift = row_shift(problem);
    const int row = min_of(warp & ((1 << shift) - 1), problem.m - 1);
    const int begin = parts == 1 ? 0 : work.first_step * kStepDepth;
    const int end = parts == 1 ? problem.k : min_of(begin + work.steps * kStepDepth, problem.k);
    const int first = begin + ((warp >> shift) * hw::kWarpSize + lane) * kOctet;
    hw::wait_for_previous_kernel();
    float largest = 0;
    with_element(problem, [&]<class Element>(Element) {
      largest = largest_finite(row_of<Element>(problem, row), first, end,
                               (Config::kMathThreads >> shift) * kOctet);
    });
    const int bits = hw::warp_max(same_bits<int>(largest));  // in the order of the magnitudes
    if (parts == 1) {
      if (lane == 0) hw::store_shared(largest_.at(warp), bits);
      hw::named_barrier_arrive(kBarrier, kBarrierThreads);
    } else if (lane < parts) {
      hw::store_shared_at(lane, largest_.at(hw::cluster_rank() * Config::kMathWarps + warp), bits,
                          told_);
    }
  }

  // By the factor warps, whose lanes have 16 columns of a row each.
  TS_DEVICE void fill_ring(const Params& params, const Work& work, Operands<Config>* stages,
                           hw::Ring<Config::kStages>& ring, int turn) {
    static_assert(kMostUnquantizedTokens == hw::kWarpSize / kRowLanes && Config::kFactorWarps == 2);
    const Problem& problem = params.problem;
    const int row = hw::lane_index() / kRowLanes;
    const int column = hw::lane_index() % kRowLanes * kLaneColumns;
    hw::RingWriter<Config::kStages> writer(ring);
    if (turn > 0) writer.skip();
    // Even under a given scale, the math warps' loads are worth the wait: they bring x into L1.
    if (parts_of(params) == 1) {
      hw::named_barrier_sync(kBarrier, kBarrierThreads);
    } else {
      hw::wait(told_, 0);
    }
    const float scale = scale_of(params, row);
    const Divisor divisor(scale);
    with_element(problem, [&]<class Element>(Element) {
      const Element* x = row_of<Element>(problem, min_of(row, problem.m - 1));
      const auto load_step = [&](int step) {
        return load<2>(x, (work.first_step + step) * kStepDepth + column, problem.k, kOctet);
      };
      auto next = load_step(turn);
      TS_NO_UNROLL
      for (int step = turn; step < work.steps; step += Config::kFactorWarps) {
        hw::stamp(hw::Stage::kLoad);
        const auto octets = next;
        next = load_step(step + Config::kFactorWarps);
        const auto bytes = convert<Element>(octets, divisor, scale);
        hw::stamp(hw::Stage::kWaitForReaders);
        const auto& tokens = stages[writer.acquire()].tokens;
        if (row < problem.m) hw::store_shared(tokens.at(row, column), bytes);
        hw::fence_async_shared();
        writer.publish_as_warp();
        writer.skip();
      }
    });
  }

  // For the epilogue, by a warp that has filled the ring.
  TS_DEVICE void store_scales(const Params& params, Floats<Config::kTokens>& scales) const {
    const int row = hw::lane_index();
    if (row < params.problem.m) hw::store_shared(scales.at(row), scale_of(params, row));
  }

 private:
  static constexpr int kLaneColumns = 2 * kOctet;
  static constexpr int kRowLanes = kStepDepth / kLaneColumns;
  static constexpr int kBarrier = 2;
  static constexpr int kBarrierThreads = Config::kMathThreads + Config::kFactorThreads;

  template <class Visit>
  static TS_DEVICE void with_element(const Problem& problem, Visit visit) {
    return problem.x.dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
  }

  // The tokens' count, rounded up to a power of two, as a shift.
  static TS_DEVICE int row_shift(const Problem& problem) { return min_of(problem.m - 1, 2); }

  template <class Element>
  static TS_DEVICE const Element* row_of(const Problem& problem, int row) {
    return static_cast<const Element*>(problem.x.data) + row * problem.x.row_stride;
  }

  // Columns from `end` on become zero.
  template <int kCount, class Element>
  static TS_DEVICE hw::Array<Octet<Element>, kCount> load(const Element* row, int first, int end,
                                                          int stride) {
    hw::Array<Octet<Element>, kCount> octets{};
    TS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int column = first + i * stride;
      if (column < end)
        octets[i] = hw::load_global(reinterpret_cast<const Octet<Element>*>(row + column));
    }
    return octets;
  }

  template <class Element>
  static TS_DEVICE float largest_finite(const Element* row, int first, int end, int stride) {
    // A second round would queue behind the weights, so as many as the registers hold.
    constexpr int kAtOnce = 16;
    float largest = 0;
    TS_NO_UNROLL
    for (int column = first; column < end; column += kAtOnce * stride) {
      largest = hw::max(largest, largest_in<Element>(load<kAtOnce>(row, column, end, stride)));
    }
    if (largest <= FLT_MAX) return largest;
    largest = 0;
    TS_NO_UNROLL
    for (int column = first; column < end; column += stride) {
      const auto values = widen<Element>(load<1>(row, column, end, 0)[0]);
      TS_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        if (__builtin_fabsf(values[i]) <= FLT_MAX)
          largest = hw::max(largest, __builtin_fabsf(values[i]));
      }
    }
    return largest;
  }

  [[nodiscard]] TS_DEVICE float scale_of(const Params& params, int row) const {
    const Numbers& given = params.problem.a.factors.row_scale;
    if (given.data != nullptr) return load_number(given, 0);
    float largest = 0;
    TS_NO_UNROLL
    for (int part = 0; part < parts_of(params); ++part) {
      const auto of_warps = largest_.template load<Config::kMathWarps>(part * Config::kMathWarps);
      TS_UNROLL
      for (int warp = 0; warp < Config::kMathWarps; ++warp) {
        if (((warp ^ row) & ((1 << row_shift(params.problem)) - 1)) == 0)
          largest = hw::max(largest, of_warps[warp]);
      }
    }
    return scale_for(largest, kLargestFloat8<Float8E4M3>);
  }

  template <class Element>
  static TS_DEVICE hw::Vector<std::uint32_t, 4> convert(const hw::Array<Octet<Element>, 2>& octets,
                                                        const Divisor& divisor, float scale) {
    auto low = widen<Element>(octets[0]);
    auto high = widen<Element>(octets[1]);
    if (divisor.serves(largest_in<Element>(octets))) {
      low = divisor.divide(low);
      high = divisor.divide(high);
    } else {
      TS_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        low[i] /= scale;
        high[i] /= scale;
      }
    }
    const auto first = narrow<Float8E4M3>(low);
    const auto second = narrow<Float8E4M3>(high);
    return {first[0], first[1], second[0], second[1]};
  }

  Floats<kMostSplits * kMostUnquantizedTokens> largest_;  // by part and math warp
  hw::Barrier told_;
};

}  // namespace tilesieve::gemm::sm90
