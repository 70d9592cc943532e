// An inclusive scan by doubling, in dynamic shared memory.
// The fault: a thread stores its sum while others may still load the old one.
#include "harness.cuh"

__global__ void scan(int* values, bool fault) {
  extern __shared__ int sums[];
  const int own = threadIdx.x;
  sums[own] = values[own];
  for (int distance = 1; distance < blockDim.x; distance *= 2) {
    __syncthreads();
    const int earlier = own >= distance ? sums[own - distance] : 0;
    if (!fault) __syncthreads();
    sums[own] += earlier;
  }
  values[own] = sums[own];
}

int main(int, char** argv) {
  constexpr int kCount = 200;
  int* values = upload<int>(kCount, sample);
  scan<<<1, kCount, kCount * sizeof(int)>>>(values, has_argument(argv, "fault"));
  return compare(values, kCount, [](int i) { return sum_of_samples(0, i + 1); });
}
