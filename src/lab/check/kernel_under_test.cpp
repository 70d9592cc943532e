#include "lab/check/kernel_under_test.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "hw/sim/fault.hpp"
#include "lab/inputs.hpp"

namespace tilesieve::lab {
namespace {

const RegisterKernels* last_registered = nullptr;

}  // namespace

void* Tensors::allocate(const std::string& name, std::size_t bytes, Use use) {
  // The margin keeps an access just past one tensor from landing in the next.
  constexpr std::size_t kMarginLines = 64;
  const std::size_t lines = ceil_div(bytes, sizeof(Line)) + kMarginLines;
  void* data =
      allocations_.emplace_back(Allocation{std::vector<Line>(lines), bytes, use}).lines.data();
  using hw::sim::Contents;
  session_.declare(name, data, bytes, use == Use::kInput ? Contents::kInput : Contents::kUnwritten);
  return data;
}

void* Tensors::gaussian(const std::string& name, DType dtype, std::size_t count) {
  void* data = allocate(name, count * (dtype == DType::kFloat32 ? 4 : 2), Use::kInput);
  fill_gaussian(data, dtype, static_cast<std::int64_t>(count), allocations_.size());
  return data;
}

std::uint64_t Tensors::digest() const {
  std::uint64_t digest = 0;
  for (const Allocation& allocation : allocations_) {
    if (allocation.use != Use::kOutput || allocation.bytes == 0) continue;
    const auto* data = reinterpret_cast<const char*>(allocation.lines.data());
    session_.require_written(data);
    digest = digest * 31 + std::hash<std::string_view>()({data, allocation.bytes});
  }
  return digest;
}

RegisterKernels::RegisterKernels(std::vector<KernelUnderTest> (*make)()) noexcept
    : make(make), previous(std::exchange(last_registered, this)) {}

const std::vector<KernelUnderTest>& kernels_under_test() {
  static const std::vector<KernelUnderTest> all = [] {
    std::vector<KernelUnderTest> found;
    for (const auto* entry = last_registered; entry != nullptr; entry = entry->previous) {
      std::ranges::move(entry->make(), std::back_inserter(found));
    }
    std::ranges::stable_sort(found, {}, &KernelUnderTest::kernel);
    return found;
  }();
  return all;
}

hw::sim::Options options_for_seed(std::uint64_t seed) {
  // SMs, and the blocks that fit at once. Seven, so that each meets each of the six schedule
  // styles.
  constexpr std::array<std::pair<int, int>, 7> kDevices = {
      {{2, 2}, {3, 3}, {1, 1}, {3, 1}, {4, 2}, {2, 2}, {4, 4}}};
  const auto [multiprocessors, resident] = kDevices[seed % kDevices.size()];
  return {.seed = seed, .multiprocessors = multiprocessors, .resident_blocks = resident};
}

std::uint64_t run_case(const CheckCase& which, hw::sim::Session& session) {
  Tensors tensors(session);
  which.launch(tensors);
  return tensors.digest();
}

}  // namespace tilesieve::lab
