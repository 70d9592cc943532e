// How a math warp of the wide kernel turns its 16 rows of sums into output. It works in panels of
// 64 columns, through staging memory of its own, so no warp waits for another.
#pragma once

#include <cstdint>

#include "gemm/common/store_quads.cuh"
#include "gemm/sm90/block.cuh"

namespace tilesieve::gemm::sm90 {

inline constexpr int kPanelColumns = 64;
using StagedPanel = hw::Tile<std::uint16_t, 16, kPanelColumns>;

template <class Config, int kBuffers>
class WideEpilogue {
 public:
  using Sums = hw::Accumulator<Config::kChannels>;

  TS_DEVICE WideEpilogue(const Params& params, HandedFactors<Config>& factors, StagedPanel* buffers,
                         int warp)
      : params_(params), factors_(factors), ring_(factors.ring), buffers_(buffers), warp_(warp) {}

  TS_DEVICE void store(const Sums& sums) {
    constexpr int kHalf = Config::kChannels / 2;
    const Problem& problem = params_.problem;
    const bool gated = kHalf >= kPanelColumns && problem.gated;
    const int width = gated ? kHalf : Config::kChannels;
    hw::stamp(hw::Stage::kWaitForFactors);
    ring_.wait_filled();
    hw::stamp(hw::Stage::kStore);
    const auto work = hw::load_shared<Work>(hw::address_of(factors_.work));
    const int token = work.token + warp_ * 16;
    // TMA stops at the output's end, but not at an expert's.
    const bool owns_all_rows = token + 16 <= work.token_end || work.token_end == problem.m;
    TS_NO_UNROLL
    for (int done = 0; done < width && token < work.token_end; done += kPanelColumns) {
      // Where panels do not divide the tile, the last one overlaps its neighbour.
      const int first = min_of(done, width - kPanelColumns);
      Panel y = panel_from(sums, first);
      activate(y, problem.activation, params_.smooth_gate);
      if (gated) {
        const Panel up = panel_from(sums, kHalf + first);
        TS_UNROLL
        for (int i = 0; i < kPanelSize; ++i) y[i] *= up[i];
      }
      if (!params_.stores_panels) {
        store_by_quads(y, work, token, work.channel + first);
      } else if (!owns_all_rows || (kMayOverlap && first < done)) {
        store_by_pairs(y, work, token, work.channel + first, done - first);
      } else {
        store_by_tma(y, {work.channel + first, token, problem.grouped ? 0 : work.batch});
      }
    }
    ring_.release_as_warp();
  }

  // Shared memory must outlive the copies that read it.
  TS_DEVICE void finish() const {
    if (hw::elect_one()) hw::wait_stores_read<0>();
  }

 private:
  static constexpr int kPanelSize = kPanelColumns / 2;
  static constexpr bool kMayOverlap =
      Config::kChannels > kPanelColumns&& Config::kChannels % (2 * kPanelColumns) != 0;
  using Panel = hw::Array<float, kPanelSize>;  // laid out as an accumulator

  static TS_HOST_DEVICE constexpr bool starts_panel(int column) {
    constexpr int kHalf = Config::kChannels / 2;
    if (column % kPanelColumns == 0 || column == Config::kChannels - kPanelColumns) return true;
    return kHalf >= kPanelColumns && (column == kHalf - kPanelColumns ||
                                      (column >= kHalf && (column - kHalf) % kPanelColumns == 0));
  }

  // Scaled and biased. Registers have no run-time index, so each possible `first` has a branch for
  // the one multiplication that moves its sums; all the code after it is shared.
  [[nodiscard]] TS_DEVICE Panel panel_from(const Sums& sums, int first) const {
    const int lane = hw::lane_index();
    const int row = warp_ * 16 + lane / 4;
    const hw::Array<float, 2> token_scales{factors_.token_scales.template load<1>(row)[0],
                                           factors_.token_scales.template load<1>(row + 8)[0]};
    Panel y;
    move_panel<0>(y, sums, first, token_scales);
    TS_UNROLL
    for (int group = 0; group < kPanelSize / 4; ++group) {
      const int column = first + 8 * group + lane % 4 * 2;
      const auto scales = factors_.channel_scales.template load<2>(column);
      const auto biases = factors_.biases.template load<2>(column);
      TS_UNROLL
      for (int i = 4 * group; i < 4 * group + 4; ++i)
        y[i] = hw::fma(y[i], scales[i % 2], biases[i % 2]);
    }
    return y;
  }

