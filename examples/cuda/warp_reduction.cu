// One warp sums 64 values through shared memory.
// The fault: it counts on `volatile` and on lanes in lockstep, which ended with Volta.
#include "harness.cuh"

__global__ void reduce_in_warp(const int* values, int* sum, bool fault) {
  __shared__ volatile int partial[32];
  const int lane = threadIdx.x;
  partial[lane] = values[lane] + values[lane + 32];
  for (int half = 16; half > 0; half /= 2) {
    if (!fault) __syncwarp();
    if (lane < half) partial[lane] = partial[lane] + partial[lane + half];
  }
  if (lane == 0) *sum = partial[0];
}

int main(int, char** argv) {
  int* sum = zeros<int>(1);
  reduce_in_warp<<<1, 32>>>(upload<int>(64, sample), sum, has_argument(argv, "fault"));
  return compare(sum, 1, [](int) { return sum_of_samples(0, 64); });
}
