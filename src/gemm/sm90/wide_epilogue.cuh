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
    const Problem& problem = params_.problem;
    hw::stamp(hw::Stage::kWaitForFactors);
    ring_.wait_filled();
    hw::stamp(hw::Stage::kStore);
    const auto work = hw::load_shared<Work>(hw::address_of(factors_.work));
    const int token = work.token + warp_ * 16;
    // TMA stops at the output's end, but not at an expert's.
    const bool owns_all_rows = token + 16 <= work.token_end || work.token_end == problem.m;
    wait_for_buffers<0>();
    if (params_.is_plain && params_.stores_panels && owns_all_rows && token < work.token_end) {
      store_plain<0>(sums, token_scales(), work, token);
    } else {
      store_any(sums, work, token, owns_all_rows);
    }
    ring_.release_as_warp();
  }

  // Shared memory must outlive the copies that read it.
  TS_DEVICE void finish() const { wait_for_buffers<0>(); }

 private:
  static constexpr int kPanelSize = kPanelColumns / 2;
  static constexpr bool kMayOverlap =
      Config::kChannels > kPanelColumns&& Config::kChannels % (2 * kPanelColumns) != 0;
  using Panel = hw::Array<float, kPanelSize>;  // laid out as an accumulator
  using TokenScales = hw::Array<float, 2>;

  // The tensor cores stand idle meanwhile, so the usual case has straight code of its own.
  template <int kPanel>
  TS_DEVICE void store_plain(const Sums& sums, const TokenScales& token_scales, const Work& work,
                             int token) const {
    constexpr int kFirst = kPanel * kPanelColumns;
    constexpr int kColumns = min_of(Config::kChannels - kFirst, kPanelColumns);
    constexpr bool kIsLast = kFirst + kColumns == Config::kChannels;
    hw::Array<float, kColumns / 2> y;
    TS_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) y[i] = sums[kFirst / 2 + i] * token_scales[i / 2 % 2];
    scale_channels(y, kFirst);
    const auto pairs = rounded(y);
    if constexpr (kPanel > 0 && kPanel % kBuffers == 0) wait_for_buffers<0>();
    const StagedPanel& staged = buffers_[kPanel % kBuffers];
    stage(pairs, staged);
    // Panels leave together once all buffers are full, since each fence holds up the warp.
    if constexpr (kIsLast || (kPanel + 1) % kBuffers == 0) {
      constexpr int kOldest = kPanel - kPanel % kBuffers;
      constexpr int kWhole = kPanel - kOldest + (kColumns == kPanelColumns ? 1 : 0);
      if constexpr (kWhole > 0)
        store_by_tma(0, kWhole, work, token, work.channel + kOldest * kPanelColumns);
    }
    if constexpr (kColumns < kPanelColumns)
      store_by_lanes<kColumns>(staged, work, token, work.channel + kFirst);
    if constexpr (!kIsLast) store_plain<kPanel + 1>(sums, token_scales, work, token);
  }

  TS_DEVICE void store_any(const Sums& sums, const Work& work, int token,
                           bool owns_all_rows) const {
    constexpr int kHalf = Config::kChannels / 2;
    const Problem& problem = params_.problem;
    const bool gated = Config::kCanGate && problem.gated;
    const int width = gated ? kHalf : Config::kChannels;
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
        const auto pairs = rounded(y);
        const int buffer = done / kPanelColumns % kBuffers;
        wait_for_buffers<kBuffers - 1>();
        stage(pairs, buffers_[buffer]);
        store_by_tma(buffer, 1, work, token, work.channel + first);
      }
    }
  }

  static TS_HOST_DEVICE constexpr bool starts_panel(int column) {
    constexpr int kHalf = Config::kChannels / 2;
    if (column % kPanelColumns == 0 || column == Config::kChannels - kPanelColumns) return true;
    return Config::kCanGate && (column == kHalf - kPanelColumns ||
                                (column >= kHalf && (column - kHalf) % kPanelColumns == 0));
  }

  // Scaled and biased. Registers have no run-time index, so each possible `first` has a branch for
  // the one multiplication that moves its sums; all the code after it is shared.
  [[nodiscard]] TS_DEVICE Panel panel_from(const Sums& sums, int first) const {
    Panel y;
    move_panel<0>(y, sums, first, token_scales());
    scale_channels(y, first);
    return y;
  }

  [[nodiscard]] TS_DEVICE TokenScales token_scales() const {
    const int row = warp_ * 16 + hw::lane_index() / 4;
    return {factors_.token_scales.template load<1>(row)[0],
            factors_.token_scales.template load<1>(row + 8)[0]};
  }

  // And adds their biases.
  template <int kSize>
  TS_DEVICE void scale_channels(hw::Array<float, kSize>& y, int first) const {
    TS_UNROLL
    for (int group = 0; group < kSize / 4; ++group) {
      const int column = first + 8 * group + hw::lane_index() % 4 * 2;
      const auto scales = factors_.channel_scales.template load<2>(column);
      const auto biases = factors_.biases.template load<2>(column);
      TS_UNROLL
      for (int i = 4 * group; i < 4 * group + 4; ++i)
        y[i] = hw::fma(y[i], scales[i % 2], biases[i % 2]);
    }
  }

  template <int kColumn>
  static TS_DEVICE void move_panel(Panel& y, const Sums& sums, int first,
                                   const TokenScales& token_scales) {
    constexpr bool kLast = kColumn == Config::kChannels - kPanelColumns;
    if (kLast || (starts_panel(kColumn) && first == kColumn)) {
      TS_UNROLL
      for (int i = 0; i < kPanelSize; ++i) y[i] = sums[kColumn / 2 + i] * token_scales[i / 2 % 2];
      hw::keep_branch();
    } else if constexpr (!kLast) {
      move_panel<kColumn + 8>(y, sums, first, token_scales);
    }
  }

  // Until all but the last kPending calls of store_by_tma have left their buffers.
  template <int kPending>
  static TS_DEVICE void wait_for_buffers() {
    if (hw::elect_one()) hw::wait_stores_read<kPending>();
    hw::sync_warp();
  }

  template <int kSize>
  [[nodiscard]] TS_DEVICE hw::Array<std::uint32_t, kSize / 2> rounded(
      const hw::Array<float, kSize>& y) const {
    hw::Array<std::uint32_t, kSize / 2> pairs;
    TS_UNROLL
    for (int i = 0; i < kSize; i += 2)
      pairs[i / 2] = pack_16_bits(params_.problem.out.dtype, y[i], y[i + 1]);
    return pairs;
  }

  template <int kSize>
  static TS_DEVICE void stage(const hw::Array<std::uint32_t, kSize>& pairs,
                              const StagedPanel& staged) {
    const int lane = hw::lane_index();
    TS_UNROLL
    for (int i = 0; i < kSize; i += 4) {
      hw::store_matrices(staged.at(lane % 16, 4 * i + lane / 16 * 8),
                         {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
    }
  }

  // `count` neighbouring panels, which lie in the buffers from `buffer` on.
  TS_DEVICE void store_by_tma(int buffer, int count, const Work& work, int token,
                              int channel) const {
    hw::fence_async_shared();
    hw::sync_warp();
    if (!hw::elect_one()) return;
    const int batch = params_.problem.grouped ? 0 : work.batch;
    TS_UNROLL
    for (int i = 0; i < count; ++i) {
      const hw::Coordinates<3> corner{channel + i * kPanelColumns, token, batch};
      hw::tma_store(params_.out_panels, corner, buffers_[buffer + i].panel(0));
    }
    hw::commit_stores();
  }

  // For a last panel that is thinner than TMA's box. Two lanes store a sector of a row.
  template <int kColumns>
  TS_DEVICE void store_by_lanes(const StagedPanel& staged, const Work& work, int token,
                                int channel) const {
    using Octet = hw::Vector<std::uint32_t, 4>;
    const Problem& problem = params_.problem;
    const int row = hw::lane_index() % 16;
    const int first = hw::lane_index() / 16 * 8;
    auto* out = static_cast<std::uint16_t*>(problem.out.data) +
                problem.out.index(work.batch, token + row, channel);
    hw::sync_warp();
    TS_UNROLL
    for (int done = 0; done < kColumns; done += 16) {
      const int column = done + first;
      hw::store_global_if(token + row < work.token_end && channel + column < problem.n,
                          out + column, hw::load_shared<Octet>(staged.at(row, column)));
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
};

}  // namespace tilesieve::gemm::sm90
