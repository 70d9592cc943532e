#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <exception>
#include <new>
#include <utility>
#include <vector>

#include "suite.cuh"

#ifdef TILESIEVE_SIM
#include "hw/sim/session.hpp"
#endif

namespace tilesieve::conformance {
namespace {

constexpr int kSkipped = 77;
constexpr int kFailuresShown = 5;

struct Outcome {
  long comparisons = 0;
  long failures = 0;
  double worst_share = 0;  // of the tolerance
  std::vector<void*> allocations;
};

const Case* last_case = nullptr;
Outcome outcome;

#ifdef TILESIEVE_SIM
constexpr int kSchedules = 6;
constexpr std::align_val_t kAlignment{256};

const char* device_name() { return "the simulator"; }
void* reserve(std::size_t bytes) { return operator new(bytes, kAlignment); }
void release(void* data) { operator delete(data, kAlignment); }
void synchronise() {}

void run_case(const Case& test) {
  for (int seed = 0; seed < kSchedules; ++seed) {
    const hw::sim::Session session({.seed = static_cast<std::uint64_t>(seed)});
    test.run();
  }
}
#else
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

const char* device_name() {
  static cudaDeviceProp device;
  const bool usable = cudaGetDeviceProperties(&device, 0) == cudaSuccess && device.major == 9;
  return usable ? device.name : nullptr;
}

void* reserve(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMallocManaged(&data, bytes));
  return data;
}

void release(void* data) { cudaFree(data); }
void synchronise() { check(cudaDeviceSynchronize()); }
void run_case(const Case& test) { test.run(); }
#endif

bool passes(const Case& test) {
  outcome = {};
  try {
    run_case(test);
  } catch (const std::exception& error) {
    std::printf("  %s\n", error.what());
    ++outcome.failures;
  }
  std::ranges::for_each(outcome.allocations, release);
  const bool passed = outcome.failures == 0 && outcome.comparisons > 0;
  std::printf("%s  %s: %ld values, %ld wrong, worst error %.2f of its bound\n",
              passed ? "ok    " : "FAILED", test.name, outcome.comparisons, outcome.failures,
              outcome.worst_share);
  return passed;
}

}  // namespace

Case::Case(const char* name, void (*run)()) noexcept
    : name(name), run(run), previous(std::exchange(last_case, this)) {}

void expect_near(double got, double wanted, double tolerance, const std::string& what, int index) {
  ++outcome.comparisons;
  if (got == wanted || (std::isnan(got) && std::isnan(wanted))) return;
  const double error = std::abs(got - wanted);
  if (tolerance > 0) outcome.worst_share = std::max(outcome.worst_share, error / tolerance);
  if (error <= tolerance && std::isfinite(wanted)) return;
  if (++outcome.failures <= kFailuresShown) {
    std::printf("  %s [%d]: got %.9g, wanted %.9g\n", what.c_str(), index, got, wanted);
  }
}

void* allocate_bytes(std::size_t bytes) {
  return std::memset(outcome.allocations.emplace_back(reserve(bytes)), 0, bytes);
}

void finish_kernels() { synchronise(); }

}  // namespace tilesieve::conformance

// An argument keeps only the cases whose names contain it.
int main(int argc, char** argv) {
  using namespace tilesieve::conformance;
  const char* device = device_name();
  if (device == nullptr) {
    std::puts("skipped: there is no Hopper GPU");
    return kSkipped;
  }
  std::printf("on %s\n", device);
  int ran = 0;
  int failed = 0;
  for (const Case* test = last_case; test != nullptr; test = test->previous) {
    if (argc > 1 && std::strstr(test->name, argv[1]) == nullptr) continue;
    ++ran;
    failed += passes(*test) ? 0 : 1;
  }
  std::printf("%d cases, %d failed\n", ran, failed);
  return ran > 0 && failed == 0 ? 0 : 1;
}
