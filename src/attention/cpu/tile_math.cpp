// Built once for each instruction set. It must not call an inline function that other files share
// without flattening it, or the linker might hand them a copy that their processor cannot run.
#include "attention/cpu/tile_math.hpp"

#include "attention/cpu/vector.hpp"
#include "core/float16.hpp"

namespace tilesieve::attn::cpu {
namespace {

constexpr float kInfinity = __builtin_inff();

// The block of a product that stays in registers.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kVectorRegisters / 8;

struct Product {
  const Matrix& left;
  const Line* right;
  const Line* keep;
  Line* result;
};

template <int kRows, int kVectors>
void multiply_block(const Product& product, int first_row, int lane) {
  const std::int64_t row_stride = product.left.row_stride;
  const std::int64_t column_stride = product.left.column_stride;
  const float* column = product.left.data + first_row * row_stride;
  const Line* const end = product.right + product.left.columns;

  Floats sums[kRows][kVectors] = {};
  for (const Line* line = product.right; line != end; ++line, column += column_stride) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(column[row * row_stride]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = multiply_add(factor, load(line->lane + lane + v * kWidth), sums[row][v]);
      }
    }
  }

  const Line* const keep = product.keep;
  Line* const result = product.result + first_row;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const int at = lane + v * kWidth;
      float* const to = result[row].lane + at;
      store(to, keep ? multiply_add(load(to), load(keep->lane + at), sums[row][v]) : sums[row][v]);
    }
  }
}

template <int kRows, int kVectors>
void multiply_rows(const Product& product, int row, int lane) {
  for (; row + kRows <= product.left.rows; row += kRows) {
    multiply_block<kRows, kVectors>(product, row, lane);
  }
  if constexpr (kRows > 1) multiply_rows<kRows - 1, kVectors>(product, row, lane);
}

void multiply(const Matrix& left, const Line* right, int lanes, const Line* keep, Line* result) {
  const Product product{left, right, keep, result};
  int lane = 0;
  for (; lane + (kBlockVectors - 1) * kWidth < lanes; lane += kBlockVectors * kWidth) {
    multiply_rows<kBlockRows, kBlockVectors>(product, 0, lane);
  }
  for (; lane < lanes; lane += kWidth) multiply_rows<kBlockRows, 1>(product, 0, lane);
}

Floats score_of(Floats product, const Scoring& scoring) {
  const Floats score = product * scoring.factor;
  return scoring.capped ? tanh(score) : score;
}

// Replaces, where multiplying by 0 would not do: a hidden key's products may have overflowed.
Floats hide(Floats value, const TileMask& mask, int line, int lane, float filler) {
  return mask.partial ? replace(value, mask.hidden[line] >> lane, filler) : value;
}

void softmax_step(const TileMask& __restrict mask, const Scoring& __restrict scoring, Line* tile,
                  Softmax& softmax) {
  for (int lane = 0; lane < mask.lanes; lane += kWidth) {
    const Floats old_max = load(softmax.max.lane + lane);
    Floats max = old_max;
    for (int line = 0; line < mask.lines; ++line) {
      float* const at = tile[line].lane + lane;
      const Floats score = hide(score_of(load(at), scoring), mask, line, lane, -kInfinity);
      max = at_least(max, score);
      store(at, score);
    }

    Floats sum{};
    for (int line = 0; line < mask.lines; ++line) {
      float* const at = tile[line].lane + lane;
      const Floats weight = exp((load(at) - max) * scoring.unit);
      sum += weight;
      store(at, weight);
    }

    const Floats rescale = exp((old_max - max) * scoring.unit);
    store(softmax.max.lane + lane, max);
    store(softmax.sum.lane + lane, multiply_add(load(softmax.sum.lane + lane), rescale, sum));
    store(softmax.rescale.lane + lane, rescale);
  }
}

Floats probability_of(Floats score, const Scoring& scoring, Floats lse) {
  return exp(at_most(score * scoring.unit - lse, Floats{}));
}

