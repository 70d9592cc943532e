// output += weights V in e4m3, for the Hopper forward kernel.
#pragma once

#include <cstdint>

#include "attention/quantize/codes.cuh"
#include "attention/sm90/forward/fp8_softmax.cuh"
#include "attention/sm90/forward/products.cuh"

namespace tilesieve::attn::sm90 {

// The tensor cores keep about 14 bits of an FP8 sum, so a long sum would drop its later terms. They
// sum only a run of tiles. Registers have no room for the fp32 total of the earlier runs, so each
// thread keeps its share of that in shared memory. Where only 16 bits of each total fit there, the
// rest stays in the registers as the start of the next run.
template <class Element, ForwardShape kShape>
class Fp8Output {
 public:
  static_assert(kShape.keys == eight_bit::tile_keys_of(kShape.value_dim));
  // V is transposed. With fewer keys than a row has bytes, parts of its channels lie side by side.
  static constexpr int kParts = eight_bit::kRowBytes / kShape.keys;
  using Part = hw::Accumulator<kShape.value_dim / kParts>;
  using ValueTile = hw::Tile<std::uint8_t, kShape.value_dim / kParts, eight_bit::kRowBytes>;
  using Output = hw::Accumulator<kShape.value_dim>;
  using Softmax = Fp8Softmax;
  using Words = hw::Vector<std::uint32_t, 4>;
  static constexpr int kMathThreads = kShape.math_groups * hw::kWarpgroupSize;
  using Scratch = hw::Shared<Words>[Part::kSize / 4][kMathThreads];
  using Memory =
      WithScratch<OutputMemory<ValueTile, kShape.key_stages, OutputStaging<Element, kShape>>,
                  Scratch>;

  static RowMap map_values(const ForwardProblem& problem, const eight_bit::Quantized& quantized) {
    const Extents& size = problem.size;
    const int rows = quantized.tiles * quantized.value_rows;
    return RowMap::of<ValueTile>(
        head_after_head(quantized.values, size.kv_heads, rows, eight_bit::kRowBytes), size.batch,
        rows, size.kv_heads, eight_bit::kRowBytes);
  }

  static TS_DEVICE RowsAt values_of(const ForwardParams& params, const RowsAt& at, int sequence) {
    const int rows = params.quantized.value_rows;
    const int first = eight_bit::piece_number(sequence, at.rows.begin, kShape.keys) * rows;
    return RowsAt{at.batch, {first, at.rows.empty() ? 0 : first + rows}, at.head};
  }

  static TS_DEVICE void fill(Memory&) {}

  static TS_DEVICE WeightRange weight_range() { return Fp8Shifts::range(); }

  TS_DEVICE explicit Fp8Output(Memory& memory) : memory_(memory) {}

  // The quantizer has ordered V's keys to match: see key_at.
  TS_DEVICE void take_weights(const hw::Accumulator<kShape.keys>& weights) {
    TS_UNROLL
    for (int word = 0; word < 4 * kSteps; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights_[word / 4][word % 4] =
          eight_bit::e4m3_codes({weights[i], weights[i + 1], weights[i + 4], weights[i + 5]});
    }
  }

  TS_DEVICE void start(int stage, bool /*first*/) {
    const auto channels = memory_.values[stage].rows_from(0);
    const bool run_has_begun = kSplitsTotals ? tiles_ != 0 : tiles_ % kRunTiles != 0;
    pin();
    hw::wgmma_fence();
    TS_UNROLL
    for (int slice = 0; slice < kParts * kSteps; ++slice) {
      hw::wgmma_fp8<Float8E4M3, Float8E4M3>(run_[slice / kSteps], weights_[slice % kSteps],
                                            channels[slice], run_has_begun || slice % kSteps > 0);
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
      store_total();
      total_factor_ = {1, 1};
      has_total_ = true;
    }
    if (shifted) {
      hw::stamp(hw::Stage::kRescale);
      const RowPair factors = fades && !kSplitsTotals ? RowPair{0, 0} : correction;
      TS_UNROLL
      for (int part = 0; part < kParts; ++part) scale_rows(run_[part], factors);
      total_factor_ = {total_factor_[0] * correction[0], total_factor_[1] * correction[1]};
    }
  }

