// Sums rows that cp.async brings through three stages. Each thread reads what another has copied.
// The fault: a stage is refilled while it is still read, or with `early` read before it has landed.
#include <cuda_pipeline.h>

#include "harness.cuh"

constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kRows = 8;

template <int kPending>
__global__ void sum_rows(const float4* rows, float* sums, bool protect_stage) {
  __shared__ float4 stages[kStages][kThreads];
  const auto fetch = [&](int row) {
    const float4* source = rows + row * kThreads + threadIdx.x;
    if (row < kRows) __pipeline_memcpy_async(&stages[row % kStages][threadIdx.x], source, 16);
    __pipeline_commit();
  };
  for (int row = 0; row < kStages; ++row) fetch(row);
  float sum = 0;
  for (int row = 0; row < kRows; ++row) {
    __pipeline_wait_prior(kPending);
    __syncthreads();
    const float4 four = stages[row % kStages][kThreads - 1 - threadIdx.x];
    sum += four.x + four.y + four.z + four.w;
    if (protect_stage) __syncthreads();
    fetch(row + kStages);
  }
  sums[kThreads - 1 - threadIdx.x] = sum;
}

int main(int, char** argv) {
  const bool fault = has_argument(argv, "fault");
  const auto* rows = reinterpret_cast<float4*>(upload<float>(kRows * kThreads * 4, sample));
  float* sums = zeros<float>(kThreads);
  if (fault && has_argument(argv, "early")) {
    sum_rows<kStages><<<1, kThreads>>>(rows, sums, true);
  } else {
    sum_rows<kStages - 1><<<1, kThreads>>>(rows, sums, !fault);
  }
  return compare(sums, kThreads, [](int column) {
    int sum = 0;
    for (int row = 0; row < kRows; ++row) sum += sum_of_samples((row * kThreads + column) * 4, 4);
    return sum;
  });
}
