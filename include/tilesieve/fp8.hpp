#pragma once

#include <cstddef>
#include <optional>
#include <variant>

#include "tilesieve/tensor.hpp"

// The structs here only ever gain members at their ends, with defaults that keep their meaning.
// Fill them by name: `{.activation = Activation::kGelu}`.

namespace tilesieve::fp8 {

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };

enum class Accumulate {
  kPrecise,  ///< adds into fp32 after every 128 of K
  kFast,     ///< leaves the sum in the tensor cores, unless block scales need it sooner
};

/// What one scale of a [rows, K] matrix covers, and the shape that the scales then have.
enum class Scaling {
  kTensor,  ///< one value
  kRow,     ///< [rows, 1]
  kGroup,   ///< [rows, ceil(K / 128)]
  kBlock,   ///< [ceil(rows / 128), ceil(K / 128)]
};

/// A number, or an fp32, bf16 or fp16 tensor that is read when the work runs. A product tells the
/// scaling by the shape; `[rows]` and leading batch axes are accepted too.
using Scale = std::variant<float, TensorView>;

/// All on one device, with any strides. Tensor and row scales mix freely; block scales of `b` go
/// with tensor, row or group scales of `a`.
struct MatmulTensors {
  TensorView a;    ///< [..., M, K]: e4m3 or e5m2
  TensorView b;    ///< [N, K], or batched like `a`
  TensorView out;  ///< [..., M, N]: bf16, fp16, fp32, e4m3 or e5m2
  Scale scale_a = 1.0F;
  Scale scale_b = 1.0F;
  std::optional<TensorView> bias;  ///< [N]: fp32, bf16 or fp16
};

/// `gate` and `up` are each like a plain product's `b`, with one shape and dtype.
struct GatedMatmulTensors {
  TensorView a;
  TensorView gate;
  TensorView up;
  TensorView out;
  Scale scale_a = 1.0F;
  Scale scale_gate = 1.0F;
  Scale scale_up = 1.0F;
  std::optional<TensorView> bias_gate;
  std::optional<TensorView> bias_up;
};

/// A product for each expert of a mixture. Expert `e` takes the rows of `a` from `offsets[e - 1]`,
/// or 0, up to `offsets[e]`: any number, zero included. Rows past the last offset come out as 0.
struct GroupedMatmulTensors {
  TensorView a;        ///< [M, K], sorted by expert
  TensorView b;        ///< [E, N, K]
  TensorView offsets;  ///< [E]: int32, read when the work runs
  TensorView out;      ///< [M, N]
  Scale scale_a = 1.0F;
  Scale scale_b = 1.0F;            ///< one value, or [E] followed by the shape for one expert
  std::optional<TensorView> bias;  ///< [E, N]
};

/// `gate` and `up` are each like a grouped product's `b`, with one shape and dtype.
struct GroupedGatedMatmulTensors {
  TensorView a;
  TensorView gate;
  TensorView up;
  TensorView offsets;
  TensorView out;
  Scale scale_a = 1.0F;
  Scale scale_gate = 1.0F;
  Scale scale_up = 1.0F;
  std::optional<TensorView> bias_gate;
  std::optional<TensorView> bias_up;
};

struct MatmulOptions {
  Activation activation = Activation::kNone;  ///< a gated product is SwiGLU with `kSilu`
  std::optional<Scale> out_scale;  ///< one value, for FP8 output only: `y / out_scale` is stored
  Accumulate accumulate = Accumulate::kPrecise;
  bool batch_invariant = false;  ///< a row's bits depend neither on M nor on the tuning cache
  Backend backend = Backend::kAuto;
  bool tune = false;  ///< first tunes a shape that the cache lacks, except in a graph capture
};

struct QuantizeTensors {
  TensorView x;    ///< [..., rows, K]: bf16, fp16 or fp32
  TensorView out;  ///< the same shape: e4m3 or e5m2
  Scale scale;     ///< written, as an fp32 tensor, unless `scale_is_given`
};

struct QuantizeOptions {
  Scaling scaling = Scaling::kRow;
  bool scale_is_given = false;  ///< if so, it has the shape that `scaling` names, or one value
  Backend backend = Backend::kAuto;
};

// Each `_workspace` function checks its arguments as the call does, and returns the bytes that the
// call needs. It reads no tensor's memory, but a tensor's alignment counts: null is aligned. A
// dense product needs none unless it must copy an operand: rows must be dense, and start on
// multiples of 16 bytes. On sm80, K must be such a multiple too.
// Calls only enqueue work on `stream`, are safe from several threads, and may be captured.

/// out = activation(a b^T + bias)
TILESIEVE_API std::size_t matmul_workspace(const MatmulTensors& tensors,
                                           const MatmulOptions& options = {});
TILESIEVE_API void matmul(const MatmulTensors& tensors, const MatmulOptions& options,
                          Workspace workspace, Stream stream = nullptr);

/// out = activation(a gate^T + bias_gate) * (a up^T + bias_up)
TILESIEVE_API std::size_t gated_matmul_workspace(const GatedMatmulTensors& tensors,
                                                 const MatmulOptions& options = {});
TILESIEVE_API void gated_matmul(const GatedMatmulTensors& tensors, const MatmulOptions& options,
                                Workspace workspace, Stream stream = nullptr);

/// `matmul` and `gated_matmul` with each row's own expert. On a GPU they need a workspace of about
/// 1.5 M + 24 E bytes. Offsets that fall or leave [0, M] are an error: at once on the CPU; on a
/// GPU, `out` becomes NaN and the first call after the GPU has reached them throws.
TILESIEVE_API std::size_t grouped_matmul_workspace(const GroupedMatmulTensors& tensors,
                                                   const MatmulOptions& options = {});
TILESIEVE_API void grouped_matmul(const GroupedMatmulTensors& tensors, const MatmulOptions& options,
                                  Workspace workspace, Stream stream = nullptr);
TILESIEVE_API std::size_t grouped_gated_matmul_workspace(const GroupedGatedMatmulTensors& tensors,
                                                         const MatmulOptions& options = {});
TILESIEVE_API void grouped_gated_matmul(const GroupedGatedMatmulTensors& tensors,
                                        const MatmulOptions& options, Workspace workspace,
                                        Stream stream = nullptr);

/// out = x / scale, rounded to nearest even and saturated. A scale that is not given is the largest
/// finite magnitude that it covers over the format's largest value, or 1 if that is zero.
TILESIEVE_API std::size_t quantize_workspace(const QuantizeTensors& tensors,
                                             const QuantizeOptions& options = {});
TILESIEVE_API void quantize(const QuantizeTensors& tensors, const QuantizeOptions& options,
                            Workspace workspace, Stream stream = nullptr);

}  // namespace tilesieve::fp8
