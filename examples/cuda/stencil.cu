// A weighted sum of neighbours, from a tile with a halo.
// The fault: the tile has no room for the halo's last value.
#include "harness.cuh"

constexpr int kThreads = 64;
constexpr int kTaps = 5;

__constant__ int weights[kTaps];

template <int kTileSize>
__global__ void convolve(const int* values, int* results) {
  __shared__ int tile[kTileSize];
  const int first = blockIdx.x * kThreads;
  for (int i = threadIdx.x; i < kThreads + kTaps - 1; i += kThreads) tile[i] = values[first + i];
  __syncthreads();
  int sum = 0;
  for (int tap = 0; tap < kTaps; ++tap) sum += weights[tap] * tile[threadIdx.x + tap];
  results[first + threadIdx.x] = sum;
}

int main(int, char** argv) {
  constexpr int kCount = 3 * kThreads;
  const int binomial[kTaps] = {1, 4, 6, 4, 1};
  cudaMemcpyToSymbol(weights, binomial, sizeof(binomial));
  const auto kernel =
      has_argument(argv, "fault") ? convolve<kThreads + kTaps - 2> : convolve<kThreads + kTaps - 1>;
  int* results = zeros<int>(kCount);
  kernel<<<3, kThreads>>>(upload<int>(kCount + kTaps - 1, sample), results);
  return compare(results, kCount, [&](int i) {
    int sum = 0;
    for (int tap = 0; tap < kTaps; ++tap) sum += binomial[tap] * sample(i + tap);
    return sum;
  });
}
