#include "attention/cpu/tiles.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "attention/residual.hpp"

namespace tilesieve::attn::cpu {
namespace {

// Swaps ever smaller blocks across the diagonal.
void transpose(std::uint64_t (&bits)[kLanes]) {
  std::uint64_t low_halves = 0xFFFFFFFFU;
  for (int size = kLanes / 2; size > 0; size /= 2, low_halves ^= low_halves << size) {
    for (int top = 0; top < kLanes; top += 2 * size) {
      for (int row = top; row < top + size; ++row) {
        const std::uint64_t differing = (bits[row] >> size ^ bits[row + size]) & low_halves;
        bits[row] ^= differing << size;
        bits[row + size] ^= differing;
      }
    }
  }
}

}  // namespace

Line filled_line(float value) {
  Line line;
  std::ranges::fill(line.lane, value);
  return line;
}

Scoring scoring_of(const ForwardProblem& problem) {
  if (problem.softcap > 0) {
    return {std::clamp(problem.scale / problem.softcap, -FLT_MAX, FLT_MAX), problem.softcap, true};
  }
  if (problem.scale == 0) return {0, 1, false};
  return {std::copysign(1.F, problem.scale), std::abs(problem.scale), false};
}

RowResult finish_row(double max_logit, double sum, double sink) {
  if (sum == 0) return {0, static_cast<float>(sink)};
  const double top = std::max(max_logit, sink);
  const double share = std::exp(max_logit - top);
  const double total = sum * share + std::exp(sink - top);
  return {static_cast<float>(share / total), static_cast<float>(top + std::log(total))};
}

HeadView::HeadView(const TileMath& math, DType dtype, const Operand& operand, int batch, int head,
                   int channels)
    : math_(math), dtype_(dtype), channels_(channels), row_stride_(operand.row_stride) {
  const int element_bytes = dtype == DType::kFloat32 ? 4 : 2;
  row_bytes_ = row_stride_ * element_bytes;
  data_ = static_cast<std::byte*>(operand.data) +
          (batch * operand.batch_stride + head * operand.head_stride) * element_bytes;
}

Matrix HeadView::read(Range rows, Rows& buffer) const {
  math_.widen(dtype_, data_ + rows.begin * row_bytes_, row_stride_, rows.size(), channels_,
              buffer.data());
  return {buffer.data(), rows.size(), channels_, channels_, 1};
}

void HeadView::read_panel(Range rows, Rows& buffer, Panel& panel) const {
  const int count = read(rows, buffer).rows;
  for (int c = 0; c < channels_; ++c) {
    for (int row = 0; row < count; ++row) panel[c].lane[row] = buffer[row * channels_ + c];
    std::fill(panel[c].lane + count, panel[c].lane + kLanes, 0.F);
  }
}

void HeadView::write_panel(Range rows, const Panel& panel, const Line& factor, Rows& buffer) const {
  for (int row = 0; row < rows.size(); ++row) {
    const float row_factor = factor.lane[row];
    for (int c = 0; c < channels_; ++c)
      buffer[row * channels_ + c] = panel[c].lane[row] * row_factor;
  }
  math_.narrow(dtype_, buffer.data(), row_stride_, rows.size(), channels_,
               data_ + rows.begin * row_bytes_);
}

void HeadView::write_residual(Range rows, const Rows& buffer, std::uint8_t* first,
                              std::int64_t stride) const {
  const auto encode =
      dtype_ == DType::kFloat16 ? Residual<Float16>::encode : Residual<BFloat16>::encode;
  for (int row = 0; row < rows.size(); ++row) {
    for (int c = 0; c < channels_; ++c) {
      first[(rows.begin + row) * stride + residual_position(c, channels_)] =
          static_cast<std::uint8_t>(encode(buffer[row * channels_ + c]) >> 16);
    }
  }
}

bool mask_live_tile(const Plan& plan, int slice, int row_block, int key_tile, InLanes in_lanes,
                    TileMask& mask) {
  const mask::RowBlock block = plan.row_block(slice, row_block);
  if (!block.key_tiles.hull.contains(key_tile)) return false;
  const Range rows = block.rows;
  const mask::TileClass tile_class = plan.classify(slice, block, key_tile);
  if (tile_class == mask::TileClass::kEmpty) return false;

  const Range keys = plan.key_tile(slice, key_tile).keys;
  mask.first_row = rows.begin;
  mask.first_key = keys.begin;
  mask.lines = (in_lanes == InLanes::kRows ? keys : rows).size();
  mask.lanes = (in_lanes == InLanes::kRows ? rows : keys).size();
  mask.partial = tile_class == mask::TileClass::kPartial;
  if (!mask.partial) return true;

  std::uint64_t blind_rows = ~std::uint64_t{0};
  for (int line = 0; line < kLanes; ++line) {
    const int key = keys.begin + line;
    mask.hidden[line] = plan.hidden_word(slice, key, rows.begin) |
                        std::uint64_t{plan.hidden_word(slice, key, rows.begin + 32)} << 32;
    if (key < keys.end) blind_rows &= mask.hidden[line];
  }
  if (in_lanes == InLanes::kKeys) transpose(mask.hidden);
  return ~blind_rows != 0;
}

Range streamed_blocks(const Plan& plan, int slice, Range blocks, InLanes in_lanes) {
  Range hull{mask::kFar, 0};
  for (int block = blocks.begin; block < blocks.end; ++block) {
    Range live{};
    if (in_lanes == InLanes::kRows) {
      live = plan.row_block(slice, block).key_tiles.hull;
    } else {
      const mask::Sequence sequence = plan.sequence(slice, plan.sequence_of_tile(slice, block));
      const Range own = plan.blocks_seeing(plan.key_tile(slice, block), sequence).hull;
      live = {plan.own_block(sequence) + own.begin, plan.own_block(sequence) + own.end};
    }
    if (!live.empty()) hull = {min_of(hull.begin, live.begin), max_of(hull.end, live.end)};
  }
  return hull;
}

}  // namespace tilesieve::attn::cpu
