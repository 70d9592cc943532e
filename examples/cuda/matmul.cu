// A tiled matrix product.
// The fault: the next tiles are stored while the last are still read.
#include "harness.cuh"

constexpr int kTile = 16;
constexpr int kSide = 48;

__global__ void multiply(const float* a, const float* b, float* c, bool fault) {
  __shared__ float a_tile[kTile][kTile], b_tile[kTile][kTile];
  const int row = blockIdx.y * kTile + threadIdx.y;
  const int column = blockIdx.x * kTile + threadIdx.x;
  float sum = 0;
  for (int first = 0; first < kSide; first += kTile) {
    a_tile[threadIdx.y][threadIdx.x] = a[row * kSide + first + threadIdx.x];
    b_tile[threadIdx.y][threadIdx.x] = b[(first + threadIdx.y) * kSide + column];
    __syncthreads();
    for (int k = 0; k < kTile; ++k) sum += a_tile[threadIdx.y][k] * b_tile[k][threadIdx.x];
    if (!fault) __syncthreads();
  }
  c[row * kSide + column] = sum;
}

int main(int, char** argv) {
  const float* a = upload<float>(kSide * kSide, sample);
  float* c = zeros<float>(kSide * kSide);
  multiply<<<dim3(3, 3), dim3(kTile, kTile)>>>(a, a, c, has_argument(argv, "fault"));
  return compare(c, kSide * kSide, [](int i) {
    int sum = 0;
    for (int k = 0; k < kSide; ++k) {
      sum += sample(i / kSide * kSide + k) * sample(k * kSide + i % kSide);
    }
    return sum;
  });
}
