// scores = Q K^T in int8, for the Hopper forward kernel. The math warps quantize their own queries.
#pragma once

#include <cstdint>
#include <limits>

#include "attention/quantize/codes.cuh"
#include "attention/quantize/rotation.cuh"
#include "attention/sm90/forward/products.cuh"
#include "hw/constant_operand.cuh"

namespace tilesieve::attn::sm90 {

template <class Element, ForwardShape kShape>
class Int8Scores {
 public:
  static_assert(kShape.keys == eight_bit::tile_keys_of(kShape.head_dim));
  // A smaller head dim uses the first bytes of each row.
  using KeyTile = hw::Tile<std::int8_t, kShape.keys, max_of(kShape.head_dim, eight_bit::kRowBytes)>;
  using Scores = hw::Accumulator<kShape.keys>;

  // Both operands of the product that makes kBias.
  using Memory = hw::ConstantOperand;

  // By the whole block, at its start.
  static TS_DEVICE void fill(Memory& roots) { roots.fill(kRoot); }

  TS_DEVICE explicit Int8Scores(const Memory& roots) : roots_(roots) {}

  static RowMap map_keys(const ForwardProblem& problem, const eight_bit::Quantized& quantized) {
    const Extents& size = problem.size;
    return RowMap::of<KeyTile>(
        head_after_head(quantized.keys, size.kv_heads, size.kv_len, quantized.width), size.batch,
        size.kv_len, size.kv_heads, quantized.width);
  }

  // Takes the codes of the warp's rows into registers.
  template <class QueryTile>
  TS_DEVICE void hold_queries(const ForwardParams& params, const ForwardQueue& queue,
                              const QueryTile& tile, int first_row) {
    const eight_bit::ChannelScale* balances = start_item(params, queue);
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      // A lane holds four channels of every 16. Odd rows read neighbouring steps in the other
      // order, which keeps them out of the even rows' banks. After the rotation only a sign is left
      // of that.
      const int lane = late_lane();
      const bool swapped = lane / 4 % 2 != 0;
      const auto query =
          rotated<4>(params, tile, first_row + lane / 4 + 8 * row, balances, lane,
                     [&](int part) { return 16 * (part ^ (swapped ? 2 : 0)) + lane % 4 * 4; });
      row_scale_[row] = query.scale;
      offset_[row] = query.offset;
      TS_UNROLL
      for (int part = 0; part < 2 * kSteps; ++part) {
        queries_[part / 2][part % 2 * 2 + row] = eight_bit::int8_codes(
            query.parts[part], swapped && (part & 2) != 0 ? -query.to_code : query.to_code);
      }
    }
  }

  // Where the output leaves too few registers, the codes replace the warp's rows of the tile. Each
  // half of the warp rounds the rows of its own quads, one at a time.
  template <class QueryTile>
  TS_DEVICE void round_queries_in_place(const ForwardParams& params, const ForwardQueue& queue,
                                        const QueryTile& tile, int first_row) {
    const eight_bit::ChannelScale* balances = start_item(params, queue);
    TS_NO_UNROLL
    for (int turn = 0; turn < 8; ++turn) {
      const int lane = late_lane();
      const int row = first_row + turn / 4 * 8 + lane / 16 * 4 + turn % 4;
      const auto channel_of = [&](int part) { return 64 * part + lane % 16 * 4; };
      const auto query = rotated<16>(params, tile, row, balances, lane, channel_of);
      hw::sync_warp();
      TS_UNROLL
      for (int part = 0; part < query.kParts; ++part) {
        hw::store_shared(codes_in(tile).at(row, channel_of(part)),
                         eight_bit::int8_codes(query.parts[part], query.to_code));
      }
      TS_UNROLL
      for (int own = 0; own < 2; ++own) {
        if (turn != 4 * own + lane / 4 % 4) continue;
        row_scale_[own] = query.scale;
        offset_[own] = query.offset;
      }
    }
    hw::fence_async_shared();
    hw::named_barrier_sync(kFirstBarrier + first_row / kWarpgroupRows, hw::kWarpgroupSize);
  }

  // On the queries in registers.
  TS_DEVICE void start(Scores& /*scores*/, const KeyTile& keys) {
    hw::pin(queries_);
    start_on(queries_, keys);
  }

  // On one warpgroup's queries in shared memory.
  template <class QueryTile>
  TS_DEVICE void start(Scores& /*scores*/, const QueryTile& queries, int group,
                       const KeyTile& keys) {
    start_on(codes_in(queries).rows_from(group * kWarpgroupRows), keys);
  }

  TS_DEVICE void prepare(int first_key) {
    key_scale_ = hw::load_constant(key_scales_ + static_cast<unsigned>(first_key) / kShape.keys);
  }

