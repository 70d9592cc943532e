#include "core/backend.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/sim_library.hpp"
#include "core/views.hpp"
#include "tilesieve/runtime.hpp"

namespace tilesieve {
namespace {

constexpr std::array<std::string_view, 5> kNames{"auto", "sm90", "cpu", "sim", "sm80"};
constexpr std::array kFastestFirst{Backend::kSm90, Backend::kSm80, Backend::kCpu, Backend::kSim};

std::string quoted_names(const std::vector<Backend>& list) {
  std::string text;
  for (const Backend backend : list) {
    text.append(text.empty() ? "'" : ", '").append(backend_name(backend)).append("'");
  }
  return text.empty() ? "none" : text;
}

std::string instead(const GpuInfo& gpu) {
  return ", and this one is " + gpu.name + " (compute capability " +
         std::to_string(gpu.compute_capability / 10) + "." +
         std::to_string(gpu.compute_capability % 10) + ")";
}

// Why `backend` cannot serve; empty if it can.
std::string obstacle(Backend backend, const GpuInfo* gpu, const Needs& needs) {
  if (backend == Backend::kSm90 || backend == Backend::kSm80) {
    if (gpu == nullptr) return "it takes CUDA tensors";
    if (backend == Backend::kSm90 && !runs_sm90(*gpu))
      return "it needs a Hopper GPU" + instead(*gpu);
    if (backend == Backend::kSm80 && gpu->compute_capability < needs.sm80_from) {
      return std::string(needs.sm80_rule) + (runs_sm90(*gpu) ? "" : instead(*gpu));
    }
  } else if (gpu != nullptr) {
    return "it takes CPU tensors";
  }
  if (backend != Backend::kCpu && !needs.cpu_only.empty()) return std::string(needs.cpu_only);
  if (backend == Backend::kSim && !has_sim_library()) return "libtilesieve_sim.so is not installed";
  return {};
}

}  // namespace

std::string_view backend_name(Backend backend) {
  const auto index = static_cast<std::size_t>(backend);
  if (index >= kNames.size()) fail_value("backend ", index, " is not a member of Backend");
  return kNames[index];
}

Backend backend_from_name(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    fail_value("backend must be 'auto', 'sm90', 'sm80', 'cpu' or 'sim', got '", name,
               "'; on this machine these run: ", quoted_names(backends()));
  }
  return static_cast<Backend>(found - kNames.begin());
}

std::vector<Backend> backends() {
  std::vector<Backend> found;
  if (std::ranges::any_of(gpus(), runs_sm90)) found.push_back(Backend::kSm90);
  if (std::ranges::any_of(gpus(), runs_sm80)) found.push_back(Backend::kSm80);
  found.push_back(Backend::kCpu);
  if (has_sim_library()) found.push_back(Backend::kSim);
  return found;
}

Backend choose_backend(Backend wanted, Device device, const Needs& needs) {
  return choose_backend_for(wanted, is_gpu(device) ? &gpu_info(device) : nullptr, needs);
}

Backend choose_backend_for(Backend wanted, const GpuInfo* gpu, const Needs& needs) {
  Backend backend = wanted;
  if (wanted == Backend::kAuto) {
    backend = gpu == nullptr ? Backend::kCpu : runs_sm90(*gpu) ? Backend::kSm90 : Backend::kSm80;
  }
  const std::string_view name = backend_name(backend);
  const std::string reason = obstacle(backend, gpu, needs);
  if (reason.empty()) return backend;
  std::vector<Backend> able;
  for (const Backend other : kFastestFirst) {
    if (obstacle(other, gpu, needs).empty()) able.push_back(other);
  }
  fail(reason == needs.cpu_only ? Error::Kind::kType : Error::Kind::kValue, "backend '", name,
       "' cannot serve these tensors on ", gpu == nullptr ? Device::cpu() : gpu->device, ": ",
       reason, ". Back ends that can: ", quoted_names(able));
}

Backend simulated_backend() {
  const char* setting = std::getenv("TILESIEVE_SIM_KERNELS");
  const std::string_view name = setting == nullptr ? "" : setting;
  if (name.empty() || name == "sm90") return Backend::kSm90;
  if (name == "sm80") return Backend::kSm80;
  fail_value("TILESIEVE_SIM_KERNELS must be 'sm90' or 'sm80', got '", name, "'");
}

}  // namespace tilesieve
