// scores = Q K^T in int8, for the Hopper forward kernel. The math warps quantize their own queries.
#pragma once

#include <cstdint>
#include <limits>

#include "attention/quantize/codes.cuh"
#include "attention/sm90/forward/products.cuh"

namespace tilesieve::attn::sm90 {

template <class Element, ForwardShape kShape>
class Int8Scores {
 public:
  static_assert(kShape.keys == eight_bit::kTileKeys && kShape.queries_in_registers);
  // A tile's rows are 128 bytes, of which a smaller head dim uses the first.
  using KeyTile = hw::Tile<std::int8_t, kShape.keys, eight_bit::kMaxChannels>;
  using Scores = hw::Accumulator<kShape.keys>;

  static hw::TensorMap map_keys(const ForwardProblem& problem,
                                const eight_bit::Quantized& quantized) {
    const Extents& size = problem.size;
    return map_operand<KeyTile>(
        head_after_head(quantized.keys, size.kv_heads, size.kv_len, quantized.key_stride),
        size.batch, size.kv_len, size.kv_heads, size.head_dim);
  }

  // Rounds each row with a scale of its own. Its product with K's mean, which the keys have lost,
  // is taken before the rounding.
  template <class QueryTile>
  TS_DEVICE void hold_queries(const ForwardParams& params, const ForwardStep& step,
                              const QueryTile& tile, int first_row) {
    // A lane holds four channels of every 16. Odd rows read neighbouring steps in the other order,
    // which keeps them out of the even rows' banks.
    const int lane = late_lane();
    const bool swapped = lane / 4 % 2 != 0;
    const auto channel_of = [&](int part) {
      return 16 * (part ^ (swapped ? 2 : 0)) + lane % 4 * 4;
    };
    const std::int64_t slot = eight_bit::slot_of(params.size, step.batch, step.kv_head);
    const float* means = params.quantized.key_means + slot * eight_bit::kMaxChannels;
    key_scales_ = params.quantized.key_scales + slot * params.quantized.tiles;
    last_tile_ = params.quantized.tiles - 1;

    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      hw::Array<eight_bit::Four, 2 * kSteps> parts;
      float largest = 0;
      float with_mean = 0;
      TS_UNROLL
      for (int part = 0; part < 2 * kSteps; ++part) {
        const auto words = hw::load_shared<hw::Vector<std::uint32_t, 2>>(
            tile.at(first_row + lane / 4 + 8 * row, channel_of(part)));
        const auto mean =
            hw::load_constant(reinterpret_cast<const eight_bit::Four*>(means + channel_of(part)));
        parts[part] = eight_bit::unpack_four<Element>(words[0], words[1]);
        largest = eight_bit::largest_magnitude(largest, parts[part]);
        TS_UNROLL
        for (int i = 0; i < 4; ++i) with_mean = hw::fma(parts[part][i], mean[i], with_mean);
      }
      const float scale = eight_bit::scale_for(quad_max(largest), eight_bit::kLargestInt8);
      const float to_unit = params.scale.capped ? params.scale.to_tanh : params.scale.to_exponent;
      row_scale_[row] = scale * to_unit;
      offset_[row] = quad_sum(with_mean) * to_unit;

      const float factor = hw::reciprocal(scale);
      TS_UNROLL
      for (int part = 0; part < 2 * kSteps; ++part) {
        const std::uint32_t own = eight_bit::int8_codes(parts[part], factor);
        const std::uint32_t other = eight_bit::int8_codes(parts[part ^ 2], factor);
        queries_[part / 2][part % 2 * 2 + row] = swapped ? other : own;
      }
    }
  }

  TS_DEVICE void start(Scores& /*scores*/, const KeyTile& keys, int key_tile) {
    key_scale_ = hw::load_constant(key_scales_ + min_of(key_tile, last_tile_));
    hw::pin(queries_);
    hw::start_product<kSteps>(sums_, queries_, keys.rows_from(0), false);
  }

  TS_DEVICE void pin(Scores& /*scores*/) { hw::pin(sums_); }

  // The scales cost nothing: they ride on the multiply-add before the exponential.
  [[nodiscard]] TS_DEVICE Exponent exponent(const ForwardParams& /*params*/) const {
    return {{hw::max(row_scale_[0] * key_scale_, kLeastFactor),
             hw::max(row_scale_[1] * key_scale_, kLeastFactor)},
            offset_};
  }

  [[nodiscard]] TS_DEVICE float score(const Scores& /*scores*/, int i) const {
    return static_cast<float>(sums_[i]);
  }

  [[nodiscard]] TS_DEVICE RowPair bounds(const Scores& /*scores*/) const {
    const auto largest = largest_bits(sums_);
    return {static_cast<float>(largest[0]), static_cast<float>(largest[1])};
  }

  TS_DEVICE Exponent finish(const ForwardParams& params, Scores& scores) const {
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) scores[i] = score(scores, i);
    const RowPair factor = exponent(params).factor;
    if (!params.scale.capped) return {factor, offset_};
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] =
          hw::tanh(hw::fma(scores[i], factor[row_of_element(i)], offset_[row_of_element(i)]));
    }
    return {{params.scale.to_exponent, params.scale.to_exponent}};
  }

 private:
  static constexpr int kSteps = kShape.head_dim / hw::kWgmmaDepthBytes;
  // A hidden score is -inf, which must not meet a factor that has underflowed to 0.
  static constexpr float kLeastFactor = std::numeric_limits<float>::min();

  hw::Array<hw::Fragment<std::int8_t>, kSteps> queries_;
  hw::Accumulator<kShape.keys, int> sums_;
  const float* key_scales_ = nullptr;
  int last_tile_ = 0;
  float key_scale_ = 0;
  RowPair row_scale_{};
  RowPair offset_{};
};

}  // namespace tilesieve::attn::sm90