  TS_DEVICE void take(Scores& scores) {
    hw::pin(sums_);
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) scores[i] = same_bits<float>(sums_[i]);
  }

  // The scales and the bias cost nothing: they ride on the multiply-add before the exponential.
  // That rounds the bias to less than one unit of the sum.
  [[nodiscard]] TS_DEVICE Exponent exponent(const ForwardParams& /*params*/) const {
    const RowPair factor = factors();
    return {factor,
            {hw::fma(factor[0], -kBias, offset_[0]), hw::fma(factor[1], -kBias, offset_[1])}};
  }

  // A step that may move the shifts takes the bias off exactly, since its factors may be huge.
  TS_DEVICE Exponent finish(const ForwardParams& params, Scores& scores) const {
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) scores[i] -= kBias;
    const RowPair factor = factors();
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
  static constexpr int kFirstBarrier = 1 + kShape.math_groups;  // after PingPong's
  // The integer sums are added to the bits of this float, whose unit in the last place is 1. They
  // then read as floats, and need no conversion.
  static constexpr float kRoot = 888;
  static constexpr float kBias = kProductDepth * kRoot * kRoot;
  static constexpr float kLargestSum =
      kShape.head_dim * eight_bit::kLargestInt8 * eight_bit::kLargestInt8;
  static_assert(kBias - kLargestSum >= 0x1p23F && kBias + kLargestSum < 0x1p24F);

  // A lane's share of a row of Q, ready to be rounded with a scale of its own.
  template <int kLanes>
  struct Query {
    static constexpr int kParts = kShape.head_dim / 4 / kLanes;

    hw::Array<eight_bit::Four, kParts> parts;
    float to_code;
    float scale;   // from its product with a key's codes to an exponent, but for the key's scale
    float offset;  // its product with K's mean, which the keys have lost
  };

  template <class Queries>
  TS_DEVICE void start_on(const Queries& queries, const KeyTile& keys) {
    hw::wgmma_fence();
    hw::wgmma_as_bits(sums_, roots_.operand(), roots_.operand());
    // Survives "skip wgmma_fence": only wgmma has touched the sums, but PTX asks for one where
    // shapes differ.
    hw::start_product<kSteps>(sums_, queries, keys.rows_from(0), true);
  }

  [[nodiscard]] TS_DEVICE RowPair factors() const {
    return {hw::fma(row_scale_[0], key_scale_, kLeastFactor),
            hw::fma(row_scale_[1], key_scale_, kLeastFactor)};
  }

  template <class QueryTile>
  static TS_DEVICE const auto& codes_in(const QueryTile& tile) {
    return reinterpret_cast<const hw::Tile<std::int8_t, QueryTile::kRows, kShape.head_dim>&>(tile);
  }

  // Returns the balances of the item's sequence.
  TS_DEVICE const eight_bit::ChannelScale* start_item(const ForwardParams& params,
                                                      const ForwardQueue& queue) {
    const eight_bit::Quantized& quantized = params.quantized;
    const ItemKeys item = queue.keys.load(started_);
    const std::int64_t slot =
        eight_bit::slot_of(params.results.size, queue.rows.load(started_++).batch, item.kv_head);
    // An item with no keys has one step, at the key past the last.
    const int first_tile = item.sequence < quantized.room.sequences
                               ? item.sequence
                               : quantized.tiles - quantized.room.kv_len / kShape.keys;
    key_scales_ = quantized.key_scales_of(slot) + first_tile;
    return quantized.balances + quantized.room.entry(slot, item.sequence) * kShape.head_dim;
  }

  // Balances and rotates a row, of which the lane takes four channels from each channel_of(part).
  template <int kLanes, class QueryTile, class ChannelOf>
  static TS_DEVICE Query<kLanes> rotated(const ForwardParams& params, const QueryTile& tile,
                                         int row, const eight_bit::ChannelScale* balances, int lane,
                                         ChannelOf channel_of) {
    Query<kLanes> query;
    float with_mean = 0;
    TS_UNROLL
    for (int part = 0; part < query.kParts; ++part) {
      const auto words =
          hw::load_shared<hw::Vector<std::uint32_t, 2>>(tile.at(row, channel_of(part)));
      const auto four = eight_bit::load_four(balances + channel_of(part));
      query.parts[part] = eight_bit::unpack_four<Element>(words[0], words[1]);
      TS_UNROLL
      for (int i = 0; i < 4; ++i) {
        with_mean = hw::fma(query.parts[part][i], four[i].mean, with_mean);
        query.parts[part][i] *= four[i].scale;
      }
    }
    eight_bit::rotate<kLanes>(query.parts, lane);
    const float scale = eight_bit::scale_for(eight_bit::largest_magnitude<kLanes>(query.parts),
                                             eight_bit::kLargestInt8);
    const float to_unit = params.scale.capped ? params.scale.to_tanh : params.scale.to_exponent;
    query.to_code = hw::reciprocal(scale);
    query.scale = scale * to_unit * (1.F / kShape.head_dim);
    query.offset = sum_over<kLanes>(with_mean) * to_unit;
    return query;
  }

  const Memory& roots_;
  hw::Array<hw::Fragment<std::int8_t>, kSteps> queries_;
  hw::Accumulator<kShape.keys, int> sums_;
  const float* key_scales_ = nullptr;
  unsigned started_ = 0;  // items
  float key_scale_ = 0;
  RowPair row_scale_{};
  RowPair offset_{};
};

}  // namespace tilesieve::attn::sm90
