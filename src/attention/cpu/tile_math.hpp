// The arithmetic of one tile. It alone is built for each instruction set.
//
// A tile is a stack of lines of 64 lanes, and lanes never mix. With query rows in the lanes the
// softmax needs no shuffles, head dims need no padding, and the vector width changes no result.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"

namespace tilesieve::attn::cpu {

inline constexpr int kLanes = 64;

struct alignas(64) Line {
  float lane[kLanes];
};

// The left operand of a product.
struct Matrix {
  const float* data;
  int rows;
  int columns;
  int row_stride;
  int column_stride;

  [[nodiscard]] Matrix transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
};

// Which pairs of a tile count.
struct TileMask {
  int first_row;
  int first_key;
  int lines;
  int lanes;  // the others hold anything, before and after each step
  bool partial;
  std::uint64_t hidden[kLanes];  // if partial: for each line, a bit for each lane
};

// A product becomes the score `product * factor`, or its tanh if `capped`. The logit is
// `score * unit`, where `unit` is positive: so scores order as logits do, and never overflow.
struct Scoring {
  float factor;
  float unit;
  bool capped;
};

// The running softmax of the rows in the lanes.
struct Softmax {
  Line max;      // of the scores so far
  Line sum;      // of the weights so far, relative to `max`
  Line rescale;  // what the last step multiplied the earlier weights by
};

// What the backward pass knows of a tile's query rows.
struct RowStatistics {
  const float* lse;
  const float* delta;  // the mean gradient of the probabilities, less the gradient of lse
  bool in_lanes;       // if so, both point at a Line; if not, there is one value for each line
};

struct TileMath {
  const char* name;

  // result = left * right, plus result * keep if `keep` is given.
  void (*multiply)(const Matrix& left, const Line* right, int lanes, const Line* keep,
                   Line* result);

  // Turns products into weights, and moves `softmax` on.
  void (*softmax_step)(const TileMask& mask, const Scoring& scoring, Line* tile, Softmax& softmax);

  // Adds to `mean` the gradients of the probabilities, weighted by them. Rows lie in the lanes.
  void (*mean_step)(const TileMask& mask, const Scoring& scoring, const Line& lse, const Line* tile,
                    const Line* gradients, Line& mean);

  // Turns products into probabilities, and the gradients of those into the gradients of the
  // products divided by the call's scale.
  void (*gradient_step)(const TileMask& mask, const Scoring& scoring, const RowStatistics& rows,
                        Line* tile, Line* gradients);

  // Turns products into logits, with `addends` added. With a soft cap, those become its slopes.
  void (*logit_step)(const TileMask& mask, const Scoring& scoring, Line* tile, Line* addends);

  // Makes the pairs that drop 0, and multiplies the others by the gain.
  void (*dropout_step)(const TileMask& mask, const Dropout& dropout, DropoutStream stream,
                       bool rows_in_lanes, Line* tile);

  // Convert `count` rows of `channels`, `stride` elements apart in the tensor and dense in fp32.
  void (*widen)(DType dtype, const void* from, std::int64_t stride, int count, int channels,
                float* to);
  void (*narrow)(DType dtype, const float* from, std::int64_t stride, int count, int channels,
                 void* to);
};

extern const TileMath kPortableMath;
extern const TileMath kAvx2Math;
extern const TileMath kAvx512Math;

// The widest that this processor runs, or the one that TILESIEVE_CPU_ISA names.
const TileMath& chosen_tile_math();

}  // namespace tilesieve::attn::cpu
