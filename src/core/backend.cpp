#include "core/backend.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/sim_library.hpp"
#include "core/views.hpp"
#include "tilesieve/runtime.hpp"

namespace tilesieve {
namespace {

constexpr std::array<std::string_view, 4> kNames{"auto", "sm90", "cpu", "sim"};
constexpr std::array kFastestFirst{Backend::kSm90, Backend::kCpu, Backend::kSim};

std::string quoted_names(const std::vector<Backend>& list) {
  std::string text;
  for (const Backend backend : list) {
    text.append(text.empty() ? "'" : ", '").append(backend_name(backend)).append("'");
  }
  return text.empty() ? "none" : text;
}

// Why `backend` cannot serve; empty if it can.
std::string obstacle(Backend backend, Device device, std::string_view cpu_only) {
  if (backend == Backend::kSm90) {
    if (!is_gpu(device)) return "it takes CUDA tensors";
    if (const GpuInfo& gpu = gpu_info(device); !has_kernels_for(gpu)) {
      return "it needs a Hopper GPU, and this one is " + gpu.name;
    }
  } else if (is_gpu(device)) {
    return "it takes CPU tensors";
  }
  if (backend != Backend::kCpu && !cpu_only.empty()) return std::string(cpu_only);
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
    fail_value("backend must be 'auto', 'sm90', 'cpu' or 'sim', got '", name,
               "'; on this machine these run: ", quoted_names(backends()));
  }
  return static_cast<Backend>(found - kNames.begin());
}

std::vector<Backend> backends() {
  std::vector<Backend> found;
  if (std::ranges::any_of(gpus(), has_kernels_for)) found.push_back(Backend::kSm90);
  found.push_back(Backend::kCpu);
  if (has_sim_library()) found.push_back(Backend::kSim);
  return found;
}

Backend choose_backend(Backend wanted, Device device, std::string_view cpu_only) {
  const Backend fastest = is_gpu(device) ? Backend::kSm90 : Backend::kCpu;
  const Backend backend = wanted == Backend::kAuto ? fastest : wanted;
  const std::string_view name = backend_name(backend);
  const std::string reason = obstacle(backend, device, cpu_only);
  if (reason.empty()) return backend;
  std::vector<Backend> able;
  for (const Backend other : kFastestFirst) {
    if (obstacle(other, device, cpu_only).empty()) able.push_back(other);
  }
  fail(reason == cpu_only ? Error::Kind::kType : Error::Kind::kValue, "backend '", name,
       "' cannot serve these tensors on ", device, ": ", reason,
       ". Back ends that can: ", quoted_names(able));
}

}  // namespace tilesieve
