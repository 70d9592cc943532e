// output += weights V in e4m3, for the Hopper forward kernel.
#pragma once

#include <cstdint>

#include "attention/quantize/codes.cuh"
#include "attention/sm90/forward/fp8_softmax.cuh"
#include "attention/sm90/forward/products.cuh"

namespace tilesieve::attn::sm90 {

// The tensor cores keep about 14 bits of an FP8 sum, so a long sum would drop its later terms. They
// sum only a run of tiles. Registers have no room for the fp32 total of the earlier runs, so each
// thread keeps its part of that in shared memory.
template <class Element, ForwardShape kShape>
class Fp8Output {
 public:
  static_assert(kShape.keys == eight_bit::kTileKeys);
  using ValueTile = hw::Tile<std::uint8_t, kShape.value_dim, kShape.keys>;  // transposed
  using Output = hw::Accumulator<kShape.value_dim>;
  using Softmax = Fp8Softmax;
  static constexpr int kMathThreads = kShape.math_groups * hw::kWarpgroupSize;
  using Scratch = hw::Shared<eight_bit::Four>[Output::kSize / 4][kMathThreads];

  static RowMap map_values(const ForwardProblem& problem, const eight_bit::Quantized& quantized) {
    const Extents& size = problem.size;
    const int rows = quantized.tiles * size.value_dim;
    return RowMap::of<ValueTile>(
        head_after_head(quantized.values, size.kv_heads, rows, kShape.keys), size.batch, rows,
        size.kv_heads, kShape.keys);
  }

  static TS_DEVICE RowsAt values_of(const ForwardParams& params, const RowsAt& at, int sequence) {
    const int channels = params.results.size.value_dim;
    const int first = eight_bit::piece_number(sequence, at.rows.begin, kShape.keys) * channels;
    return RowsAt{at.batch, {first, at.rows.empty() ? 0 : first + channels}, at.head};
  }

  static TS_DEVICE void fill(Scratch&) {}

  static TS_DEVICE WeightRange weight_range() { return Fp8Shifts::range(); }

  TS_DEVICE explicit Fp8Output(Scratch& totals) : totals_(totals) {}

  // The quantizer has ordered V's keys to match: see key_at.
  TS_DEVICE void take_weights(const hw::Accumulator<kShape.keys>& weights) {
    TS_UNROLL
    for (int word = 0; word < 4 * kSteps; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights_[word / 4][word % 4] =
          eight_bit::e4m3_codes({weights[i], weights[i + 1], weights[i + 4], weights[i + 5]});
    }
  }

  TS_DEVICE void start(const ValueTile& values, bool /*first*/) {
    const auto channels = values.rows_from(0);
    const bool run_has_begun = tiles_ % kRunTiles != 0;
    pin();
    hw::wgmma_fence();
    TS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      hw::wgmma_fp8<Float8E4M3, Float8E4M3>(run_, weights_[step], channels[step],
                                            run_has_begun || step > 0);
    }
    hw::wgmma_commit();
    ++tiles_;
  }

  TS_DEVICE void pin() { hw::pin(run_, weights_); }

  TS_DEVICE void carry_on(bool shifted, const RowPair& correction) {
    // Fainter weights follow, which the run's larger sums would swallow.
    const bool fades = shifted && hw::warp_any(hw::max(correction[0], correction[1]) > 1);
    if (tiles_ % kRunTiles == 0 || fades) {
      hw::stamp(hw::Stage::kRescale);
      add_total();
      TS_UNROLL
      for (int i = 0; i < run_.kSize; i += 4) {
        hw::store_shared(total_at(i),
                         eight_bit::Four{run_[i], run_[i + 1], run_[i + 2], run_[i + 3]});
      }
      total_factor_ = {1, 1};
      has_total_ = true;
    }
    if (shifted) {
      hw::stamp(hw::Stage::kRescale);
      scale_rows(run_, fades ? RowPair{0, 0} : correction);
      total_factor_ = {total_factor_[0] * correction[0], total_factor_[1] * correction[1]};
    }
  }

  // Gives each channel its scale and its mean back.
  TS_DEVICE const Output& finish(const ForwardParams& params, const ForwardQueue& queue,
                                 const RowPair& weight_sums) {
    using Pair = hw::Vector<eight_bit::ChannelScale, 2>;
    const ItemKeys item = queue.keys.load(finished_);
    const std::int64_t slot =
        eight_bit::slot_of(params.results.size, queue.rows.load(finished_++).batch, item.kv_head);
    const eight_bit::ChannelScale* scales =
        params.quantized.value_scales +
        params.quantized.room.entry(slot, item.sequence) * eight_bit::kMaxChannels +
        late_lane() % 4 * 2;
    add_total();
    tiles_ = 0;
    has_total_ = false;
    TS_UNROLL
    for (int first = 0; first < run_.kSize; first += 4) {
      const Pair pair = hw::load_constant(reinterpret_cast<const Pair*>(scales + 2 * first));
      TS_UNROLL
      for (int i = first; i < first + 4; ++i) {
        run_[i] =
            hw::fma(run_[i], pair[i % 2].scale, pair[i % 2].mean * weight_sums[row_of_element(i)]);
      }
    }
    return run_;
  }

 private:
  static constexpr int kSteps = kShape.keys / hw::kWgmmaDepthBytes;
  // At the end of a run of equal terms, each still adds its leading three bits or so.
  static constexpr unsigned kRunTiles = 16;

  [[nodiscard]] TS_DEVICE hw::SharedAddress total_at(int element) const {
    return hw::address_of(totals_[element / 4][hw::thread_index() - hw::kWarpgroupSize]);
  }

  // Adds the earlier runs to this one.
  TS_DEVICE void add_total() {
    if (!has_total_) return;
    TS_UNROLL
    for (int first = 0; first < run_.kSize; first += 4) {
      const auto total = hw::load_shared<eight_bit::Four>(total_at(first));
      TS_UNROLL
      for (int i = first; i < first + 4; ++i) {
        run_[i] = hw::fma(total[i % 4], total_factor_[row_of_element(i)], run_[i]);
      }
    }
  }

  Scratch& totals_;
  hw::Array<hw::Fragment<std::uint8_t>, kSteps> weights_;
  Output run_;
  RowPair total_factor_{};  // the corrections since the total was stored
  bool has_total_ = false;
  unsigned finished_ = 0;  // items
  unsigned tiles_ = 0;     // of this work item, started so far
};

}  // namespace tilesieve::attn::sm90
