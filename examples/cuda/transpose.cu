// Transposes through a tile. Reading a column takes 32 wavefronts, or with the argument `padded`
// one. The fault: no barrier, or with `padded` a bound that lets one row too many through.
#include "harness.cuh"

constexpr int kTile = 32;
constexpr int kSide = 80;

template <int kPadding>
__global__ void transpose(const float* from, float* to, int rows_out, bool synchronize) {
  __shared__ float tile[kTile][kTile + kPadding];
  int x = blockIdx.x * kTile + threadIdx.x;
  int y = blockIdx.y * kTile;
  for (int row = threadIdx.y; row < kTile; row += blockDim.y) {
    tile[row][threadIdx.x] = x < kSide && y + row < kSide ? from[(y + row) * kSide + x] : 0;
  }
  if (synchronize) __syncthreads();
  x = blockIdx.y * kTile + threadIdx.x;
  y = blockIdx.x * kTile;
  for (int row = threadIdx.y; row < kTile; row += blockDim.y) {
    if (x < kSide && y + row < rows_out) to[(y + row) * kSide + x] = tile[threadIdx.x][row];
  }
}

int main(int, char** argv) {
  const bool fault = has_argument(argv, "fault");
  const float* from = upload<float>(kSide * kSide, sample);
  float* to = zeros<float>(kSide * kSide);
  const dim3 grid(3, 3), block(kTile, 8);
  if (has_argument(argv, "padded")) {
    transpose<1><<<grid, block>>>(from, to, fault ? kSide + 1 : kSide, true);
  } else {
    transpose<0><<<grid, block>>>(from, to, kSide, !fault);
  }
  return compare(to, kSide * kSide, [](int i) { return sample(i % kSide * kSide + i / kSide); });
}
