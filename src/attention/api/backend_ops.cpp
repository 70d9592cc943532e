#include "attention/api/backend_ops.hpp"

#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/sim_library.hpp"
#include "trace/kernels.hpp"

namespace tilesieve::attn {
namespace {

// Only attention itself has stamps.
[[maybe_unused]] const BackendOps& with_traced_engine(const BackendOps& plain) {
  static const BackendOps traced{trace::in_use->attention, plain.masks, plain.transfer};
  return traced;
}

}  // namespace

const BackendOps& ops_of(Backend backend) {
  if constexpr (kHasCuda) {
    if (backend == Backend::kSm90 && trace::in_use != nullptr) {
      return with_traced_engine(kernel_ops(backend));
    }
    if (backend == Backend::kSm90 || backend == Backend::kSm80) return kernel_ops(backend);
  }
  if (backend == Backend::kSim) {
    static const auto simulated =
        reinterpret_cast<decltype(&tilesieve_sim_ops)>(sim_symbol("tilesieve_sim_ops"));
    return *simulated(simulated_backend());
  }
  static const BackendOps cpu{cpu_engine(), mask::routines_for(Device::cpu()), transfer_on_cpu};
  return cpu;
}

}  // namespace tilesieve::attn
