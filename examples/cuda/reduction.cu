// Sums each block's values in a tree. Its interleaved addresses conflict in the banks.
// The fault: no barrier between the levels.
#include "harness.cuh"

constexpr int kThreads = 256;

__global__ void reduce(const float* values, float* sums, bool fault) {
  __shared__ float partial[kThreads];
  partial[threadIdx.x] = values[blockIdx.x * kThreads + threadIdx.x];
  __syncthreads();
  for (int step = 1; step < kThreads; step *= 2) {
    const int at = 2 * step * threadIdx.x;
    if (at < kThreads) partial[at] += partial[at + step];
    if (!fault) __syncthreads();
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}

int main(int, char** argv) {
  float* sums = zeros<float>(4);
  reduce<<<4, kThreads>>>(upload<float>(4 * kThreads, sample), sums, has_argument(argv, "fault"));
  return compare(sums, 4, [](int block) { return sum_of_samples(block * kThreads, kThreads); });
}
