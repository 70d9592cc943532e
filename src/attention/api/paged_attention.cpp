#include <algorithm>

#include "attention/api/backend_ops.hpp"
#include "attention/api/call.hpp"
#include "attention/api/serving_arguments.hpp"
#include "attention/api/staging.hpp"
#include "attention/serving/bad_values.hpp"
#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/sim_library.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/band.hpp"
#include "tilesieve/runtime.hpp"
#include "tilesieve/serving.hpp"

namespace tilesieve {
namespace attn {
namespace {

Extents checked_extents(const PagedTensors& tensors) {
  const TensorView& q = tensors.q;
  const TensorView& k = tensors.cache.k;
  const Extents size{.batch = 1,
                     .q_len = mask::checked_length(q.shape[0], "q's length"),
                     .kv_len = 1,
                     .heads = mask::checked_count(q.shape[1], "q"),
                     .kv_heads = static_cast<int>(k.shape[2]),
                     .head_dim = static_cast<int>(k.shape[3]),
                     .value_dim = static_cast<int>(tensors.cache.v.shape[3])};
  if (size.heads % size.kv_heads != 0) {
    fail_value("q's ", size.heads, " heads must be a multiple of k_cache's ", size.kv_heads,
               " heads; the shapes are ", shape_text(q), " and ", shape_text(k));
  }
  if (q.shape[0] * q.shape[1] > kMostPagedRows) {
    fail_value("q has shape ", shape_text(q), "; at most 2^29 tokens x heads are accepted");
  }
  return size;
}

void check_results(const PagedTensors& tensors, const Extents& size) {
  const auto require = [&](const TensorView& view, const char* name, DType dtype,
                           std::initializer_list<std::int64_t> shape) {
    require_device(view, name, tensors.q.device, "q");
    require_dtype(view, name, dtype);
    require_shape(view, name, shape);
  };
  require(tensors.out, "out", tensors.q.dtype, {size.q_len, size.heads, size.value_dim});
  if (tensors.lse) require(*tensors.lse, "lse", DType::kFloat32, {size.heads, size.q_len});
}

Requests checked_requests(const PagedTensors& tensors, const PagedOptions& options) {
  const Leader leader{tensors.q, "q"};
  const TensorView& table = tensors.page_table;
  require_axes(table, "page_table", 2, "[requests, max_pages]");
  Requests requests{.count = mask::checked_length(table.shape[0], "page_table's length"),
                    .tokens = static_cast<int>(tensors.q.shape[0]),
                    .pages = static_cast<int>(tensors.cache.k.shape[0]),
                    .page_size = static_cast<int>(tensors.cache.k.shape[1])};
  const std::int64_t most_pages = std::min<std::int64_t>(table.shape[1], mask::kMaxLength);
  requests.capacity =
      static_cast<int>(std::min<std::int64_t>(most_pages * requests.page_size, mask::kMaxLength));
  const mask::Reach reach = mask::reach_of(options.window, options.causal);
  requests.band = {-mask::to_row(reach.right), mask::to_row(reach.left)};

  requests.page_table =
      checked_indices(table, "page_table", leader, {table.shape[0], table.shape[1]});
  requests.lengths = checked_indices(tensors.kv_lens, "kv_lens", leader, {requests.count});
  if (tensors.cu_seqlens_q) {
    requests.offsets =
        checked_indices(*tensors.cu_seqlens_q, "cu_seqlens_q", leader, {requests.count + 1});
  } else if (requests.tokens != requests.count) {
    fail_value("without cu_seqlens_q, q must have one token for each of page_table's ",
               requests.count, " requests, got ", requests.tokens);
  }
  if (tensors.parents) {
    if (!options.causal) fail_value("parents needs causal=True, got False");
    requests.parents = checked_indices(*tensors.parents, "parents", leader, {requests.tokens});
  }
  return requests;
}

// Checks everything but the tensors' memory. The problem has no operands yet.
PagedProblem checked_problem(const PagedTensors& tensors, const PagedOptions& options) {
  const TensorView& q = tensors.q;
  require_axes(q, "q", 3, "[tokens, heads, head_dim]");
  require_floats(q, "q");
  const auto [keys, values] = checked_cache(tensors.cache, {q, "q"});
  const Extents size = checked_extents(tensors);
  check_results(tensors, size);
  if (options.sinks) {
    require_numbers(*options.sinks, "sinks", q);
    require_shape(*options.sinks, "sinks", {size.heads});
  }
  ForwardProblem forward{q.dtype, size, checked_scale(options.scale, size.head_dim),
                         checked_softcap(options.softcap)};
  forward.batch_invariant = options.batch_invariant;
  return {forward, checked_requests(tensors, options), keys, values};
}

void check_addresses(const PagedTensors& tensors, const PagedOptions& options) {
  require_readable(tensors.q, "q");
  check_cache_memory(tensors.cache, require_readable);
  require_readable(tensors.page_table, "page_table");
  require_readable(tensors.kv_lens, "kv_lens");
  if (tensors.cu_seqlens_q) require_readable(*tensors.cu_seqlens_q, "cu_seqlens_q");
  if (tensors.parents) require_readable(*tensors.parents, "parents");
  if (options.sinks) require_readable(*options.sinks, "sinks");
  require_writable(tensors.out, "out");
  if (tensors.lse) require_writable(*tensors.lse, "lse");
}

// A checked call, laid out in a workspace. With a null one, it can be measured but not run.
class PagedCall {
 public:
  PagedCall(const PagedTensors& tensors, const PagedOptions& options, void* workspace)
      : problem_(checked_problem(tensors, options)),
        device_(tensors.q.device),
        backend_(choose_backend(
            options.backend, device_,
            {tensors.q.dtype == DType::kFloat32 ? "it takes bfloat16 or float16, and q is float32"
                                                : ""})),
        ops_(ops_of(backend_)),
        staging_(workspace, ops_.engine.requirements().alignment) {
    const Extents& size = problem_.forward.size;
    if (size.is_wide() && !ops_.engine.requirements().wide_heads) {
      fail_value("backend '", backend_name(backend_), "' accepts head dims up to ",
                 kMostUsualChannels, ", got ", size.head_dim, " for q and k_cache and ",
                 size.value_dim, " for v_cache; wider heads need a Hopper GPU or the CPU");
    }
    if (has_rows()) lay_out(tensors, options);
  }

