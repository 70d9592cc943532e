// One warp finds the direction along which a tile's rounding errors are to cancel: see
// steering.hpp.
#pragma once

#include <cstdint>

#include "attention/lane_reduce.cuh"
#include "attention/quantize/codes.cuh"
#include "attention/quantize/rotation.cuh"
#include "attention/quantize/steering.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn::eight_bit {

template <int kWidth>
class SharedDirection {
 public:
  // For a whole warp.
  template <class Element>
  TS_DEVICE void find(const ForwardProblem& problem, int batch, int kv_head,
                      const mask::Sequence& sequence, int first_key, const ChannelScale* balances) {
    const QuerySample sample(problem.size, kv_head, sequence, first_key);
    const int lane = hw::lane_index();
    hw::Array<Four, kParts> sum;
    float signal = 0;
    float noise = 0;
    TS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const int channel = 4 * (part * kLanes + lane % kLanes);
      hw::Array<Four, 2> halves{};
      if (channel < problem.size.head_dim && !sequence.rows.empty()) {
        TS_UNROLL
        for (int index = 0; index < QuerySample::kSize; ++index) {
          const auto words =
              hw::load_constant(reinterpret_cast<const hw::Vector<std::uint32_t, 2>*>(
                  problem.q.row<Element>(batch, sample.row(index), sample.head(index)) + channel));
          const Four query = unpack_four<Element>(words[0], words[1]);
          TS_UNROLL
          for (int i = 0; i < 4; ++i) halves[index % 2][i] += query[i];
        }
      }
      const auto four = load_four(balances + channel);
      TS_UNROLL
      for (int i = 0; i < 4; ++i) {
        sum[part][i] = (halves[0][i] + halves[1][i]) * four[i].scale;
        const float difference = (halves[0][i] - halves[1][i]) * four[i].scale;
        signal = hw::fma(sum[part][i], sum[part][i], signal);
        noise = hw::fma(difference, difference, noise);
      }
    }
    rotate<kLanes>(sum, lane);
    const float factor = steering_factor(sum_over<kLanes>(signal), sum_over<kLanes>(noise),
                                         largest_magnitude<kLanes>(sum), kWidth);
    if (lane == 0) hw::store_shared(hw::address_of(factor_), factor);
    if (lane >= kLanes) return;
    TS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Four& own = sum[part];
      hw::store_shared(hw::address_of(elements_[part * kLanes + lane]),
                       Four{own[0] * factor, own[1] * factor, own[2] * factor, own[3] * factor});
    }
  }

  [[nodiscard]] TS_DEVICE bool exists() const {
    return hw::load_shared<float>(hw::address_of(factor_)) != 0;
  }

  [[nodiscard]] TS_DEVICE Four from(unsigned channel) const {
    return hw::load_shared<Four>(hw::address_of(elements_[channel / 4]));
  }

 private:
  static constexpr int kLanes = min_of(kWidth / 4, hw::kWarpSize);
  static constexpr int kParts = kWidth / 4 / kLanes;

  hw::Shared<Four> elements_[kWidth / 4];
  hw::Shared<float> factor_;
};

}  // namespace tilesieve::attn::eight_bit
