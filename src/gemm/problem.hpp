// A product after its arguments were checked: what every back end receives.
//
// The rows of `a` are called tokens and the rows of `b` channels, because a kernel may put either
// on the long side of its tiles.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "core/late_errors.hpp"
#include "core/portable.hpp"
#include "tilesieve/fp8.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::gemm {

using fp8::Activation;

// How much of K one block scale covers, and one step of every main loop.
inline constexpr int kStepDepth = 128;

enum class Summation : std::uint8_t {
  kFast,     // the sum stays in the tensor cores
  kPrecise,  // each step's sum is added into fp32
  kScaled,   // and first multiplied by that step's scales
};

inline constexpr std::int64_t kMaxLength = std::int64_t{1} << 24;

// Scales or biases, indexed by batch entry, row and step. A stride of 0 broadcasts.
struct Numbers {
  const void* data = nullptr;  // if null, every number is `constant`
  DType dtype = DType::kFloat32;
  float constant = 0;
  int row_shift = 0;  // 2^row_shift rows share a number
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t step_stride = 0;

  [[nodiscard]] TS_HOST_DEVICE std::int64_t index(int batch, int row, int step = 0) const {
    return batch * batch_stride + (row >> row_shift) * row_stride + step * step_stride;
  }
};

inline constexpr Numbers kOnes{.constant = 1};

// [batch, rows, columns], with strides in elements.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat8E4M3;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  [[nodiscard]] TS_HOST_DEVICE std::int64_t index(int batch, int row, int column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }

  // Whether rows are dense, and each starts on a multiple of `bytes`.
  [[nodiscard]] bool rows_are_aligned(int bytes) const {
    const int size = size_of(dtype);
    return column_stride == 1 && reinterpret_cast<std::uintptr_t>(data) % bytes == 0 &&
           row_stride * size % bytes == 0 && batch_stride * size % bytes == 0;
  }
};

// An operand's scale is in `step_scale` if it varies along K, else in `row_scale`.
struct Factors {
  Numbers row_scale = kOnes;
  Numbers step_scale = kOnes;
  Numbers bias;  // of channels only
};

struct Operand {
  Matrix matrix;
  Factors factors;
};

inline constexpr int kMaxExperts = 1 << 16;

// Which of a grouped product's tokens each expert takes.
struct Routing {
  const std::int32_t* ends = nullptr;  // where each expert's tokens end
  std::int64_t stride = 1;
  void* bands = nullptr;          // the kernels' workspace: see schedule/band.hpp
  LateErrorSlot* slot = nullptr;  // if not null, kernels report the first bad end here
  decltype(LateError::explain) explain = nullptr;
};

// A layer's quantizer sets `word` to `value` once all kernels before it have ended. The product
// that follows may then load its weights for good, while it still waits for its tokens.
//
// The word may hold anything at first. No two calls have the same value, and the product clears
// the word, so that a graph's next replay does not find it set.
struct AllClear {
  std::uint64_t* word = nullptr;
  std::uint64_t value = 0;
};

// out = activation(a b^T + bias) / out_scale; if gated, times (a up^T + up's bias) as well.
struct Problem {
  int batch = 1;
  int m = 0;
  int n = 0;
  int k = 0;
  Operand a;
  Operand b;
  Operand up;
  bool gated = false;
  Activation activation = Activation::kNone;
  Matrix out;
  Numbers out_scale = kOnes;
  Summation summation = Summation::kPrecise;
  bool batch_invariant = false;
  fp8::Scaling scaling = fp8::Scaling::kTensor;  // the finest of any operand; only for the cache
  // Then the batch entries are experts, which share out the M rows of one `a` and one `out`.
  bool grouped = false;
  Routing routing;
  // If not null, the kernel makes `a` of this, as `quantize` would: with a's one scale if that is
  // in memory, else with row scales. Only for a choice from `Engine::quantizing`.
  Matrix x;
  AllClear all_clear;  // only where `Engine::heeds_all_clear`

  [[nodiscard]] bool has_bias() const {
    return b.factors.bias.data != nullptr || up.factors.bias.data != nullptr;
  }
  [[nodiscard]] int steps() const { return ceil_div(k, kStepDepth); }
};

// Cuts each [rows, k] matrix of `x` into regions that have one scale each.
struct Quantization {
  int batch = 1;
  int rows = 0;
  int k = 0;
  int region_rows = 1;
  int region_columns = 0;
  Matrix x;
  Matrix out;     // null if only the scales are wanted
  Numbers scale;  // indexed by batch entry and region; written unless `scale_is_given`
  bool scale_is_given = false;
  float limit = 0;  // a scale is a region's largest magnitude over this; if 0, that magnitude
  AllClear all_clear;

  [[nodiscard]] int regions_down() const { return ceil_div(rows, region_rows); }
  [[nodiscard]] int regions_across() const { return max_of(ceil_div(k, region_columns), 1); }
};

// A region's scale, given its largest magnitude and a Quantization's limit.
TS_HOST_DEVICE float scale_for(float largest, float limit) {
  constexpr float kSmallestNormal = 0x1p-126F;
  if (limit == 0) return largest;
  return largest == 0 ? 1 : max_of(largest / limit, kSmallestNormal);
}

}  // namespace tilesieve::gemm
