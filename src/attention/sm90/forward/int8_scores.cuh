// scores = Q K^T in int8, for the Hopper forward kernel. The math warps quantize their own queries.
#pragma once

#include <cstdint>
#include <limits>

#include "attention/quantize/codes.cuh"
#include "attention/quantize/rotation.cuh"
#include "attention/sm90/forward/products.cuh"

namespace tilesieve::attn::sm90 {

template <class Element, ForwardShape kShape>
class Int8Scores {
 public:
  static_assert(kShape.keys == eight_bit::kTileKeys && kShape.queries_in_registers);
  // A tile's rows are 128 bytes, of which a smaller head dim uses the first.
  using KeyTile = hw::Tile<std::int8_t, kShape.keys, eight_bit::kMaxChannels>;
  using Scores = hw::Accumulator<kShape.keys>;

  static RowMap map_keys(const ForwardProblem& problem, const eight_bit::Quantized& quantized) {
    const Extents& size = problem.size;
    return RowMap::of<KeyTile>(
        head_after_head(quantized.keys, size.kv_heads, size.kv_len, quantized.width), size.batch,
        size.kv_len, size.kv_heads, quantized.width);
  }

  // Balances and rotates each row, and rounds it with a scale of its own. Its product with K's
  // mean, which the keys have lost, is taken first.
  template <class QueryTile>
  TS_DEVICE void hold_queries(const ForwardParams& params, const ForwardQueue& queue,
                              const QueryTile& tile, int first_row) {
    const eight_bit::Quantized& quantized = params.quantized;
    const ItemKeys item = queue.keys.load(started_);
    const std::int64_t slot =
        eight_bit::slot_of(params.results.size, queue.rows.load(started_++).batch, item.kv_head);
    const eight_bit::ChannelScale* balances =
        quantized.balances + quantized.room.entry(slot, item.sequence) * eight_bit::kMaxChannels;
    // An item with no keys has one step, at the key past the last.
    const int first_tile = item.sequence < quantized.room.sequences
                               ? item.sequence
                               : quantized.tiles - quantized.room.kv_len / kShape.keys;
    key_scales_ = quantized.key_scales_of(slot) + first_tile;

    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      // A lane holds four channels of every 16. Odd rows read neighbouring steps in the other
      // order, which keeps them out of the even rows' banks. After the rotation only a sign is left
      // of that.
      const int lane = late_lane();
      const bool swapped = lane / 4 % 2 != 0;
      const auto channel_of = [&](int part) {
        return 16 * (part ^ (swapped ? 2 : 0)) + lane % 4 * 4;
      };
      hw::Array<eight_bit::Four, 2 * kSteps> parts;
      float largest = 0;
      float with_mean = 0;
      TS_UNROLL
      for (int part = 0; part < 2 * kSteps; ++part) {
        const auto words = hw::load_shared<hw::Vector<std::uint32_t, 2>>(
            tile.at(first_row + lane / 4 + 8 * row, channel_of(part)));
        const auto four =
            hw::load_constant(reinterpret_cast<const hw::Vector<eight_bit::ChannelScale, 4>*>(
                balances + channel_of(part)));
        parts[part] = eight_bit::unpack_four<Element>(words[0], words[1]);
        TS_UNROLL
        for (int i = 0; i < 4; ++i) {
          with_mean = hw::fma(parts[part][i], four[i].mean, with_mean);
          parts[part][i] *= four[i].scale;
        }
      }
      eight_bit::rotate(parts, lane);
      TS_UNROLL
      for (int part = 0; part < 2 * kSteps; ++part) {
        largest = eight_bit::largest_magnitude(largest, parts[part]);
      }
      const float scale = eight_bit::scale_for(quad_max(largest), eight_bit::kLargestInt8);
      const float to_unit = params.scale.capped ? params.scale.to_tanh : params.scale.to_exponent;
      row_scale_[row] = scale * to_unit * (1.F / kShape.head_dim);
      offset_[row] = quad_sum(with_mean) * to_unit;

      const float factor = hw::reciprocal(scale);
      TS_UNROLL
      for (int part = 0; part < 2 * kSteps; ++part) {
        queries_[part / 2][part % 2 * 2 + row] =
            eight_bit::int8_codes(parts[part], swapped && (part & 2) != 0 ? -factor : factor);
      }
    }
  }

  TS_DEVICE void start(Scores& /*scores*/, const KeyTile& keys, int first_key) {
    key_scale_ = hw::load_constant(key_scales_ + static_cast<unsigned>(first_key) / kShape.keys);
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

  // Exact, also below zero: Fp8Softmax looks for faint tiles.
  [[nodiscard]] TS_DEVICE RowPair bounds(const Scores& /*scores*/) const {
    const auto largest = largest_bits(sums_, INT32_MIN);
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
  unsigned started_ = 0;  // items
  float key_scale_ = 0;
  RowPair row_scale_{};
  RowPair offset_{};
};

}  // namespace tilesieve::attn::sm90
