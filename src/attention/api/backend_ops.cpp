#include "attention/api/backend_ops.hpp"

#include <optional>

#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/override.hpp"
#include "core/sim_library.hpp"

namespace tilesieve::attn {
namespace {

// Holds until this thread asks for another engine.
[[maybe_unused]] const BackendOps& with_engine(const Engine& engine, const BackendOps& plain) {
  thread_local std::optional<BackendOps> ops;
  if (!ops || &ops->engine != &engine)
    ops.emplace(BackendOps{engine, plain.masks, plain.transfer, plain.serving});
  return *ops;
}

}  // namespace

const BackendOps& ops_of(Backend backend) {
  if constexpr (kHasCuda) {
    const Engine* const other = Override<Engine>::current();
    if (backend == Backend::kSm90 && other != nullptr) {
      return with_engine(*other, kernel_ops(backend));
    }
    if (backend == Backend::kSm90 || backend == Backend::kSm80) return kernel_ops(backend);
  }
  if (backend == Backend::kSim) {
    static const auto simulated =
        reinterpret_cast<decltype(&tilesieve_sim_ops)>(sim_symbol("tilesieve_sim_ops"));
    return *simulated(simulated_backend());
  }
  static const BackendOps cpu{cpu_engine(), mask::routines_for(Device::cpu()), transfer_on_cpu,
                              cpu_serving()};
  return cpu;
}

}  // namespace tilesieve::attn
