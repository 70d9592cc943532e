// The squared length of a vector of halves, summed with shuffles.
// The fault: the warps add to the result with `+=`.
#include <cuda_fp16.h>

#include "harness.cuh"

__global__ void dot(const half2* a, const half2* b, float* result, bool fault) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float2 products = __half22float2(__hmul2(a[i], b[i]));
  float sum = products.x + products.y;
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(~0U, sum, distance);
  if (threadIdx.x % warpSize != 0) return;
  if (fault) {
    *result += sum;
  } else {
    atomicAdd(result, sum);
  }
}

int main(int, char** argv) {
  constexpr int kPairs = 512;
  const half2* vector = upload<half2>(
      kPairs, [](int i) { return __floats2half2_rn(sample(2 * i), sample(2 * i + 1)); });
  float* result = zeros<float>(1);
  dot<<<kPairs / 128, 128>>>(vector, vector, result, has_argument(argv, "fault"));
  return compare(result, 1, [](int) {
    int sum = 0;
    for (int i = 0; i < 2 * kPairs; ++i) sum += sample(i) * sample(i);
    return sum;
  });
}
