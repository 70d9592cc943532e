// A tile's scales and biases as plain floats in shared memory, whatever their dtype, strides and
// broadcasts were. Rows past the end of a matrix repeat its last one.
#pragma once

#include "gemm/common/numbers.cuh"
#include "gemm/common/params.cuh"
#include "hw/hw.cuh"

namespace tilesieve::gemm {

template <int kCount>
class alignas(16) Floats {
 public:
  [[nodiscard]] TS_DEVICE hw::SharedAddress at(int index) const {
    return hw::address_of(storage_) + index * static_cast<int>(sizeof(float));
  }

  template <int kWidth>
  [[nodiscard]] TS_DEVICE hw::Vector<float, kWidth> load(int index, hw::Site site = {}) const {
    return hw::load_shared<hw::Vector<float, kWidth>>(at(index), site);
  }

 private:
  hw::Shared<hw::Array<float, kCount>> storage_;
};

// A row of b or of up.
struct Channel {
  const Operand& weights;
  int row;
};

// The row may lie past the end.
template <int kChannels>
TS_DEVICE Channel channel_at(const Problem& problem, const Work& work, int row_in_tile) {
  const bool is_up = problem.gated && row_in_tile >= kChannels / 2;
  return {is_up ? problem.up : problem.b, work.channel + row_in_tile - (is_up ? kChannels / 2 : 0)};
}

// What the epilogue needs.
template <int kTokens, int kChannels>
struct TileFactors {
  Floats<kTokens> token_scales;
  Floats<kChannels> channel_scales;
  Floats<kChannels> biases;
  Floats<1> inverse_out_scale;

  TS_DEVICE void fill(const Problem& problem, const Work& work, int thread, int threads) {
    const Numbers& token_scale = problem.a.factors.row_scale;
    TS_NO_UNROLL
    for (int row = thread; row < max_of(kTokens, kChannels); row += threads) {
      const Channel channel = channel_at<kChannels>(problem, work, row % kChannels);
      const Numbers& scale = channel.weights.factors.row_scale;
      const Numbers& bias = channel.weights.factors.bias;
      const int m = min_of(work.token + row, work.token_end - 1);
      const int n = min_of(channel.row, problem.n - 1);
      const auto token_bits = fetch_bits(token_scale, token_scale.index(work.batch, m));
      const auto scale_bits = fetch_bits(scale, scale.index(work.batch, n));
      const auto bias_bits = fetch_bits(bias, bias.index(work.batch, n));
      if (row < kTokens) hw::store_shared(token_scales.at(row), decode(token_scale, token_bits));
      if (row < kChannels) {
        hw::store_shared(channel_scales.at(row), decode(scale, scale_bits));
        hw::store_shared(biases.at(row), decode(bias, bias_bits));
      }
    }
    if (thread == threads - 1) {
      hw::store_shared(inverse_out_scale.at(0), hw::reciprocal(load_number(problem.out_scale, 0)));
    }
  }
};

}  // namespace tilesieve::gemm
