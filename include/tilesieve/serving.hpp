// Attention over a paged cache of keys and values, and what an engine needs around it.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <variant>

#include "tilesieve/mask.hpp"
#include "tilesieve/tensor.hpp"

// The structs here only ever gain members at their ends, with defaults that keep their meaning.
// Fill them by name: `{.batch_invariant = true}`.
//
// Calls only enqueue work on `stream`, are safe from several threads, and may be captured. Bad
// lengths, page numbers, slots, parents or scales in a GPU's memory touch nothing outside the
// tensors. They make the call's results NaN, and the first call after the GPU has met them throws.

namespace tilesieve {

/// A positive number, or an fp32, bf16 or fp16 tensor of one value or [kv_heads].
using CacheScale = std::variant<float, TensorView>;

/// With any strides but the last. The dtype is that of the queries, or else e4m3 with both scales:
/// a stored value then stands for itself times its scale.
struct PagedCache {
  TensorView k;  ///< [pages, page_size, kv_heads, head_dim]
  TensorView v;  ///< [pages, page_size, kv_heads, value_dim]; may be the first channels of `k`
  std::optional<CacheScale> k_scale;
  std::optional<CacheScale> v_scale;
};

/// All on one device. Integers are int32 or int64.
struct PagedTensors {
  TensorView q;  ///< [tokens, heads, head_dim]: bf16, fp16, or fp32 on `cpu`
  PagedCache cache;
  TensorView page_table;          ///< [requests, max_pages]; only pages with visible keys are used
  TensorView kv_lens;             ///< [requests], the new tokens included
  TensorView out;                 ///< [tokens, heads, value_dim]
  std::optional<TensorView> lse;  ///< fp32 [heads, tokens]
  /// [requests + 1], from 0. Without it each request has one token. Later tokens see nothing.
  std::optional<TensorView> cu_seqlens_q;
  /// [tokens], for draft trees: each token's parent among its request's earlier new tokens, or -1.
  /// A request of more than 64 new tokens must be a chain.
  std::optional<TensorView> parents;
};

/// These mean what they do in `AttentionOptions`. A request's new tokens are its last keys.
struct PagedOptions {
  bool causal = true;
  Window window;  ///< in a draft tree, counted along the token's own path
  std::optional<double> scale;
  std::optional<double> softcap;
  std::optional<TensorView> sinks;
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;
};

/// Checks its arguments as the call does, and returns the bytes that the call needs. They follow
/// from shapes and alignments alone, so one captured graph serves any lengths and page tables.
TILESIEVE_API std::size_t paged_attention_workspace(const PagedTensors& tensors,
                                                    const PagedOptions& options = {});
TILESIEVE_API void paged_attention(const PagedTensors& tensors, const PagedOptions& options,
                                   Workspace workspace, Stream stream = nullptr);

struct AppendTensors {
  TensorView k;  ///< [tokens, kv_heads, head_dim]: bf16, fp16 or fp32
  TensorView v;  ///< [tokens, kv_heads, value_dim]; not read if the cache's values are in its keys
  PagedCache cache;
  TensorView slots;  ///< [tokens], distinct: `page * page_size + offset`. Negative ones are skipped
};

/// Stores new tokens. An e4m3 cache gets `value / scale`, rounded to nearest even and saturated.
TILESIEVE_API void append_kv(const AppendTensors& tensors, Backend backend = Backend::kAuto,
                             Stream stream = nullptr);

/// What an attention call gives for some of the keys.
struct AttentionResult {
  TensorView out;  ///< [batch, rows, heads, value_dim], or without the batch: bf16, fp16 or fp32
  TensorView lse;  ///< fp32 [batch, heads, rows], likewise
};

inline constexpr int kMostMergedParts = 16;

/// Combines results over disjoint keys. Sinks belong in one of the parts. `merged` overlaps none of
/// them, and may have another dtype: with fp32, any number can be merged in stages.
TILESIEVE_API void merge(std::span<const AttentionResult> parts, const AttentionResult& merged,
                         Backend backend = Backend::kAuto, Stream stream = nullptr);

}  // namespace tilesieve
