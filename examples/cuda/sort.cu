// A bitonic sort of 64-bit keys, one pair to a thread.
// The fault: __syncwarp, where the pairs span several warps.
#include "harness.cuh"

constexpr int kKeys = 256;

__global__ void sort(long long* keys, bool fault) {
  __shared__ long long held[kKeys];
  for (int i = threadIdx.x; i < kKeys; i += blockDim.x) held[i] = keys[i];
  __syncthreads();
  for (int run = 2; run <= kKeys; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      const int low = 2 * threadIdx.x - threadIdx.x % gap;
      const long long a = held[low];
      const long long b = held[low + gap];
      const bool ascending = (low & run) == 0;
      held[low] = ascending ? min(a, b) : max(a, b);
      held[low + gap] = ascending ? max(a, b) : min(a, b);
      fault ? __syncwarp() : __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < kKeys; i += blockDim.x) keys[i] = held[i];
}

int main(int, char** argv) {
  auto* keys = upload<long long>(kKeys, [](int i) { return i * 77 % kKeys; });
  sort<<<1, kKeys / 2>>>(keys, has_argument(argv, "fault"));
  return compare(keys, kKeys, [](int i) { return i; });
}
