// Right kernels in the many ways that CUDA can be written. It passes under nvcc on a GPU too, which
// is what ties the simulator's intrinsics to the real ones.
#include <cooperative_groups.h>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <cassert>
#include <cstdio>
#include <cstring>
#include <memory>

namespace cg = cooperative_groups;

__global__ void shuffles() {
  const int lane = threadIdx.x % 32;
  assert(__shfl_sync(~0U, lane, 11, 8) == lane / 8 * 8 + 3);
  assert(__shfl_up_sync(~0U, lane, 3, 16) == (lane % 16 >= 3 ? lane - 3 : lane));
  assert(__shfl_down_sync(~0U, 0.5 + lane, 3, 16) == 0.5 + (lane % 16 < 13 ? lane + 3 : lane));
  assert(__shfl_xor_sync(~0U, lane, 8, 8) == (lane & ~8));
  assert(__ballot_sync(~0U, lane % 4 == 0) == 0x11111111);
  assert(__any_sync(~0U, lane == 7) && !__all_sync(~0U, lane != 7));
  assert(__match_any_sync(~0U, lane / 8) == 0xffU << lane / 8 * 8);
  const unsigned half = lane < 16 ? 0xffff : 0xffff0000;
  assert(__reduce_max_sync(half, lane) == (lane | 15));
  if (lane % 2 == 0) {
    const unsigned active = __activemask();
    assert((active & 0xaaaaaaaa) == 0 && __shfl_sync(active, lane, lane) == lane);
  }
  const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  assert(tile.shfl_xor(tile.thread_rank(), 1) == (lane % 8 ^ 1) && tile.ballot(true) == 0xff);
}

__global__ void partial_block(int live) {
  __shared__ int ranks[64];
  const int rank = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  if (rank >= live) return;
  ranks[rank] = rank + blockIdx.y;
  __syncthreads();
  assert(ranks[live - 1 - rank] == live - 1 - rank + blockIdx.y);
  assert(__ballot_sync(~0U, 1) == (rank < 32 ? ~0U : (1U << (live - 32)) - 1));
}

__global__ void counting_barriers() {
  assert(__syncthreads_count(threadIdx.x % 3 == 0) == 22);
  assert(__syncthreads_or(threadIdx.x == 40) && !__syncthreads_and(threadIdx.x != 40));
}

struct Padded {
  double value;
  int index;
};

template <class T, int kSize>
struct Row {
  T values[kSize];
};

extern __shared__ __align__(16) unsigned char pool[];
__shared__ int at_file_scope;
#define DECLARE_TILE(name) static __shared__ float name[2][33]

template <class T>
__device__ __forceinline__ T from_next_thread(T value) {
  __shared__ T slots[64];
  slots[threadIdx.x] = value;
  __syncthreads();
  value = slots[(threadIdx.x + 1) % 64];
  __syncthreads();
  return value;
}

__global__ void __launch_bounds__(64) declarations() {
  DECLARE_TILE(tile);
  __shared__ alignas(16) Row<int, (2 > 1) + 1> row, *pointer;
  __shared__ union {
    int whole;
    char bytes[4];
  } overlay;
  __shared__ Padded padded;
  extern __shared__ int words[];
  if (threadIdx.x == 0) {
    tile[1][32] = row.values[1] = overlay.whole = at_file_scope = words[1] = 1 + blockIdx.x;
    pointer = &row;
    padded.value = padded.index = 3;
  }
  cg::this_thread_block().sync();
  const auto without_capture = [] { return tile[1][32]; };
  const Padded copy = padded;
  const int own = 1 + blockIdx.x;
  assert(without_capture() == own && pointer->values[1] == own && overlay.bytes[0] == own);
  assert(at_file_scope == own && pool[4] == own && copy.index == 3);
  assert(from_next_thread<int>(threadIdx.x) == from_next_thread<double>(threadIdx.x));
}

