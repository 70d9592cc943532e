#include "attention/provider.hpp"

#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/sim_library.hpp"
#include "trace/kernels.hpp"

namespace tilesieve::attn {
namespace {

// Only attention itself has stamps.
[[maybe_unused]] const Provider& with_traced_engine(const Provider& plain) {
  static const Provider traced{trace::in_use->attention, plain.masks, plain.transfer};
  return traced;
}

}  // namespace

const Provider& provider_of(Backend backend) {
  if constexpr (kHasCuda) {
    if (backend == Backend::kSm90 && trace::in_use != nullptr) {
      return with_traced_engine(kernel_provider(backend));
    }
    if (backend == Backend::kSm90 || backend == Backend::kSm80) return kernel_provider(backend);
  }
  if (backend == Backend::kSim) {
    static const auto simulated =
        reinterpret_cast<decltype(&tilesieve_sim_provider)>(sim_symbol("tilesieve_sim_provider"));
    return *simulated(simulated_backend());
  }
  static const Provider cpu{cpu_engine(), mask::routines_for(Device::cpu()), transfer_on_cpu};
  return cpu;
}

}  // namespace tilesieve::attn
