#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "tilesieve/mask.hpp"
#include "tilesieve/tensor.hpp"

// The structs here only ever gain members at their ends, with defaults that keep their meaning.
// Fill them by name: `{.causal = true}`.

namespace tilesieve {

/// All on one device, with any strides. In the varlen calls the batch axis is left out.
struct AttentionTensors {
  TensorView q;                   ///< [batch, q_len, heads, head_dim]: bf16, fp16, or fp32 on `cpu`
  TensorView k;                   ///< [batch, kv_len, kv_heads, head_dim]
  TensorView v;                   ///< [batch, kv_len, kv_heads, value_dim]
  TensorView out;                 ///< [batch, q_len, heads, value_dim]
  std::optional<TensorView> lse;  ///< fp32 [batch, heads, q_len]; the backward pass needs it
  /// Contiguous int8, shaped like `out`: more bits of it, in a form of the library's own. The
  /// backward pass needs them for accurate gradients, and repeats the forward pass if it has none.
  std::optional<TensorView> out_residual;
  /// fp32 [heads]: each head's largest visible score, or -inf. The backward pass ignores it.
  std::optional<TensorView> max_logit;
};

/// Each has the shape and dtype of the tensor whose gradient it is. Results are overwritten.
struct AttentionGradients {
  TensorView d_out;  ///< given
  TensorView d_q;
  TensorView d_k;
  TensorView d_v;
  std::optional<TensorView> d_lse;    ///< given, if the loss reads `lse`
  std::optional<TensorView> d_sinks;  ///< computed if present
  std::optional<TensorView> d_bias;   ///< computed if present
};

/// The 8-bit modes take ordinary tensors and quantize them inside the call. They are forward only,
/// at head dims up to 256.
enum class Precision {
  kNative,
  kInt8,     ///< QK in int8
  kInt8Fp8,  ///< QK in int8, and PV in e4m3
};

/// "native", "int8" or "int8_fp8".
TILESIEVE_API std::string_view precision_name(Precision precision);
TILESIEVE_API Precision precision_from_name(std::string_view name);

/// A pair is visible when `mask`, `causal` and `window` all allow it.
struct AttentionOptions {
  std::optional<Mask> mask;
  bool causal = false;              ///< aligned bottom-right: row i is at p = i + kv_len - q_len
  Window window;                    ///< around p
  std::optional<double> scale;      ///< `head_dim ** -0.5` by default
  std::optional<double> softcap;    ///< a score becomes `softcap * tanh(score / softcap)`
  std::optional<TensorView> sinks;  ///< [heads], fp32 or q's dtype: one more logit, with no value
  bool deterministic = true;        ///< false permits results that vary; today none does
  Backend backend = Backend::kAuto;
  Precision precision = Precision::kNative;
  /// fp32 or q's dtype, broadcast to [batch, heads, q_len, kv_len] and added after the soft cap.
  /// -inf hides a pair. The varlen calls take none.
  std::optional<TensorView> bias;
  /// [heads], or [batch or sequences, heads]: adds `-slope * abs(p - j)` to the score of key j.
  std::optional<TensorView> alibi_slopes;
  /// The share of weights to drop after the softmax. It needs one of the next two, or their sum.
  double dropout = 0;
  std::optional<std::uint64_t> seed;
  std::optional<TensorView> stored_seed;  ///< one int64, which each replay of a graph reads anew
  /// A row's `out` and `lse` then depend only on its query, and the keys and values that it sees.
  bool batch_invariant = false;
};

/// Offsets [sequences + 1] into the token axis, on the tensors' device. `causal` and `window` align
/// within each sequence. Tokens past the last offset see nothing and are seen by none.
struct PackedSequences {
  TensorView cu_seqlens_q;
  std::optional<TensorView> cu_seqlens_k;  ///< `cu_seqlens_q` by default
};

// Each `_workspace` function checks its arguments as the call does, and returns the bytes that the
// call needs. It reads no tensor's memory, but a tensor's alignment counts: null is aligned.
// Calls only enqueue work on `stream`, are safe from several threads, and may be captured.

TILESIEVE_API std::size_t attention_workspace(const AttentionTensors& tensors,
                                              const AttentionOptions& options = {});
TILESIEVE_API void attention(const AttentionTensors& tensors, const AttentionOptions& options,
                             Workspace workspace, Stream stream = nullptr);

/// `tensors` and `options` are those of the forward call, with its results in `out` and `lse`.
TILESIEVE_API std::size_t attention_backward_workspace(const AttentionTensors& tensors,
                                                       const AttentionGradients& gradients,
                                                       const AttentionOptions& options = {});
TILESIEVE_API void attention_backward(const AttentionTensors& tensors,
                                      const AttentionGradients& gradients,
                                      const AttentionOptions& options, Workspace workspace,
                                      Stream stream = nullptr);

/// Attention within packed sequences, which take the place of `options.mask`.
TILESIEVE_API std::size_t attention_varlen_workspace(const AttentionTensors& tensors,
                                                     const PackedSequences& sequences,
                                                     const AttentionOptions& options = {});
TILESIEVE_API void attention_varlen(const AttentionTensors& tensors,
                                    const PackedSequences& sequences,
                                    const AttentionOptions& options, Workspace workspace,
                                    Stream stream = nullptr);

TILESIEVE_API std::size_t attention_varlen_backward_workspace(const AttentionTensors& tensors,
                                                              const AttentionGradients& gradients,
                                                              const PackedSequences& sequences,
                                                              const AttentionOptions& options = {});
TILESIEVE_API void attention_varlen_backward(const AttentionTensors& tensors,
                                             const AttentionGradients& gradients,
                                             const PackedSequences& sequences,
                                             const AttentionOptions& options, Workspace workspace,
                                             Stream stream = nullptr);

}  // namespace tilesieve
