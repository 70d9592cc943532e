// The 8-bit modes on the CPU: operands are rounded as the GPU rounds them, tile by tile, and then
// multiplied in fp32. It shows what a mode does to a model's accuracy, and is no faster.
#pragma once

#include <cstddef>

#include "attention/cpu/tiles.hpp"
#include "attention/quantize/format.hpp"

namespace tilesieve::attn::eight_bit {

// The means and scales of a whole call, kept in its workspace.
class CpuScales {
 public:
  static std::size_t workspace_bytes(const Extents& size);

  CpuScales(const ForwardProblem& problem, const mask::Plan& plan, void* workspace);

 private:
  friend class CpuRounding;
  void measure(const cpu::Heads& heads, const mask::Plan& plan, int kv_head) const;

  int tiles_;
  ChannelScale* channels_;  // [slots, 2, kMaxChannels]: K's, then V's
  float* key_scales_;       // [slots, tiles]
};

// The steps that the 8-bit modes add to the CPU's forward pass, for one item.
class CpuRounding {
 public:
  CpuRounding(const CpuScales& scales, const ForwardProblem& problem, const cpu::Item& item);

  // `block` counts from the item's first.
  void round_queries(int block, cpu::Panel& queries);

  // `buffers` holds these keys and their values. Both lose their means.
  void round_keys_and_values(mask::Range keys, std::array<cpu::Rows, 2>& buffers) const;

  void restore_key_means(int block, const cpu::TileMask& mask, cpu::Line* products) const;
  void round_weights(const cpu::TileMask& mask, cpu::Line* weights) const;
  void restore_value_means(const cpu::Line& weight_sums, cpu::Panel& output) const;

 private:
  const Extents& size_;
  bool rounds_values_;
  const ChannelScale* key_channels_;
  const ChannelScale* value_channels_;
  const float* key_scales_;
  std::array<cpu::Line, cpu::kBlocksPerItem> offsets_{};  // each row's product with K's mean
};

}  // namespace tilesieve::attn::eight_bit