  [[nodiscard]] std::size_t workspace_bytes() const { return staging_.bytes(); }

  void run(Stream stream) {
    const DeviceGuard guard(device_);
    problem_.complaints = complaints_on(device_);
    if (is_gpu(device_)) {
      raise_late_errors();
    } else if (const LateError error = first_error<hw::OneThread>(problem_); error.explain) {
      fail_value(error.explain(error));
    }
    if (!has_rows()) return;
    if (backend_ == Backend::kSim) require_simulable(tiles(), "heads x new tokens x kv_lens");
    for (const Transfer& copy : staging_.copies_in()) ops_.transfer(copy, stream);
    ops_.serving.attend(problem_, own_workspace_, stream);
    for (const Transfer& copy : staging_.copies_out()) ops_.transfer(copy, stream);
  }

 private:
  [[nodiscard]] bool has_rows() const {
    return problem_.forward.size.q_len > 0 && problem_.forward.size.heads > 0;
  }

  void lay_out(const PagedTensors& tensors, const PagedOptions& options) {
    const Requirements needs = ops_.engine.requirements();
    ForwardProblem& forward = problem_.forward;
    Extents& size = forward.size;
    const int multiple = std::max(needs.alignment / size_of(forward.dtype), 1);
    size.head_dim = round_up(size.head_dim, multiple);
    size.value_dim = round_up(size.value_dim, multiple);
    Role role = Role::kInput;
    if (needs.positive_forward_scale && forward.scale <= 0) {
      role = forward.scale == 0 ? Role::kZeroedInput : Role::kNegatedInput;
      forward.scale = forward.scale == 0 ? 1 : -forward.scale;
    }
    forward.q = staging_.operand(tensors.q, role, size.q_len, size.head_dim);
    forward.out = staging_.operand(tensors.out, Role::kOutput, size.q_len, size.value_dim);
    forward.sinks = staging_.floats(options.sinks, Role::kInput);
    forward.lse = staging_.floats(tensors.lse, Role::kOutput);
    own_workspace_ = staging_.reserve(ops_.serving.workspace(problem_));
  }

  // Of 128 x 128 scores, where the host can read the lengths.
  [[nodiscard]] double tiles() const {
    const Extents& size = problem_.forward.size;
    double count = 0;
    for (int index = 0; index < problem_.requests.count; ++index) {
      const Request request = problem_.requests.at(index);
      count += 1.0 * size.kv_heads * ceil_div(request.rows.size() * size.group_size(), 128) *
               ceil_div(problem_.requests.seen_by_any(request, request.rows).size(), 128);
    }
    return count;
  }

  PagedProblem problem_;
  Device device_;
  Backend backend_;
  const BackendOps& ops_;
  Staging staging_;
  void* own_workspace_ = nullptr;  // the back end's
};

}  // namespace
}  // namespace attn

std::size_t paged_attention_workspace(const PagedTensors& tensors, const PagedOptions& options) {
  return attn::PagedCall(tensors, options, nullptr).workspace_bytes();
}

void paged_attention(const PagedTensors& tensors, const PagedOptions& options, Workspace workspace,
                     Stream stream) {
  attn::PagedCall call(tensors, options, workspace.data);
  attn::check_addresses(tensors, options);
  const std::size_t available = workspace.data == nullptr ? 0 : workspace.bytes;
  if (available < call.workspace_bytes()) {
    fail_value("workspace has ", available, " bytes, but this call needs ", call.workspace_bytes());
  }
  call.run(stream);
}

}  // namespace tilesieve
