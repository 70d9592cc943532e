// The epilogue of kernels whose accumulators have channels for rows. The sums pass through shared
// memory, which turns them around and brings gate and up together.
#pragma once

#include "gemm/common/store_quads.cuh"
#include "gemm/common/tile_factors.cuh"

namespace tilesieve::gemm {

template <int kTokens, int kChannels>
class StagedTile {
  static constexpr int kPitch = kChannels + 4;  // spreads an accumulator over all banks

 public:
  static constexpr int kBytes = kTokens * kPitch * sizeof(float);
  using Factors = TileFactors<kTokens, kChannels>;

  // `room` is shared memory that nothing needs any more.
  template <class Room>
  TS_DEVICE explicit StagedTile(const Room& room) : start_(hw::address_of(room)) {
    static_assert(kBytes <= sizeof(Room));
  }

  [[nodiscard]] TS_DEVICE hw::SharedAddress at(int token, int channel) const {
    return start_ + (token * kPitch + channel) * static_cast<int>(sizeof(float));
  }

  // A warp's sums of 16 channels.
  template <int kColumns>
  TS_DEVICE void stage(const hw::Accumulator<kColumns>& sums, int token, int channel) const {
    const int lane = hw::lane_index();
    const hw::SharedAddress first = at(token + lane % 4 * 2, channel + lane / 4);
    TS_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      hw::store_shared(first + ((i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8) * 4, sums[i]);
    }
  }

  // `threads` share the tile. Each keeps to four channels, and takes kRows tokens at a time so that
  // their latencies overlap. total(tokens, channel) returns their sums as Quads.
  template <int kRows, class Total>
  static TS_DEVICE void store(const ProductParams& params, const Factors& factors, const Work& work,
                              unsigned thread, unsigned threads, Total total) {
    constexpr int kHalf = kChannels / 2;
    constexpr int kQuads = kChannels / 4;  // in a row
    const Problem& problem = params.problem;
    const int gated = problem.gated ? 1 : 0;
    const auto channel = static_cast<int>(4 * (thread & ((kQuads >> gated) - 1)));
    const float inverse_out_scale = factors.inverse_out_scale.template load<1>(0)[0];
    Rows tokens{static_cast<int>((thread << gated) / kQuads),
                static_cast<int>((threads << gated) / kQuads),
                min_of(kTokens, work.token_end - work.token)};
    TS_NO_UNROLL
    for (; tokens.has(0); tokens.first = tokens[kRows]) {
      Quads<kRows> y = total(tokens, channel);
      scale<kRows>(y, factors, tokens, channel);
      activate(y, problem.activation, params.smooth_gate);
      if (problem.gated) {
        Quads<kRows> up = total(tokens, kHalf + channel);
        scale<kRows>(up, factors, tokens, kHalf + channel);
        TS_UNROLL
        for (int i = 0; i < 4 * kRows; ++i) y[i] *= up[i];
      }
      store_quads<kRows>(params, work.batch,
                         {work.token + tokens.first, tokens.stride, work.token + tokens.end},
                         work.channel + channel, y, inverse_out_scale);
    }
  }

  // The same where the product `is_plain`, in a fraction of the instructions.
  template <int kRows, class Total>
  static TS_DEVICE void store_plain(const ProductParams& params, const Factors& factors,
                                    const Work& work, unsigned thread, unsigned threads,
                                    Total total) {
    constexpr int kQuads = kChannels / 4;
    const Matrix& out = params.problem.out;
    const auto channel = static_cast<int>(4 * (thread % kQuads));
    if (work.channel + channel >= params.problem.n) return;
    Rows tokens{static_cast<int>(thread / kQuads), static_cast<int>(threads / kQuads),
                min_of(kTokens, work.token_end - work.token)};
    auto* row = static_cast<std::uint16_t*>(out.data) +
                out.index(work.batch, work.token + tokens.first, 0) + work.channel + channel;
    TS_NO_UNROLL
    for (; tokens.has(0); tokens.first = tokens[kRows]) {
      Quads<kRows> y = total(tokens, channel);
      scale<kRows>(y, factors, tokens, channel);
      TS_UNROLL
      for (int i = 0; i < kRows; ++i, row += tokens.stride * out.row_stride) {
        hw::store_global_if(
            tokens.has(i), row,
            hw::Vector<std::uint32_t, 2>{pack_16_bits(out.dtype, y[4 * i], y[4 * i + 1]),
                                         pack_16_bits(out.dtype, y[4 * i + 2], y[4 * i + 3])});
      }
    }
  }

 private:
  // Rounded just as in the wide kernel, which `batch_invariant` relies on.
  template <int kRows>
  static TS_DEVICE void scale(Quads<kRows>& y, const Factors& factors, Rows tokens, int channel) {
    const Quad scales = factors.channel_scales.template load<4>(channel);
    const Quad biases = factors.biases.template load<4>(channel);
    TS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float token_scale =
          factors.token_scales.template load<1>(min_of(tokens[row], kTokens - 1))[0];
      TS_UNROLL
      for (int i = 0; i < 4; ++i) {
        y[4 * row + i] = hw::fma(y[4 * row + i] * token_scale, scales[i], biases[i]);
      }
    }
  }

  hw::SharedAddress start_;
};

}  // namespace tilesieve::gemm
