// `tilesieve trace`.
#include <tvm/ffi/container/array.h>

#include <algorithm>
#include <cstdint>

#include "bindings/ffi.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "lab/trace/recording.hpp"

namespace tilesieve::bindings {
namespace {

const char* kind_of(hw::Stage stage) {
  return stage < hw::Stage::kQk ? "wait" : stage <= hw::Stage::kProduct ? "product" : "work";
}

// Each stage's name and kind.
ffi::Array<ffi::Array<ffi::String>> stage_rows() {
  ffi::Array<ffi::Array<ffi::String>> rows;
  for (const std::string_view name : hw::kStageNames) {
    rows.push_back({{name.data(), name.size()}, kind_of(static_cast<hw::Stage>(rows.size()))});
  }
  return rows;
}

// For each warp: its role, its stamps as bytes, and whether those filled their room.
ffi::Array<ffi::Any> row_of(const hw::WarpStamps& warp) {
  const std::uint32_t* const end = std::ranges::find(warp.stamps, 0U);
  const bool full = end == std::end(warp.stamps);
  // Stamps that found no room overwrote the last one.
  const auto bytes = (end - warp.stamps - (full ? 1 : 0)) * sizeof(std::uint32_t);
  return {ffi::String(warp.role), ffi::Bytes(reinterpret_cast<const char*>(warp.stamps), bytes),
          full};
}

ffi::Array<ffi::Any> record(DLDevice device, unsigned block, int calls, const ffi::Function& work) {
  ffi::Array<ffi::Any> rows;
  if constexpr (kHasCuda) {
    const auto warps = trace::record(device_of(device, "device"), block, calls, [&] { work(); });
    for (const hw::WarpStamps& warp : warps) rows.push_back(row_of(warp));
  } else {
    fail_runtime("this build has no GPU kernels to trace");
  }
  return rows;
}

}  // namespace

TILESIEVE_EXPORT(trace_stages, stage_rows)
TILESIEVE_EXPORT(trace_record, record)

}  // namespace tilesieve::bindings