  // Gives each channel its scale and its mean back.
  TS_DEVICE Output finish(const ForwardParams& params, const ForwardQueue& queue,
                          const RowPair& weight_sums) {
    using Pair = hw::Vector<eight_bit::ChannelScale, 2>;
    const ItemKeys item = queue.keys.load(finished_);
    const std::int64_t slot =
        eight_bit::slot_of(params.results.size, queue.rows.load(finished_++).batch, item.kv_head);
    add_total();
    const eight_bit::ChannelScale* scales =
        params.quantized.value_scales +
        params.quantized.room.entry(slot, item.sequence) * kShape.value_dim + late_lane() % 4 * 2;
    tiles_ = 0;
    has_total_ = false;
    Output output;
    TS_UNROLL
    for (int first = 0; first < Output::kSize; first += 4) {
      const Pair pair = hw::load_constant(reinterpret_cast<const Pair*>(scales + 2 * first));
      TS_UNROLL
      for (int i = first; i < first + 4; ++i) {
        // In place, since the compiler holds the sums for the next product anyway.
        float& sum = run_[i / Part::kSize][i % Part::kSize];
        sum = hw::fma(sum, pair[i % 2].scale, pair[i % 2].mean * weight_sums[row_of_element(i)]);
        output[i] = sum;
      }
    }
    return output;
  }

 private:
  static constexpr int kSteps = kShape.keys / hw::kWgmmaDepthBytes;
  // At the end of a run of equal terms, each still adds its leading three bits or so.
  static constexpr unsigned kRunTiles = 2048 / kShape.keys;
  // A word then holds a bf16 total of each part.
  static constexpr bool kSplitsTotals = kParts == 2;

  [[nodiscard]] TS_DEVICE hw::SharedAddress total_at(int element) const {
    return hw::address_of(memory_.scratch[element / 4][hw::thread_index() - hw::kWarpgroupSize]);
  }

  static TS_DEVICE float total_in(std::uint32_t word, int part) {
    return kSplitsTotals ? hw::unpack<BFloat16>(word)[part] : same_bits<float>(word);
  }

  // Adds the earlier runs to this one.
  TS_DEVICE void add_total() {
    if (!has_total_) return;
    TS_UNROLL
    for (int first = 0; first < Part::kSize; first += 4) {
      const auto words = hw::load_shared<Words>(total_at(first));
      TS_UNROLL
      for (int each = 0; each < 4 * kParts; ++each) {
        const int i = first + each % 4;
        float& sum = run_[each / 4][i];
        sum = hw::fma(total_in(words[i % 4], each / 4), total_factor_[row_of_element(i)], sum);
      }
    }
  }

  TS_DEVICE void store_total() {
    TS_UNROLL
    for (int first = 0; first < Part::kSize; first += 4) {
      Words words;
      TS_UNROLL
      for (int i = first; i < first + 4; ++i) {
        if constexpr (kSplitsTotals) {
          words[i % 4] = hw::pack<BFloat16>(run_[0][i], run_[1][i]);
          run_[0][i] -= total_in(words[i % 4], 0);
          run_[1][i] -= total_in(words[i % 4], 1);
        } else {
          words[i % 4] = same_bits<std::uint32_t>(run_[0][i]);
        }
      }
      hw::store_shared(total_at(first), words);
    }
  }

  Memory& memory_;
  hw::Array<hw::Fragment<std::uint8_t>, kSteps> weights_;
  hw::Array<Part, kParts> run_;
  RowPair total_factor_{};  // the corrections since the total was stored
  bool has_total_ = false;
  unsigned finished_ = 0;  // items
  unsigned tiles_ = 0;     // of this work item, started so far
};

}  // namespace tilesieve::attn::sm90
