// Each block leaves a partial sum, and whichever finishes last adds them up.
// The fault: no fence between a partial sum and the count that announces it.
#include "harness.cuh"

constexpr int kBlocks = 8;

__device__ unsigned finished;

__global__ void total(const int* values, volatile int* partial, int* result, bool fault) {
  const int sum = __reduce_add_sync(~0U, values[blockIdx.x * warpSize + threadIdx.x]);
  if (threadIdx.x != 0) return;
  partial[blockIdx.x] = sum;
  if (!fault) __threadfence();
  if (atomicInc(&finished, kBlocks - 1) != kBlocks - 1) return;
  for (int block = 0; block < kBlocks; ++block) *result += partial[block];
}

int main(int, char** argv) {
  const int* values = upload<int>(kBlocks * 32, sample);
  int* result = zeros<int>(1);
  total<<<kBlocks, 32>>>(values, zeros<int>(kBlocks), result, has_argument(argv, "fault"));
  return compare(result, 1, [](int) { return sum_of_samples(0, kBlocks * 32); });
}