  template <int kColumn>
  static TS_DEVICE void move_panel(Panel& y, const Sums& sums, int first,
                                   const hw::Array<float, 2>& token_scales) {
    constexpr bool kLast = kColumn == Config::kChannels - kPanelColumns;
    if (kLast || (starts_panel(kColumn) && first == kColumn)) {
      TS_UNROLL
      for (int i = 0; i < kPanelSize; ++i) y[i] = sums[kColumn / 2 + i] * token_scales[i / 2 % 2];
      hw::keep_branch();
    } else if constexpr (!kLast) {
      move_panel<kColumn + 8>(y, sums, first, token_scales);
    }
  }

  TS_DEVICE void store_by_tma(const Panel& y, hw::Coordinates<3> corner) {
    hw::Array<std::uint32_t, kPanelSize / 2> pairs;
    if (params_.problem.out.dtype == DType::kBFloat16) {
      TS_UNROLL
      for (int i = 0; i < kPanelSize; i += 2) pairs[i / 2] = hw::pack<BFloat16>(y[i], y[i + 1]);
      hw::keep_branch();
    } else {
      TS_UNROLL
      for (int i = 0; i < kPanelSize; i += 2) pairs[i / 2] = hw::pack<Float16>(y[i], y[i + 1]);
    }
    const StagedPanel& staged = buffers_[next_buffer_];
    next_buffer_ = (next_buffer_ + 1) % kBuffers;
    if (hw::elect_one()) hw::wait_stores_read<kBuffers - 1>();
    hw::sync_warp();
    const int lane = hw::lane_index();
    TS_UNROLL
    for (int i = 0; i < kPanelSize / 2; i += 4) {
      hw::store_matrices(staged.at(lane % 16, 4 * i + lane / 16 * 8),
                         {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
    }
    hw::fence_async_shared();
    hw::sync_warp();
    if (hw::elect_one()) {
      hw::tma_store(params_.out_panels, corner, staged.panel(0));
      hw::commit_stores();
    }
  }

  // For an expert's last rows, and for an overlapping panel, whose first columns TMA may still be
  // writing. N is a multiple of 8.
  TS_DEVICE void store_by_pairs(const Panel& y, const Work& work, int token, int channel,
                                int skipped) const {
    const Problem& problem = params_.problem;
    const int lane = hw::lane_index();
    TS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = token + 8 * half + lane / 4;
      if (row >= work.token_end) continue;
      auto* pairs = static_cast<std::uint32_t*>(problem.out.data) +
                    problem.out.index(work.batch, row, channel) / 2 + lane % 4;
      TS_UNROLL
      for (int column = 0; column < kPanelColumns; column += 8) {
        if (column < skipped || channel + column >= problem.n) continue;
        const int i = column / 2 + 2 * half;
        hw::store_global(pairs + column / 2, pack_16_bits(problem.out.dtype, y[i], y[i + 1]));
      }
    }
  }

  // Eight rows of floats at a time pass through a buffer, which hands each lane four neighbours.
  TS_DEVICE void store_by_quads(const Panel& y, const Work& work, int token, int channel) const {
    const auto at = [&](int row, int column) {
      return buffers_[0].panel(0) + (row * kPanelColumns + (column ^ (row * 8))) * 4;
    };
    const int lane = hw::lane_index();
    const float inverse_out_scale = factors_.inverse_out_scale.template load<1>(0)[0];
    TS_UNROLL
    for (int half = 0; half < 2; ++half) {
      TS_UNROLL
      for (int i = 2 * half; i < kPanelSize; i += 4) {
        hw::store_shared(at(lane / 4, i / 4 * 8 + lane % 4 * 2),
                         hw::Vector<float, 2>{y[i], y[i + 1]});
      }
      hw::sync_warp();
      TS_NO_UNROLL
      for (int row = lane / 16; row < 8; row += 2) {
        const int column = lane % 16 * 4;
        store_quads<1>(params_, work.batch, {token + 8 * half + row, 1, work.token_end},
                       channel + column, hw::load_shared<Quad>(at(row, column)), inverse_out_scale);
      }
      hw::sync_warp();
    }
  }

  const Params& params_;
  const HandedFactors<Config>& factors_;
  hw::RingReader<1> ring_;
  StagedPanel* buffers_;
  int warp_;
  unsigned next_buffer_ = 0;
};

}  // namespace tilesieve::gemm::sm90
