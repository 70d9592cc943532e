// Attention by its definition, in float64, and how far a back end may stray from it. It shares no
// mask logic with the planner, and no arithmetic with any back end but dropout's random words.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tilesieve/mask.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::lab {

// Which pairs are visible: those that all members allow.
struct Visibility {
  std::optional<TensorView> indices;  // FlashMask's form: int32 [batch or 1, heads, kv_len, n]
  bool indices_are_causal = false;
  bool causal = false;
  Window window;
};

// Tensors are on the CPU, with any strides, and their shapes agree.
struct AttentionCase {
  TensorView q;
  TensorView k;
  TensorView v;
  Visibility visibility;
  std::optional<double> scale;
  std::optional<double> softcap;
  std::optional<TensorView> sinks;
  std::optional<TensorView> d_out;  // asks for gradients
  std::optional<TensorView> d_lse;
  std::optional<TensorView> bias;          // four axes, of which those of length 1 broadcast
  std::optional<TensorView> alibi_slopes;  // [batch or 1, heads]
  double dropout = 0;
  std::uint64_t seed = 0;
  bool with_max_logit = false;
};

// The part of the results to compute, as distinct indices along each axis. A KV head brings all its
// query heads. A key's gradients cost a pass over every row that sees it and has a gradient.
struct Sample {
  std::vector<std::int64_t> batches;
  std::vector<std::int64_t> kv_heads;
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> keys;

  static Sample everything(const AttentionCase& attention);
};

// One result, contiguous, with the axes that the library gives it cut down to the sample.
struct Expected {
  std::vector<double> values;
  // The largest error that the accuracy rule allows: twice that of a plain implementation in the
  // input dtype, plus one rounding of the result and 1e-5 of the summed terms' size.
  double tolerance = 0;
};

// By name: "out" and "lse"; given `d_out`, also "d_q", "d_k" and "d_v". If the sample has every
// batch entry and row, "max_logit" and "d_sinks" where the case has them; and if it also has every
// head, all of "d_bias".
using Expectation = std::map<std::string, Expected>;

Expectation expect(const AttentionCase& attention, const Sample& sample);

// One of a key's row indices, in a case that has them.
std::int64_t row_index(const AttentionCase& attention, std::int64_t batch, std::int64_t head,
                       std::int64_t key, int column);

bool is_visible(const AttentionCase& attention, std::int64_t batch, std::int64_t head,
                std::int64_t row, std::int64_t key);

}  // namespace tilesieve::lab
