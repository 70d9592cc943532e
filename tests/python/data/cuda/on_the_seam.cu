// A kernel on hw/ that also makes plain accesses. The argument picks a fault.
#include <cstring>

#include "hw/hw.cuh"

namespace hw = tilesieve::hw;

enum class Fault { kNone, kBarrier, kByReference, kUpdate, kBounds };

struct Mirror {
  struct Params {
    float* out;
    Fault fault;
  };
  struct SharedMemory {
    float s[64];
  };
  static constexpr int kThreads = 64;
  static constexpr const char* kName = "mirror";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const auto [out, fault] = params;
    const int own = hw::thread_index();
    shared.s[own] = 1;
    if (fault != Fault::kBarrier && fault != Fault::kByReference) hw::sync_block();
    if (fault == Fault::kByReference)
      hw::store_global(out + own, shared.s[63 - own]);  // [by_reference]
    const float x = shared.s[63 - own];                 // [barrier]
    if (fault == Fault::kUpdate) out[0] += x;           // [update]
    if (fault == Fault::kBounds) out[own + 1] = x;      // [bounds]
    if (fault == Fault::kNone) hw::store_global(out + own, x);
  }
};

int main(int, char** argv) {
  const char* const names[] = {"none", "barrier", "by_reference", "update", "bounds"};
  int fault = 0;
  while (std::strcmp(names[fault], argv[1]) != 0) ++fault;
  float* out;
  cudaMalloc(&out, 64 * sizeof(float));
  cudaMemset(out, 0, 64 * sizeof(float));
  hw::launch<Mirror>(1, {out, Fault(fault)}, nullptr);
  return cudaDeviceSynchronize() != cudaSuccess;
}
