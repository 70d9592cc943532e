// Checks the arguments that the serving calls share. Errors name the argument.
#pragma once

#include <initializer_list>

#include "attention/serving/problem.hpp"
#include "tilesieve/serving.hpp"

namespace tilesieve::attn {

// The argument that sets a call's device and dtype.
struct Leader {
  const TensorView& view;
  const char* name;
};

// `axes` names them: "[tokens, heads, head_dim]".
void require_axes(const TensorView& view, const char* name, int rank, const char* axes);

// bf16, fp16 or fp32.
void require_floats(const TensorView& view, const char* name);

bool holds_indices(const TensorView& view);
Indices indices_of(const TensorView& view);

Indices checked_indices(const TensorView& view, const char* name, const Leader& leader,
                        std::initializer_list<std::int64_t> shape);

struct CheckedCache {
  Pages keys, values;
};

// The last axis of `leader` is the head dim.
CheckedCache checked_cache(const PagedCache& cache, const Leader& leader);

// `require` is require_readable or require_writable.
void check_cache_memory(const PagedCache& cache,
                        void (*require)(const TensorView&, std::string_view));

}  // namespace tilesieve::attn
