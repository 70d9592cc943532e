// The 8-bit modes on the CPU: operands are rounded as the GPU rounds them, tile by tile, and then
// multiplied in fp32. It shows what a mode does to a model's accuracy, and is no faster.
#pragma once

#include <cstddef>

#include "attention/cpu/tiles.hpp"
#include "attention/quantize/format.hpp"
#include "attention/quantize/room.hpp"

namespace tilesieve::attn::eight_bit {

// The means and scales of all sequences of a call, kept in its workspace.
class CpuScales {
 public:
  static std::size_t workspace_bytes(const ForwardProblem& problem);

  CpuScales(const ForwardProblem& problem, const mask::Plan& plan, void* workspace);

 private:
  friend class CpuRounding;

  // Of one sequence.
  struct Channels {
    ChannelScale* balances;
    ChannelScale* values;
  };

  [[nodiscard]] Channels channels_of(std::int64_t slot, int sequence) const;
  [[nodiscard]] float* key_scales_of(std::int64_t slot) const;
  void measure(const cpu::Heads& heads, const SlotSequences& sequences, int kv_head,
               int index) const;

  Room room_;
  int width_;
  ChannelScale* channels_;  // [Room::entry, 2, width]
  float* key_scales_;       // [slots, tiles], by piece_number
};

// The steps that the 8-bit modes add to the CPU's forward pass, for one item.
class CpuRounding {
 public:
  CpuRounding(const CpuScales& scales, const cpu::Heads& heads, const mask::Plan& plan,
              const cpu::Item& item);

  // `block` counts from the item's first.
  void round_queries(int block, cpu::Panel& queries);

  // `buffers` holds these keys and their values. Both lose their means.
  void round_keys_and_values(mask::Range keys, std::array<cpu::Rows, 2>& buffers) const;

  void restore_key_means(int block, const cpu::TileMask& mask, cpu::Line* products) const;
  void round_weights(const cpu::TileMask& mask, cpu::Line* weights) const;
  void restore_value_means(int block, const cpu::Line& weight_sums, cpu::Panel& output) const;

 private:
  const CpuScales& scales_;
  const cpu::Heads& heads_;
  const Extents& size_;
  int kv_head_;
  std::int64_t slot_;
  SlotSequences sequences_;
  bool rounds_values_;
  std::array<CpuScales::Channels, cpu::kBlocksPerItem> of_block_{};
  std::array<cpu::Line, cpu::kBlocksPerItem> offsets_{};  // each row's product with K's mean
};

}  // namespace tilesieve::attn::eight_bit
