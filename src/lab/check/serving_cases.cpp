// The serving kernels, reached only as the dispatcher reaches them.
#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "attention/serving/problem.hpp"
#include "hw/sim/fault.hpp"
#include "lab/check/kernel_under_test.hpp"

namespace tilesieve::lab {
namespace {

using hw::sim::text;

enum class Spoiled : std::uint8_t { kNothing, kPage, kLength, kOffset, kParent };

struct Workload {
  const char* name;
  std::vector<std::pair<int, int>> requests;  // new tokens, and all keys
  int page_size = 16;
  bool fp8 = false;
  bool splits = false;
  bool segments = false;
  bool packed = false;  // as attention_varlen passes it
  bool trees = false;
  int window = mask::kFar;
  int trimmed = 0;  // channels
  Spoiled spoiled = Spoiled::kNothing;
  bool is_slow = false;  // so only the cheapest variant runs it
};

const std::vector<Workload>& workloads() {
  static const std::vector<Workload> all = {
      {.name = "1-tile", .requests = {{1, 20}}},
      {.name = "short-items",
       .requests = {{1, 9}, {1, 0}, {0, 5}, {2, 30}, {1, 1}, {3, 3}, {1, 7}}},
      {.name = "2-laps", .requests = {{1, 1150}}},
      {.name = "small-pages", .requests = {{1, 700}, {2, 100}}, .page_size = 3},
      {.name = "fp8", .requests = {{1, 700}, {2, 100}}, .fp8 = true},
      {.name = "fp8-short-items",
       .requests = {{1, 9}, {1, 0}, {2, 30}, {1, 1}, {1, 7}},
       .fp8 = true},
      {.name = "fp8-small-pages", .requests = {{1, 300}}, .page_size = 3, .fp8 = true},
      {.name = "splits", .requests = {{1, 90}, {3, 700}}, .splits = true},
      {.name = "split-segments", .requests = {{1, 1200}}, .splits = true, .segments = true},
      {.name = "folded-segments", .requests = {{1, 2200}}, .segments = true},
      {.name = "packed", .requests = {{1, 300}, {0, 5}, {2, 30}}, .splits = true, .packed = true},
      {.name = "windows", .requests = {{1, 400}, {5, 300}, {1, 700}}, .window = 140},
      {.name = "trees", .requests = {{20, 140}, {4, 9}}, .trees = true},
      {.name = "unaligned", .requests = {{1, 130}}, .trimmed = 3},
      {.name = "bad-page", .requests = {{1, 300}}, .splits = true, .spoiled = Spoiled::kPage},
      {.name = "bad-length", .requests = {{1, 20}}, .spoiled = Spoiled::kLength},
      {.name = "bad-offset", .requests = {{2, 20}}, .trees = true, .spoiled = Spoiled::kOffset},
      {.name = "bad-parent", .requests = {{2, 20}}, .trees = true, .spoiled = Spoiled::kParent},
      {.name = "long-items", .requests = {{1, 700}, {1, 650}, {1, 660}}},
      {.name = "4-runs", .requests = {{1, 12500}}, .page_size = 128, .is_slow = true},
  };
  return all;
}

struct Variant {
  const attn::ServingOps& (*ops)();
  DType dtype;
  int head_dim;
  int value_dim;
  int group;  // with many heads, no call suits the narrow tiles
  bool is_latent = false;
};

attn::Indices indices(Tensors& tensors, const char* name, const std::vector<int>& values,
                      int row_stride = 0) {
  int* const stored = tensors.input<int>(name, values.size());
  std::ranges::copy(values, stored);
  return {stored, false, 1, row_stride};
}

attn::Requests requests_of(Tensors& tensors, const Workload& workload) {
  attn::Requests requests{.count = static_cast<int>(workload.requests.size()),
                          .page_size = workload.page_size,
                          .band = {0, workload.window}};
  int columns = 0;
  for (const auto& [fresh, length] : workload.requests)
    columns = std::max(columns, ceil_div(length, workload.page_size));
  std::vector<int> table;
  std::vector<int> lengths;
  std::vector<int> offsets{0};
  std::vector<int> parents;
  for (const auto& [fresh, length] : workload.requests) {
    for (int column = 0; column < columns; ++column)
      table.push_back(column * workload.page_size < length ? requests.pages++ : -1);
    for (int node = 0; node < fresh; ++node) parents.push_back((node + 1) / 2 - 1);
    lengths.push_back(length);
    offsets.push_back(requests.tokens += fresh);
  }
  if (workload.spoiled == Spoiled::kPage) table.back() = requests.pages;
  if (workload.spoiled == Spoiled::kLength) lengths.back() = INT32_MAX;
  if (workload.spoiled == Spoiled::kOffset) offsets.back() = INT32_MAX;
  if (workload.spoiled == Spoiled::kParent) parents.back() = INT32_MAX;
  requests.capacity = columns * workload.page_size;
  if (workload.packed) {
    std::vector<int> firsts{0};
    for (const int length : lengths) firsts.push_back(firsts.back() + length);
    requests.key_offsets = indices(tensors, "cu_seqlens_k", firsts);
    requests.page_size = requests.capacity = firsts.back();
    requests.pages = 1;
    ++requests.count;
  }
  requests.page_table = indices(tensors, "page_table", table, columns);
  requests.lengths = indices(tensors, "kv_lens", lengths);
  requests.offsets = indices(tensors, "cu_seqlens_q", offsets);
  if (workload.trees) requests.parents = indices(tensors, "parents", parents);
  return requests;
}

attn::Strided laid_out(void* data, DType dtype, const attn::Strided::Index& shape) {
  return {data, dtype, shape, {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1}};
}

// Values steer no synchronisation, so any will do.
void attend(Tensors& tensors, const Variant& variant, const Workload& workload) {
  attn::PagedProblem problem{.requests = requests_of(tensors, workload)};
  const attn::Requests& requests = problem.requests;
  const auto cache = [&](const char* name, int channels) {
    channels -= workload.trimmed;
    const std::size_t count = std::size_t{1} * requests.pages * requests.page_size * channels;
    void* const data = workload.fp8 ? tensors.input<std::uint8_t>(name, count)
                                    : tensors.gaussian(name, variant.dtype, count);
    return attn::Pages::of(laid_out(data, workload.fp8 ? DType::kFloat8E4M3 : variant.dtype,
                                    {requests.pages, requests.page_size, 1, channels}),
                           {});
  };
  problem.keys = cache("k_cache", variant.head_dim);
  problem.values = variant.is_latent ? problem.keys : cache("v_cache", variant.value_dim);
  problem.values.tensor.shape[3] = variant.value_dim - workload.trimmed;

  attn::ForwardProblem& forward = problem.forward;
  const int heads = variant.group;
  const std::size_t rows = std::size_t{1} * requests.tokens * heads;
  forward = {
      variant.dtype, {1, requests.tokens, 1, heads, 1, variant.head_dim, variant.value_dim}, 0.1F};
  forward.batch_invariant = workload.segments;
  forward.q = {tensors.gaussian("q", variant.dtype, rows * variant.head_dim), 0,
               heads * variant.head_dim, variant.head_dim};
  const std::size_t elements = rows * variant.value_dim;
  forward.out = {tensors.output("out", elements * sizeof(BFloat16)), 0, heads * variant.value_dim,
                 variant.value_dim};
  forward.lse = static_cast<float*>(tensors.output("lse", rows * sizeof(float)));
  problem.may_split = workload.splits;
  const attn::ServingOps& ops = variant.ops();
  ops.attend(problem, tensors.scratch("the workspace", ops.workspace(problem)), nullptr);

  const auto* const out = static_cast<const std::int16_t*>(forward.out.data);
  const std::size_t nans = std::count(out, out + elements, -1);
  if (nans != (workload.spoiled == Spoiled::kNothing ? 0 : elements)) {
    throw hw::sim::Fault(hw::sim::Hazard::kMisuse,
                         text(nans, " of out's ", elements, " elements are marked as spoiled"));
  }
}

KernelUnderTest paged_under_test(const char* kernel, const Variant& variant) {
  const bool is_bfloat16 = variant.dtype == DType::kBFloat16;
  KernelUnderTest tested{.name = text(kernel, is_bfloat16 ? "/bf16/" : "/fp16/", variant.head_dim,
                                      'x', variant.value_dim, variant.group > 1 ? "" : "-narrow",
                                      variant.is_latent ? "-latent" : ""),
                         .distinct = is_bfloat16};
  for (const Workload& workload : workloads()) {
    // Other kernels deal with bad values, and the dtype matters only to the conversion from FP8.
    if (workload.spoiled != Spoiled::kNothing && variant.head_dim != 128) continue;
    if (!is_bfloat16 && !workload.fp8) continue;
    if (workload.is_slow && (variant.head_dim > 64 || variant.group > 1)) continue;
    tested.cases.push_back(
        {workload.name, [=, &workload](Tensors& tensors) { attend(tensors, variant, workload); }});
  }
  return tested;
}

// Fills a cache of two pages, and then once more with a slot that does not exist.
void append(Tensors& tensors) {
  const auto fresh = [&](const char* name) {
    return laid_out(tensors.gaussian(name, DType::kBFloat16, 4 * 20), DType::kBFloat16,
                    {1, 4, 1, 20});
  };
  const auto cache = [&](const char* name) {
    return attn::Pages::of(
        laid_out(tensors.output(name, 4 * 20), DType::kFloat8E4M3, {2, 2, 1, 20}), {});
  };
  attn::AppendProblem problem{fresh("k"), fresh("v"), cache("k_cache"), cache("v_cache"),
                              indices(tensors, "slots", {2, 0, 3, 1})};
  attn::append_on_gpu(problem, nullptr);
  problem.slots = indices(tensors, "bad slots", {1, -1, 4, INT32_MAX});
  attn::append_on_gpu(problem, nullptr);
}

const RegisterKernels kServing([] {
  constexpr int kManyHeads = 40;
  std::vector<KernelUnderTest> all = {{.name = "append_kv", .cases = {{"fp8", append}}}};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int dim : {64, 128})
      all.push_back(paged_under_test("paged", {attn::sm90_serving, dtype, dim, dim, 1}));
    for (const auto& [head_dim, value_dim] :
         {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}, {576, 512}}) {
      all.push_back(
          paged_under_test("paged", {attn::sm90_serving, dtype, head_dim, value_dim, kManyHeads}));
      all.back().distinct &= head_dim == 128 || head_dim == 256;
    }
    for (const int group : {kManyHeads, 1})
      all.push_back(paged_under_test("paged", {attn::sm90_serving, dtype, 576, 512, group, true}));
    for (const int dim : {64, 128, 256}) {
      all.push_back(paged_under_test("sm80_paged", {attn::sm80_serving, dtype, dim, dim, 3}));
      all.back().distinct &= dim == 128;
    }
  }
  return all;
});

}  // namespace
}  // namespace tilesieve::lab
