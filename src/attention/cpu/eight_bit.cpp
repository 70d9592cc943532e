#include "attention/cpu/eight_bit.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/float8.hpp"

namespace tilesieve::attn::eight_bit {
namespace {

using cpu::kLanes;

using Row = std::array<float, kMaxChannels>;
using Summaries = std::array<ChannelSummary, kMaxChannels>;

// Sums with 1.5 * 2^23 are whole numbers. Unlike std::nearbyint, this vectorises.
float as_int8(float number, float scale) {
  return (std::clamp(number / scale, -kLargestInt8, kLargestInt8) + 0x1.8p23F - 0x1.8p23F) * scale;
}

float as_e4m3(float number, float scale) {
  return to_float(to_float8<Float8E4M3>(number / scale)) * scale;
}

// By the Hadamard matrix, which grows a product of two rows by `width`.
void rotate(Row& row, int width) {
  for (int bit = 1; bit < width; bit *= 2) {
    for (int first = 0; first < width; first += 2 * bit) {
      for (int low = first; low < first + bit; ++low) {
        const float sum = row[low] + row[low + bit];
        row[low + bit] = row[low] - row[low + bit];
        row[low] = sum;
      }
    }
  }
}

Row rotated_key(const float* key, const Extents& size, const ChannelScale* balances) {
  Row row{};
  for (int c = 0; c < size.head_dim; ++c) row[c] = (key[c] - balances[c].mean) / balances[c].scale;
  rotate(row, rotated_width(size));
  return row;
}

// Rounds a rotated row, and turns it back. The product of two such rows is that of their codes, but
// for the two errors' own product in the padding.
void round_and_turn_back(Row& row, int width, float scale) {
  for (int c = 0; c < width; ++c) row[c] = as_int8(row[c], scale) / static_cast<float>(width);
  rotate(row, width);
}

float largest_magnitude(float so_far, const Row& row) {
  for (const float element : row) so_far = std::max(so_far, std::abs(element));
  return so_far;
}

int tile_of(int key, int index, const mask::Sequence& sequence) {
  return piece_number(index, key - (key - sequence.keys.begin) % kTileKeys, kTileKeys);
}

}  // namespace

std::size_t CpuScales::workspace_bytes(const ForwardProblem& problem) {
  const Room room = Room::of(problem);
  return (room.entry(1, 0) * sizeof(Channels) + room.pieces(kTileKeys) * sizeof(float)) *
         problem.size.batch * problem.size.kv_heads;
}

CpuScales::CpuScales(const ForwardProblem& problem, const mask::Plan& plan, void* workspace)
    : room_(Room::of(problem)), channels_(static_cast<Channels*>(workspace)) {
  const int kv_heads = problem.size.kv_heads;
  const int slots = problem.size.batch * kv_heads;
  key_scales_ = reinterpret_cast<float*>(channels_ + room_.entry(slots, 0));
  const cpu::TileMath& math = cpu::chosen_tile_math();
#pragma omp parallel for if (slots > 1)
  for (int slot = 0; slot < slots; ++slot) {
    const SlotSequences sequences(plan, problem.size, slot / kv_heads, slot % kv_heads);
    for (int index = 0; index < sequences.count(); ++index) {
      measure({math, problem, slot / kv_heads}, sequences, slot % kv_heads, index);
    }
    channels_[room_.entry(slot, room_.sequences)] = {};
  }
}

void CpuScales::measure(const cpu::Heads& heads, const SlotSequences& sequences, int kv_head,
                        int index) const {
  const ForwardProblem& problem = heads.problem;
  const Extents& size = problem.size;
  const mask::Sequence sequence = sequences[index];
  Row one_row;
  cpu::Rows buffer = one_row;
  const auto for_each_seen = [&](const cpu::HeadView& tensor, auto visit) {
    for (int key = sequence.keys.begin; key < sequence.keys.end; ++key) {
      if (sequences.is_seen(sequence, key)) visit(key, tensor.read({key, key + 1}, buffer));
    }
  };
  const auto summarise = [&](const cpu::HeadView& tensor) {
    Summaries summaries;
    for_each_seen(tensor, [&](int /*key*/, const cpu::Matrix& row) {
      for (int c = 0; c < row.columns; ++c) summaries[c].add(row.data[c]);
    });
    return summaries;
  };

  Summaries queries;
  for (int head = kv_head * size.group_size(); head < (kv_head + 1) * size.group_size(); ++head) {
    for (int row = sequence.rows.begin; row < sequence.rows.end; ++row) {
      const float* query = heads.like_keys(problem.q, head).read({row, row + 1}, buffer).data;
      for (int c = 0; c < size.head_dim; ++c) queries[c].add_query(query[c]);
    }
  }
  const std::int64_t slot = slot_of(size, heads.batch, kv_head);
  Channels& channels = channels_[room_.entry(slot, index)];
  const cpu::HeadView keys = heads.like_keys(problem.k, kv_head);
  std::ranges::transform(queries, summarise(keys), channels.balances.begin(), balance);
  if (problem.precision == Precision::kInt8Fp8) {
    std::ranges::transform(summarise(heads.like_values(problem.v, kv_head)),
                           channels.values.begin(), &ChannelSummary::scale);
  }

  float* const tiles = key_scales_ + slot * room_.pieces(kTileKeys);
  const std::span own(tiles + tile_of(sequence.keys.begin, index, sequence),
                      ceil_div(sequence.keys.size(), kTileKeys));
  std::ranges::fill(own, 0.F);
  for_each_seen(keys, [&](int key, const cpu::Matrix& row) {
    float& largest = tiles[tile_of(key, index, sequence)];
    largest = largest_magnitude(largest, rotated_key(row.data, size, channels.balances.data()));
  });
  for (float& tile : own) tile = scale_for(tile, kLargestInt8);
}

CpuRounding::CpuRounding(const CpuScales& scales, const ForwardProblem& problem,
                         const mask::Plan& plan, const cpu::Item& item)
    : size_(problem.size),
      sequences_(plan, size_, item.batch, item.head / size_.group_size()),
      rounds_values_(problem.precision == Precision::kInt8Fp8) {
  const Room& room = scales.room_;
  const std::int64_t slot = slot_of(size_, item.batch, item.head / size_.group_size());
  channels_ = scales.channels_ + room.entry(slot, 0);
  key_scales_ = scales.key_scales_ + slot * room.pieces(kTileKeys);
  for (int block = 0; block < item.blocks.size(); ++block) {
    const mask::Range tiles = plan.row_block(item.slice, item.blocks.begin + block).key_tiles.hull;
    of_block_[block] = channels_ + (tiles.empty() ? room.sequences
                                                  : plan.sequence_of_tile(item.slice, tiles.begin));
  }
}

void CpuRounding::round_queries(int block, cpu::Panel& queries) {
  const auto& balances = of_block_[block]->balances;
  const int width = rotated_width(size_);
  for (int row = 0; row < kLanes; ++row) {
    Row query{};
    float offset = 0;
    for (int c = 0; c < size_.head_dim; ++c) {
      query[c] = queries[c].lane[row] * balances[c].scale;
      offset += queries[c].lane[row] * balances[c].mean;
    }
    offsets_[block].lane[row] = offset;
    rotate(query, width);
    round_and_turn_back(query, width, scale_for(largest_magnitude(0, query), kLargestInt8));
    for (int c = 0; c < size_.head_dim; ++c) queries[c].lane[row] = query[c];
  }
}

void CpuRounding::round_keys_and_values(mask::Range keys, std::array<cpu::Rows, 2>& buffers) const {
  const int index = sequences_.at_key(keys.begin);
  const CpuScales::Channels& channels = channels_[index];
  const float key_scale = key_scales_[tile_of(keys.begin, index, sequences_[index])];
  float* element = buffers[0].data();
  for (int key = 0; key < keys.size(); ++key) {
    Row row = rotated_key(element, size_, channels.balances.data());
    round_and_turn_back(row, rotated_width(size_), key_scale);
    element = std::copy_n(row.begin(), size_.head_dim, element);
  }
  if (!rounds_values_) return;
  element = buffers[1].data();
  for (int key = 0; key < keys.size(); ++key) {
    for (int c = 0; c < size_.value_dim; ++c, ++element) {
      *element = as_e4m3(*element - channels.values[c].mean, channels.values[c].scale);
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
  for (int row = 0; row < mask.lanes; ++row) {
    float largest = 0;
    for (int line = 0; line < mask.lines; ++line)
      largest = std::max(largest, weights[line].lane[row]);
    const float scale = scale_for(largest, kLargestE4M3);
    for (int line = 0; line < mask.lines; ++line) {
      weights[line].lane[row] = as_e4m3(weights[line].lane[row], scale);
    }
  }
}

void CpuRounding::restore_value_means(int block, const cpu::Line& weight_sums,
                                      cpu::Panel& output) const {
  if (!rounds_values_) return;
  for (int c = 0; c < size_.value_dim; ++c) {
    for (int row = 0; row < kLanes; ++row) {
      output[c].lane[row] += of_block_[block]->values[c].mean * weight_sums.lane[row];
    }
  }
}

}  // namespace tilesieve::attn::eight_bit