__global__ void numbers() {
  assert(__half2float(__hfma(__float2half(1.5F), __float2half(2), __float2half(0.25F))) == 3.25F);
  assert(__half_as_ushort(__float2half_rn(65520.0F)) == 0x7c00);
  assert(__high2float(__floats2half2_rn(1, 2) * __float2half2_rn(3)) == 6);
  assert(__bfloat162float(__float2bfloat16(257.0F)) == 256 && alignof(__nv_bfloat162) == 4);
  assert(alignof(float4) == 16 && alignof(float3) == 4 && alignof(short4) == 8);
  assert(__float2int_rn(2.5F) == 2 && __float2int_rz(1e20F) == 0x7fffffff);
  assert(__brev(6) == 0x60000000 && __clz(1) == 31 && __ffs(8) == 4 && __umulhi(~0U, 4) == 3);
  assert(min(3U, 5) == 3 && max(1.5F, 1.0F) == 1.5F && fabsf(rsqrtf(4) - __expf(0) / 2) < 1e-6F);
}

__device__ int lock, guarded;
__device__ unsigned wrapping = 2;
__managed__ float managed_sum;
__device__ const int kTable[] = {2, 3, 5};

__global__ void atomics() {
  atomicAdd(&managed_sum, kTable[blockIdx.x]);
  if (threadIdx.x % 32 != 0) return;
  atomicDec(&wrapping, 9);
  while (atomicCAS(&lock, 0, 1) != 0) {
  }
  __threadfence();
  ++guarded;
  __threadfence();
  atomicExch(&lock, 0);
}

// Every thread fences, and one signals for the block.
__global__ void hand_over(int* data, volatile int* flag) {
  if (blockIdx.x == 1) {
    data[threadIdx.x] = 7;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) *flag = 1;
  } else {
    while (*flag == 0) {
    }
    __threadfence();
    assert(data[63 - threadIdx.x] == 7);
  }
}

__global__ void copies(const int* data) {
  __shared__ int4 stage[64];
  const unsigned address = __cvta_generic_to_shared(&stage[threadIdx.x]);
  asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;\n" ::"r"(address), "l"(data), "n"(16),
               "r"(8));
  asm volatile(
      "cp.async.commit_group;\n\t"
      "cp.async.wait_group 0;" ::
          : "memory");
  __syncthreads();
  assert(stage[63 - threadIdx.x].y == 7 && stage[63 - threadIdx.x].z == 0);
}

// It reads one address for long, but is no spin loop.
__global__ void long_loop(const int* count, int* out) {
  int sum = 0;
  for (int i = 0; i < *count * 3000; ++i) sum += i % 2;
  out[threadIdx.x] = sum;
}

[[maybe_unused]] __device__ void never_called() { asm volatile("membar.gl;"); }

namespace inner {
template <int kScale, class T>
__global__ void arguments(T value, const int* null, size_t wide = 9) {
  assert(value * kScale == 6 && null == nullptr && wide == 9);
}
}  // namespace inner

__global__ void converted(const float* null, double widened, Row<int, 2> row) {
  assert(null == nullptr && widened == 2 && row.values[1] == 5);
}

int main() {
  shuffles<<<1, 64>>>();
  dim3 gridDim(1, 3), blockDim(5, 3, 3);
  partial_block<<<gridDim, blockDim>>>(40);
  // clang-format off
  counting_barriers << <1, 64 >> > ();
  // clang-format on
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  declarations<<<5, 64, 8, stream>>>();
  if (stream != nullptr) numbers<<<1, 1>>>();
  atomics<<<3, 64>>>();
  int* data;
  cudaMalloc((void**)&data, 65 * sizeof(int));
  cudaMemset(data + 64, 0, sizeof(int));
  hand_over<<<2, 64>>>(data, data + 64);
  copies<<<1, 64>>>(data);
  long_loop<<<1, 2>>>(data, data + 1);
  const auto two = std::make_shared<int>(2);
  ::inner::arguments<3><<<1, (4 >> 1)>>>(*two, nullptr);
  converted<<<1, 1>>>(NULL, (*two)++, {{4, 5}});
  if (cudaDeviceSynchronize() != cudaSuccess) return 1;
  int count;
  unsigned wrapped;
  cudaMemcpyFromSymbol(&count, guarded, sizeof(count));
  cudaMemcpyFromSymbol(&wrapped, wrapping, sizeof(wrapped));
  assert(count == 6 && wrapped == 6 && managed_sum == 640 && *two == 3);
  cudaFree(data);
  std::puts("all as expected");
}
