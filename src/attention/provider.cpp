#include "attention/provider.hpp"

#include "core/device.hpp"
#include "core/sim_library.hpp"

namespace tilesieve::attn {

const Provider& provider_of(Backend backend) {
  if constexpr (kHasCuda) {
    if (backend == Backend::kSm90) return kernel_provider();
  }
  if (backend == Backend::kSim) {
    static const Provider* const simulated =
        reinterpret_cast<decltype(&tilesieve_sim_provider)>(sim_symbol("tilesieve_sim_provider"))();
    return *simulated;
  }
  static const Provider cpu{cpu_engine(), mask::routines_for(Device::cpu()), transfer_on_cpu};
  return cpu;
}

}  // namespace tilesieve::attn
