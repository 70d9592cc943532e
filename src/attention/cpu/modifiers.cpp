#include "attention/cpu/modifiers.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/dtype.hpp"

namespace tilesieve::attn::cpu {
namespace {

constexpr Scoring kOfLogits{1, 1, false};

// For a count from 1 to 64.
std::uint64_t low_bits(int count) { return ~std::uint64_t{0} >> (kLanes - count); }

}  // namespace

TileModifiers::TileModifiers(const Heads& heads, int head, InLanes in_lanes, Scratch& scratch)
    : math_(heads.math),
      modifiers_(heads.problem.modifiers),
      batch_(heads.batch),
      head_(head),
      rows_in_lanes_(in_lanes == InLanes::kRows),
      scratch_(scratch),
      of_products_(scoring_of(heads.problem)),
      scoring_(modifiers_.adds() ? kOfLogits : of_products_) {
  if (modifiers_.dropout.drops()) stream_ = modifiers_.dropout.stream(batch_, head);
}

bool TileModifiers::read(TileMask& mask) {
  if (modifiers_.has_bias()) {
    read_bias(mask);
    if (unseen_lines_ == low_bits(mask.lines)) return false;
  } else if (modifiers_.has_alibi()) {
    std::fill_n(scratch_.addends.begin(), mask.lines, Line{});
  }
  if (modifiers_.has_alibi()) add_alibi(mask);
  return true;
}

void TileModifiers::read_bias(TileMask& mask) {
  const Strided& bias = modifiers_.bias;
  const int rows = bias.strides[2] == 0 ? 1 : rows_in_lanes_ ? mask.lanes : mask.lines;
  const int keys = bias.strides[3] == 0 ? 1 : rows_in_lanes_ ? mask.lines : mask.lanes;
  const Strided::Index first{batch_, head_, mask.first_row, mask.first_key};
  const void* from = bias.at<float>(first);
  if (size_of(bias.dtype) == 2) from = bias.at<std::uint16_t>(first);
  math_.widen(bias.dtype, from, bias.strides[2], rows, keys, scratch_.bias.data());

  const Matrix by_row{scratch_.bias.data(), rows, keys, rows > 1 ? keys : 0, keys > 1 ? 1 : 0};
  const Matrix by_line = rows_in_lanes_ ? by_row.transposed() : by_row;
  // Most tiles hide nothing, and counting is faster than finding the bits.
  const auto infinite = std::count(by_row.data, by_row.data + rows * keys, -INFINITY);
  const bool was_partial = mask.partial;
  unseen_lines_ = 0;
  for (int line = 0; line < mask.lines; ++line) {
    std::uint64_t hidden = was_partial ? mask.hidden[line] & low_bits(mask.lanes) : 0;
    const std::span addends(scratch_.addends[line].lane, mask.lanes);
    const float* const values = by_line.data + line * by_line.row_stride;
    for (int lane = 0; lane < mask.lanes; ++lane)
      addends[lane] = values[lane * by_line.column_stride];
    for (int lane = 0; infinite > 0 && lane < mask.lanes; ++lane) {
      hidden |= std::uint64_t{addends[lane] == -INFINITY} << lane;
    }
    for (float& addend : addends) addend = std::max(addend, kLowestBias);
    mask.hidden[line] = hidden;
    mask.partial |= hidden != 0;
    unseen_lines_ |= std::uint64_t{hidden == low_bits(mask.lanes)} << line;
  }
}

void TileModifiers::add_alibi(const TileMask& mask) const {
  const auto [slopes, offset] = modifiers_.alibi.entry(batch_, mask.first_key);
  const float slope = slopes[head_];
  const int behind = mask.first_row + offset - mask.first_key;
  const int lanes_ahead = rows_in_lanes_ ? behind : -behind;
  for (int line = 0; line < mask.lines; ++line) {
    float* const addends = scratch_.addends[line].lane;
    for (int lane = 0; lane < mask.lanes; ++lane) {
      addends[lane] -= slope * static_cast<float>(std::abs(lanes_ahead + lane - line));
    }
  }
}

void TileModifiers::add(const TileMask& mask, Tile& products) const {
  if (!modifiers_.adds()) return;
  math_.logit_step(mask, of_products_, products.data(), scratch_.addends.data());
}

void TileModifiers::drop(const TileMask& mask, Tile& weights) const {
  if (!modifiers_.dropout.drops()) return;
  math_.dropout_step(mask, modifiers_.dropout, stream_, rows_in_lanes_, weights.data());
}

void TileModifiers::undo_add(const TileMask& mask, Tile& gradients) const {
  if (!modifiers_.adds() || !of_products_.capped) return;
  for (int line = 0; line < mask.lines; ++line) {
    for (int lane = 0; lane < mask.lanes; ++lane) {
      gradients[line].lane[lane] *= scratch_.addends[line].lane[lane];
    }
  }
}

Matrix TileModifiers::seen_only(const Matrix& lines) const {
  if (unseen_lines_ == 0) return lines;
  for (int line = 0; line < lines.rows; ++line) {
    float* const to = scratch_.seen.data() + line * lines.columns;
    if ((unseen_lines_ >> line & 1) != 0) {
      std::fill_n(to, lines.columns, 0.F);
    } else {
      std::copy_n(lines.data + line * lines.row_stride, lines.columns, to);
    }
  }
  return {scratch_.seen.data(), lines.rows, lines.columns, lines.columns, 1};
}

}  // namespace tilesieve::attn::cpu
