// Counts the odd values with a vote in each warp.
// The fault: the lanes past the end stay out of a vote whose mask names them.
#include "harness.cuh"

constexpr int kThreads = 128;
constexpr int kCount = 100;

__global__ void count_odd(const int* values, int* result, bool fault) {
  __shared__ int counts[kThreads / 32];
  const bool inside = threadIdx.x < kCount;
  if (inside || !fault) {
    const unsigned odd = __ballot_sync(~0U, inside && values[threadIdx.x] % 2 != 0);
    if (threadIdx.x % warpSize == 0) counts[threadIdx.x / warpSize] = __popc(odd);
  }
  __syncthreads();
  if (threadIdx.x < kThreads / 32) atomicAdd(result, counts[threadIdx.x]);
}

int main(int, char** argv) {
  int* result = zeros<int>(1);
  count_odd<<<1, kThreads>>>(upload<int>(kCount, sample), result, has_argument(argv, "fault"));
  return compare(result, 1, [](int) {
    int odd = 0;
    for (int i = 0; i < kCount; ++i) odd += sample(i) % 2;
    return odd;
  });
}
