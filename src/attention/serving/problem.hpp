// Checked serving calls, as the back ends receive them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/kv/pages.hpp"
#include "attention/kv/requests.hpp"
#include "attention/problem.hpp"
#include "attention/strided.hpp"
#include "core/late_errors.hpp"
#include "hw/types.hpp"
#include "tilesieve/serving.hpp"

namespace tilesieve::attn {

// Where a GPU reports bad values, and the host's functions that put each kind into words.
struct Complaints {
  using Explain = decltype(LateError::explain);

  LateErrorSlot* slot = nullptr;  // null where the caller checks the values
  Explain offset{}, length{}, page{}, parent{}, scale{}, cache_slot{};
};

// Tokens x heads. Kernels number their work items in int32.
inline constexpr int kMostPagedRows = 1 << 29;

struct PagedProblem {
  // One batch entry, whose rows are all the tokens. It has no `k`, `v` or mask.
  ForwardProblem forward;
  Requests requests;
  Pages keys, values;
  Complaints complaints;
  bool may_split = true;  // the checker needs long items from small calls
};

struct AppendProblem {
  Strided k, v;  // [1, tokens, kv_heads, channels]; `v` may have no channels
  Pages keys, values;
  Indices slots;
  Complaints complaints;
};

struct MergeProblem {
  struct Part {
    Strided out;  // [batch, rows, heads, channels]
    Strided lse;  // [1, batch, heads, rows]
  };
  hw::Array<Part, kMostMergedParts> parts;
  int count;
  Part merged;
};

// As for an Engine, whose requirements `q` and `out` meet. Calls have at least one row.
struct ServingOps {
  std::size_t (*workspace)(const PagedProblem& problem);
  void (*attend)(const PagedProblem& problem, void* workspace, Stream stream);
  void (*append)(const AppendProblem& problem, Stream stream);
  void (*merge)(const MergeProblem& problem, Stream stream);
};

const ServingOps& cpu_serving();

// Defined in the main library when it is built with CUDA, and again in the simulator's library.
const ServingOps& sm90_serving();
const ServingOps& sm80_serving();
void append_on_gpu(const AppendProblem& problem, Stream stream);
void merge_on_gpu(const MergeProblem& problem, Stream stream);

}  // namespace tilesieve::attn
