#include "attention/quantize/cpu_rounding.hpp"

#include <algorithm>
#include <cmath>

#include "core/float8.hpp"

namespace tilesieve::attn::eight_bit {
namespace {

using cpu::kLanes;

constexpr std::int64_t kChannelsPerSlot = std::int64_t{2} * kMaxChannels;

// Sums with 1.5 * 2^23 are whole numbers. Unlike std::nearbyint, this vectorises.
float as_int8(float number, float scale) {
  return (std::clamp(number / scale, -kLargestInt8, kLargestInt8) + 0x1.8p23F - 0x1.8p23F) * scale;
}

float as_e4m3(float number, float scale) {
  return to_float(to_float8<Float8E4M3>(number / scale)) * scale;
}

// Calls visit(key, channel, element) for every key that some row sees.
template <class Visit>
void for_each_seen(const cpu::Heads& heads, const mask::Plan& plan, const cpu::HeadView& tensor,
                   int kv_head, Visit visit) {
  cpu::Rows buffer;
  for (int key = 0; key < plan.kv_len; ++key) {
    if (!is_seen(plan, heads.problem.size, heads.batch, kv_head, key)) continue;
    const cpu::Matrix row = tensor.read({key, key + 1}, buffer);
    for (int c = 0; c < row.columns; ++c) visit(key, c, row.data[c]);
  }
}

std::array<ChannelSummary, kMaxChannels> summarise(const cpu::Heads& heads, const mask::Plan& plan,
                                                   const cpu::HeadView& tensor, int kv_head) {
  std::array<ChannelSummary, kMaxChannels> summaries;
  for_each_seen(heads, plan, tensor, kv_head,
                [&](int /*key*/, int c, float element) { summaries[c].add(element); });
  return summaries;
}

}  // namespace

std::size_t CpuScales::workspace_bytes(const Extents& size) {
  return (kChannelsPerSlot * sizeof(ChannelScale) +
          ceil_div(size.kv_len, kTileKeys) * sizeof(float)) *
         size.batch * size.kv_heads;
}

CpuScales::CpuScales(const ForwardProblem& problem, const mask::Plan& plan, void* workspace)
    : tiles_(ceil_div(problem.size.kv_len, kTileKeys)),
      channels_(static_cast<ChannelScale*>(workspace)) {
  const int kv_heads = problem.size.kv_heads;
  const int slots = problem.size.batch * kv_heads;
  key_scales_ = reinterpret_cast<float*>(channels_ + slots * kChannelsPerSlot);
  const cpu::TileMath& math = cpu::chosen_tile_math();
#pragma omp parallel for if (slots > 1)
  for (int slot = 0; slot < slots; ++slot) {
    measure({math, problem, slot / kv_heads}, plan, slot % kv_heads);
  }
}

void CpuScales::measure(const cpu::Heads& heads, const mask::Plan& plan, int kv_head) const {
  const ForwardProblem& problem = heads.problem;
  const std::int64_t slot = slot_of(problem.size, heads.batch, kv_head);
  ChannelScale* const channels = channels_ + slot * kChannelsPerSlot;
  const cpu::HeadView keys = heads.like_keys(problem.k, kv_head);
  std::ranges::transform(
      summarise(heads, plan, keys, kv_head), channels,
      [](const ChannelSummary& summary) { return ChannelScale{summary.mean(), 1}; });
  if (problem.precision == Precision::kInt8Fp8) {
    std::ranges::transform(summarise(heads, plan, heads.like_values(problem.v, kv_head), kv_head),
                           channels + kMaxChannels, &ChannelSummary::scale);
  }

  float* const tiles = key_scales_ + slot * tiles_;
  std::fill_n(tiles, tiles_, 0.F);
  for_each_seen(heads, plan, keys, kv_head, [&](int key, int c, float element) {
    float& largest = tiles[key / kTileKeys];
    largest = std::max(largest, std::abs(element - channels[c].mean));
  });
  for (int tile = 0; tile < tiles_; ++tile) tiles[tile] = scale_for(tiles[tile], kLargestInt8);
}

CpuRounding::CpuRounding(const CpuScales& scales, const ForwardProblem& problem,
                         const cpu::Item& item)
    : size_(problem.size), rounds_values_(problem.precision == Precision::kInt8Fp8) {
  const std::int64_t slot = slot_of(size_, item.batch, item.head / size_.group_size());
  key_channels_ = scales.channels_ + slot * kChannelsPerSlot;
  value_channels_ = key_channels_ + kMaxChannels;
  key_scales_ = scales.key_scales_ + slot * scales.tiles_;
}

void CpuRounding::round_queries(int block, cpu::Panel& queries) {
  for (int row = 0; row < kLanes; ++row) {
    float largest = 0;
    float offset = 0;
    for (int c = 0; c < size_.head_dim; ++c) {
      largest = std::max(largest, std::abs(queries[c].lane[row]));
      offset += queries[c].lane[row] * key_channels_[c].mean;
    }
    offsets_[block].lane[row] = offset;
    const float scale = scale_for(largest, kLargestInt8);
    for (int c = 0; c < size_.head_dim; ++c) {
      queries[c].lane[row] = as_int8(queries[c].lane[row], scale);
    }
  }
}

void CpuRounding::round_keys_and_values(mask::Range keys, std::array<cpu::Rows, 2>& buffers) const {
  const float key_scale = key_scales_[keys.begin / kTileKeys];
  float* element = buffers[0].data();
  for (int key = 0; key < keys.size(); ++key) {
    for (int c = 0; c < size_.head_dim; ++c, ++element) {
      *element = as_int8(*element - key_channels_[c].mean, key_scale);
    }
  }
  if (!rounds_values_) return;
  element = buffers[1].data();
  for (int key = 0; key < keys.size(); ++key) {
    for (int c = 0; c < size_.value_dim; ++c, ++element) {
      *element = as_e4m3(*element - value_channels_[c].mean, value_channels_[c].scale);
    }
  }
}

void CpuRounding::restore_key_means(int block, const cpu::TileMask& mask,
                                    cpu::Line* products) const {
  for (int line = 0; line < mask.lines; ++line) {
    for (int row = 0; row < mask.lanes; ++row)
      products[line].lane[row] += offsets_[block].lane[row];
  }
}

void CpuRounding::round_weights(const cpu::TileMask& mask, cpu::Line* weights) const {
  if (!rounds_values_) return;
  for (int line = 0; line < mask.lines; ++line) {
    for (int row = 0; row < mask.lanes; ++row) {
      weights[line].lane[row] = as_e4m3(weights[line].lane[row], 1.F / (1 << kWeightLift));
    }
  }
}

void CpuRounding::restore_value_means(const cpu::Line& weight_sums, cpu::Panel& output) const {
  if (!rounds_values_) return;
  for (int c = 0; c < size_.value_dim; ++c) {
    for (int row = 0; row < kLanes; ++row) {
      output[c].lane[row] += value_channels_[c].mean * weight_sums.lane[row];
    }
  }
}

}  // namespace tilesieve::attn::eight_bit