void mean_step(const TileMask& mask, const Scoring& scoring, const Line& lse, const Line* tile,
               const Line* gradients, Line& mean) {
  for (int lane = 0; lane < mask.lanes; lane += kWidth) {
    Floats sum{};
    for (int line = 0; line < mask.lines; ++line) {
      const Floats score = score_of(load(tile[line].lane + lane), scoring);
      const Floats probability = probability_of(score, scoring, load(lse.lane + lane));
      sum += hide(probability * load(gradients[line].lane + lane), mask, line, lane, 0);
    }
    store(mean.lane + lane, load(mean.lane + lane) + sum);
  }
}

void gradient_step(const TileMask& __restrict mask, const Scoring& __restrict scoring,
                   const RowStatistics& __restrict rows, Line* tile, Line* gradients) {
  for (int line = 0; line < mask.lines; ++line) {
    for (int lane = 0; lane < mask.lanes; lane += kWidth) {
      const auto of_rows = [&](const float* values) {
        return rows.in_lanes ? load(values + lane) : splat(values[line]);
      };
      const Floats score = score_of(load(tile[line].lane + lane), scoring);
      const Floats probability = probability_of(score, scoring, of_rows(rows.lse));
      Floats gradient = probability * (load(gradients[line].lane + lane) - of_rows(rows.delta));
      if (scoring.capped) gradient *= multiply_add(-score, score, splat(1));
      store(tile[line].lane + lane, hide(probability, mask, line, lane, 0));
      store(gradients[line].lane + lane, hide(gradient, mask, line, lane, 0));
    }
  }
}

void logit_step(const TileMask& __restrict mask, const Scoring& __restrict scoring, Line* tile,
                Line* addends) {
  for (int line = 0; line < mask.lines; ++line) {
    for (int lane = 0; lane < mask.lanes; lane += kWidth) {
      float* const at = tile[line].lane + lane;
      float* const addend = addends[line].lane + lane;
      const Floats score = score_of(load(at), scoring);
      store(at, multiply_add(score, splat(scoring.unit), load(addend)));
      if (!scoring.capped) continue;
      store(addend, hide(multiply_add(-score, score, splat(1)), mask, line, lane, 0));
    }
  }
}

[[gnu::flatten]] void dropout_step(const TileMask& mask, const Dropout& dropout,
                                   DropoutStream stream, bool rows_in_lanes, Line* tile) {
  const std::uint32_t per_lane = rows_in_lanes ? DropoutStream::kPerRow : DropoutStream::kPerKey;
  const std::uint32_t per_line = rows_in_lanes ? DropoutStream::kPerKey : DropoutStream::kPerRow;
  Words steps{};
  for (int lane = 0; lane < kWidth; ++lane) steps[lane] = lane * per_lane;
  const Words first = stream.counter(mask.first_row, mask.first_key) + steps;
  for (int line = 0; line < mask.lines; ++line) {
    for (int lane = 0; lane < mask.lanes; lane += kWidth) {
      const Words counters = first + (line * per_line + lane * per_lane);
      Words words{};
      for (int i = 0; i < kWidth; ++i) words[i] = stream.word(counters[i]);
      float* const at = tile[line].lane + lane;
      store(at, words < dropout.threshold ? Floats{} : load(at) * dropout.gain);
    }
  }
}

[[gnu::flatten]] void widen(DType dtype, const void* from, std::int64_t stride, int count,
                            int channels, float* to) {
  with_float_element(dtype, [&]<class Element>(Element) {
    for (int row = 0; row < count; ++row) {
      const Element* source = static_cast<const Element*>(from) + row * stride;
      for (int c = 0; c < channels; ++c) to[row * channels + c] = to_float(source[c]);
    }
  });
}

[[gnu::flatten]] void narrow(DType dtype, const float* from, std::int64_t stride, int count,
                             int channels, void* to) {
  with_float_element(dtype, [&]<class Element>(Element) {
    for (int row = 0; row < count; ++row) {
      Element* target = static_cast<Element*>(to) + row * stride;
      for (int c = 0; c < channels; ++c) target[c] = from_float<Element>(from[row * channels + c]);
    }
  });
}

}  // namespace

const TileMath TILESIEVE_TILE_MATH{kInstructionSet, multiply,      softmax_step,
                                   mean_step,       gradient_step, logit_step,
                                   dropout_step,    widen,         narrow};

}  // namespace tilesieve::attn::cpu
