#include "attention/api/varlen_decoding.hpp"

#include <cstdint>

#include "attention/api/serving_arguments.hpp"
#include "mask/band.hpp"

namespace tilesieve::attn {
namespace {

// A long sequence's bits must not depend on its neighbours, and so not on which kernels they
// choose. Both give the same where their key tiles lie alike.
bool keeps_bits(const ForwardProblem& problem, const Engine& engine) {
  if (problem.size.q_len <= kFewQueries || problem.batch_invariant) return true;
  ForwardProblem invariant = problem;
  invariant.batch_invariant = true;
  return !problem.masking.has_window &&
         engine.forward_tiling(problem).tile.keys == engine.forward_tiling(invariant).tile.keys;
}

bool is_decoding_step(const Call& call, const ForwardProblem& problem) {
  // With fewer it may well be training, whose backward pass would have to repeat it.
  constexpr std::int64_t kLeastKeysPerQuery = 32;
  const Extents& size = call.size;
  // A backward call has no max_logit, but repeats the forward pass in either case.
  return call.backend != Backend::kCpu && call.packing && call.sequences->cu_seqlens_k &&
         holds_indices(call.sequences->cu_seqlens_q) &&
         holds_indices(*call.sequences->cu_seqlens_k) && !problem.is_modified() &&
         problem.precision == Precision::kNative &&
         size.kv_len >= kLeastKeysPerQuery * size.q_len &&
         size.q_len <= std::int64_t{kFewQueries} * call.packing->count &&
         std::int64_t{size.q_len} * size.heads <= kMostPagedRows;
}

}  // namespace

std::optional<PagedProblem> as_decoding_step(const Call& call, const ForwardProblem& problem,
                                             const Engine& engine) {
  if (!is_decoding_step(call, problem) || !keeps_bits(problem, engine)) return {};
  const Extents& size = problem.size;
  const auto one_page = [&](const Operand& operand, int channels) {
    return Pages::of({operand.data,
                      problem.dtype,
                      {1, size.kv_len, size.kv_heads, channels},
                      {0, operand.row_stride, operand.head_stride, 1}},
                     {});
  };
  PagedProblem step{problem,
                    {.count = call.packing->count + 1,
                     .tokens = size.q_len,
                     .pages = 1,
                     .page_size = size.kv_len,
                     .capacity = size.kv_len,
                     .band = {-mask::to_row(call.reach.right), mask::to_row(call.reach.left)},
                     .offsets = indices_of(call.sequences->cu_seqlens_q),
                     .key_offsets = indices_of(*call.sequences->cu_seqlens_k)},
                    one_page(problem.k, size.head_dim),
                    one_page(problem.v, size.value_dim)};
  step.forward.residual = nullptr;
  return step;
}

}  // namespace tilesieve::attn
