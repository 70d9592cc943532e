#include "mask/routines.hpp"

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"

namespace tilesieve::mask {

const Routines& routines_for(Device device) {
  if (is_gpu(device)) {
    if (const GpuInfo& gpu = gpu_info(device); !runs_sm80(gpu)) {
      fail_value("masks need the CPU or a GPU of compute capability 8.0 or later, and ", device,
                 " is ", gpu.name);
    }
    if constexpr (kHasCuda) return kernel_routines();
  }
  static constexpr Routines kCpu{
      [](const Rule& rule, const Table& table, void*, Stream) { fill_on_cpu(rule, table); },
      [](const Plan& outline, bool* visible, Stream) { expand_on_cpu(outline, visible); },
      [](const Plan& outline, void* storage, Stream) { return plan_on_cpu(outline, storage); },
      survey_on_cpu,
      pack_on_cpu,
      nullptr};
  return kCpu;
}

}  // namespace tilesieve::mask
