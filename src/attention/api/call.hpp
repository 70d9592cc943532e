// An attention call whose arguments have been checked.
#pragma once

#include <optional>

#include "attention/problem.hpp"
#include "mask/intervals/rules.hpp"
#include "mask/offsets_check.hpp"
#include "mask/plan.hpp"
#include "tilesieve/attention.hpp"

namespace tilesieve::attn {

// What a public function received.
struct Arguments {
  const AttentionTensors& tensors;
  const AttentionOptions& options;
  const AttentionGradients* gradients = nullptr;  // in a backward call
  const PackedSequences* sequences = nullptr;     // in a varlen call
};

struct Call : Arguments {
  Extents size;  // any of them may be 0 here
  float scale = 1;
  float softcap = 0;
  mask::Reach reach;         // `causal` and `window`
  bool has_one_band = true;  // if not, `packing` applies the reach
  std::optional<mask::rule::Sequences> packing;
  Backend backend = Backend::kCpu;
};

// Checks q, k and v alone, so that results can be allocated for them. `packed`: no batch axis.
Extents check_inputs(const TensorView& q, const TensorView& k, const TensorView& v, bool packed);

// Checks everything but the tensors' memory, and chooses the back end.
Call check_call(const Arguments& arguments);

// Checks the rest: addresses, and offsets that the host can read. On a GPU, it throws what the GPU
// has found in an earlier call.
void check_memory(const Call& call);

float checked_scale(std::optional<double> scale, int head_dim);
float checked_softcap(std::optional<double> softcap);  // 0 for none

// A tensor of fp32 or q's dtype, on q's device.
void require_numbers(const TensorView& view, const char* name, const TensorView& q);

// Of a varlen call.
mask::OffsetsCheck offsets_check(const Call& call);

}  // namespace tilesieve::attn
