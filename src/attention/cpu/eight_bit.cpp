#include "attention/cpu/eight_bit.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

#include "attention/quantize/steering.hpp"
#include "core/float8.hpp"

namespace tilesieve::attn::eight_bit {
namespace {

using cpu::kLanes;

using Row = std::array<float, kMaxChannels>;
using Summaries = std::array<ChannelSummary, kMaxChannels>;

// Unlike std::nearbyint, this vectorises.
float as_int8(float number, float scale) {
  return (std::clamp(number / scale, -kLargestInt8, kLargestInt8) + kWholeNumbers - kWholeNumbers) *
         scale;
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

// The product of two rounded rows that were turned back is that of their codes, but for the two
// errors' own product in the padding.
void turn_back(Row& row, int width) {
  for (int c = 0; c < width; ++c) row[c] /= static_cast<float>(width);
  rotate(row, width);
}

void round_to_nearest(Row& row, int width, float scale) {
  for (int c = 0; c < width; ++c) row[c] = as_int8(row[c], scale);
}

void round_steered(Row& row, int width, float scale, const Row& direction) {
  std::array<float, kChains> drifts{};
  for (int c = 0; c < width; ++c) {
    const float code = steered_code(row[c], direction[c], scale, 1 / scale, drifts[chain_of(c)]);
    row[c] = (code - kWholeNumbers) * scale;
  }
}

float largest_magnitude(float so_far, const Row& row, int width) {
  for (int c = 0; c < width; ++c) so_far = std::max(so_far, std::abs(row[c]));
  return so_far;
}

std::optional<Row> direction_beside(const cpu::Heads& heads, int kv_head,
                                    const mask::Sequence& sequence, int first_key,
                                    const ChannelScale* balances) {
  const Extents& size = heads.problem.size;
  const int width = rotated_width(size);
  const QuerySample sample(size, kv_head, sequence, first_key);
  std::array<Row, 2> halves{};
  Row one_row;
  cpu::Rows buffer = one_row;
  for (int index = 0; index < QuerySample::kSize; ++index) {
    const int row = sample.row(index);
    const float* query =
        heads.like_keys(heads.problem.q, sample.head(index)).read({row, row + 1}, buffer).data;
    for (int c = 0; c < size.head_dim; ++c) halves[index % 2][c] += query[c];
  }
  Row sum{};
  float signal = 0;
  float noise = 0;
  for (int c = 0; c < size.head_dim; ++c) {
    sum[c] = (halves[0][c] + halves[1][c]) * balances[c].scale;
    const float difference = (halves[0][c] - halves[1][c]) * balances[c].scale;
    signal += sum[c] * sum[c];
    noise += difference * difference;
  }
  rotate(sum, width);
  const float factor = steering_factor(signal, noise, largest_magnitude(0, sum, width), width);
  if (factor == 0) return std::nullopt;
  for (float& element : sum) element *= factor;
  return sum;
}

int first_of_tile(int key, const mask::Sequence& sequence, int width) {
  return key - (key - sequence.keys.begin) % tile_keys_of(width);
}

int tile_of(int key, int index, const mask::Sequence& sequence, int width) {
  return piece_number(index, first_of_tile(key, sequence, width), tile_keys_of(width));
}

}  // namespace

std::size_t CpuScales::workspace_bytes(const ForwardProblem& problem) {
  const Room room = Room::of(problem);
  const int width = rotated_width(problem.size);
  return (room.entry(1, 0) * 2 * width * sizeof(ChannelScale) +
          room.pieces(tile_keys_of(width)) * sizeof(float)) *
         problem.size.batch * problem.size.kv_heads;
}

CpuScales::CpuScales(const ForwardProblem& problem, const mask::Plan& plan, void* workspace)
    : room_(Room::of(problem)),
      width_(rotated_width(problem.size)),
      channels_(static_cast<ChannelScale*>(workspace)) {
  const int kv_heads = problem.size.kv_heads;
  const int slots = problem.size.batch * kv_heads;
  key_scales_ = reinterpret_cast<float*>(channels_of(slots, 0).balances);
  const cpu::TileMath& math = cpu::chosen_tile_math();
#pragma omp parallel for if (slots > 1)
  for (int slot = 0; slot < slots; ++slot) {
    const SlotSequences sequences(plan, problem.size, slot / kv_heads, slot % kv_heads);
    for (int index = 0; index < sequences.count(); ++index) {
      measure({math, problem, slot / kv_heads}, sequences, slot % kv_heads, index);
    }
    std::fill_n(channels_of(slot, room_.sequences).balances, 2 * width_, ChannelScale{});
  }
}

CpuScales::Channels CpuScales::channels_of(std::int64_t slot, int sequence) const {
  ChannelScale* const first = channels_ + room_.entry(slot, sequence) * 2 * width_;
  return {first, first + width_};
}

float* CpuScales::key_scales_of(std::int64_t slot) const {
  return key_scales_ + slot * room_.pieces(tile_keys_of(width_));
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
  const Channels channels = channels_of(slot, index);
  const cpu::HeadView keys = heads.like_keys(problem.k, kv_head);
  std::ranges::transform(std::span(queries).first(width_), summarise(keys), channels.balances,
                         balance);
  if (problem.precision == Precision::kInt8Fp8) {
    const Summaries values = summarise(heads.like_values(problem.v, kv_head));
    std::ranges::transform(std::span(values).first(width_), channels.values,
                           &ChannelSummary::scale);
  }

  float* const tiles = key_scales_of(slot);
  const std::span own(tiles + tile_of(sequence.keys.begin, index, sequence, width_),
                      ceil_div(sequence.keys.size(), tile_keys_of(width_)));
  std::ranges::fill(own, 0.F);
  for_each_seen(keys, [&](int key, const cpu::Matrix& row) {
    float& largest = tiles[tile_of(key, index, sequence, width_)];
    largest = largest_magnitude(largest, rotated_key(row.data, size, channels.balances), width_);
  });
  for (float& tile : own) tile = scale_for(tile, kLargestInt8);
}

CpuRounding::CpuRounding(const CpuScales& scales, const cpu::Heads& heads, const mask::Plan& plan,
                         const cpu::Item& item)
    : scales_(scales),
      heads_(heads),
      size_(heads.problem.size),
      kv_head_(item.head / size_.group_size()),
      slot_(slot_of(size_, item.batch, kv_head_)),
      sequences_(plan, size_, item.batch, kv_head_),
      rounds_values_(heads.problem.precision == Precision::kInt8Fp8) {
  for (int block = 0; block < item.blocks.size(); ++block) {
    const mask::Range tiles = plan.row_block(item.slice, item.blocks.begin + block).key_tiles.hull;
    of_block_[block] =
        scales.channels_of(slot_, tiles.empty() ? scales.room_.sequences
                                                : plan.sequence_of_tile(item.slice, tiles.begin));
  }
}

void CpuRounding::round_queries(int block, cpu::Panel& queries) {
  const ChannelScale* balances = of_block_[block].balances;
  const int width = scales_.width_;
  for (int row = 0; row < kLanes; ++row) {
    Row query{};
    float offset = 0;
    for (int c = 0; c < size_.head_dim; ++c) {
      query[c] = queries[c].lane[row] * balances[c].scale;
      offset += queries[c].lane[row] * balances[c].mean;
    }
    offsets_[block].lane[row] = offset;
    rotate(query, width);
    round_to_nearest(query, width, scale_for(largest_magnitude(0, query, width), kLargestInt8));
    turn_back(query, width);
    for (int c = 0; c < size_.head_dim; ++c) queries[c].lane[row] = query[c];
  }
}

void CpuRounding::round_keys_and_values(mask::Range keys, std::array<cpu::Rows, 2>& buffers) const {
  const int index = sequences_.at_key(keys.begin);
  const mask::Sequence sequence = sequences_[index];
  const CpuScales::Channels channels = scales_.channels_of(slot_, index);
  const int width = scales_.width_;
  const float key_scale = scales_.key_scales_of(slot_)[tile_of(keys.begin, index, sequence, width)];
  const std::optional<Row> direction = direction_beside(
      heads_, kv_head_, sequence, first_of_tile(keys.begin, sequence, width), channels.balances);
  float* element = buffers[0].data();
  for (int key = 0; key < keys.size(); ++key) {
    Row row = rotated_key(element, size_, channels.balances);
    if (direction) {
      round_steered(row, width, key_scale, *direction);
    } else {
      round_to_nearest(row, width, key_scale);
    }
    turn_back(row, width);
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
      output[c].lane[row] += of_block_[block].values[c].mean * weight_sums.lane[row];
    }
  }
}

}  // namespace tilesieve::attn::eight_bit
