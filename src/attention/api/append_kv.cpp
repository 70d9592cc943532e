#include "attention/api/backend_ops.hpp"
#include "attention/api/serving_arguments.hpp"
#include "attention/api/staging.hpp"
#include "attention/serving/bad_values.hpp"
#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "tilesieve/serving.hpp"

namespace tilesieve {

void append_kv(const AppendTensors& tensors, Backend backend, Stream stream) {
  const auto& [k, v, cache, slots] = tensors;
  attn::require_axes(k, "k", 3, "[tokens, kv_heads, head_dim]");
  attn::require_floats(k, "k");
  const int tokens = mask::checked_length(k.shape[0], "k's length");
  const attn::Leader leader{k, "k"};
  const auto [keys, values] = attn::checked_cache(cache, leader);
  require_shape(k, "k", {tokens, cache.k.shape[2], cache.k.shape[3]});
  require_shape(v, "v", {tokens, cache.v.shape[2], cache.v.shape[3]});
  require_device(v, "v", k.device, "k");
  require_dtype(v, "v", k.dtype);
  attn::AppendProblem problem{attn::strided(k), attn::strided(v), keys, values,
                              attn::checked_indices(slots, "slots", leader, {tokens})};
  if (values.lies_in(keys)) problem.v.shape[3] = 0;
  const attn::BackendOps& ops = attn::ops_of(choose_backend(backend, k.device));

  require_readable(k, "k");
  require_readable(v, "v");
  require_readable(slots, "slots");
  attn::check_cache_memory(cache, require_writable);
  const DeviceGuard guard(k.device);
  problem.complaints = attn::complaints_on(k.device);
  if (is_gpu(k.device)) {
    raise_late_errors();
  } else {
    const attn::AppendCheck check{problem};
    for (int index = 0; index < check.count(); ++index) {
      if (!check.is_bad(index)) continue;
      const LateError error = check.error_at(index);
      fail_value(error.explain(error));
    }
  }
  if (tokens > 0) ops.serving.append(problem, stream);
}

}  // namespace tilesieve
