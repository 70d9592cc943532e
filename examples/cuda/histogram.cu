// Each block counts in shared memory, and adds its counts to the result.
// The fault: `++` instead of an atomic.
#include "harness.cuh"

constexpr int kBins = 16;
constexpr int kCount = 2000;

__global__ void count(const int* values, int* totals, bool fault) {
  __shared__ int bins[kBins];
  if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < kCount; i += gridDim.x * blockDim.x) {
    if (fault) {
      ++bins[values[i]];
    } else {
      atomicAdd(&bins[values[i]], 1);
    }
  }
  __syncthreads();
  if (threadIdx.x < kBins) atomicAdd(&totals[threadIdx.x], bins[threadIdx.x]);
}

int main(int, char** argv) {
  int* totals = zeros<int>(kBins);
  count<<<4, 128>>>(upload<int>(kCount, sample), totals, has_argument(argv, "fault"));
  return compare(totals, kBins, [](int bin) {
    int total = 0;
    for (int i = 0; i < kCount; ++i) total += sample(i) == bin;
    return total;
  });
}
