// One small fault for each first argument. With `fixed` as the second, the kernel does what the
// report suggests. A comment in brackets marks the line that the report must name.
#include <cuda_pipeline.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

__device__ float4 four_of(float x) { return make_float4(x, x, x, x); }
__device__ float first_of(float4 four) { return four.x; }
__device__ int halvings(int x) { return x < 2 ? 0 : 1 + halvings(x / 2); }  // [recursion]

__device__ int before_table[8], table[8], after_table[8];
__constant__ int constants[8];

#define FAULT(name)                                                                       \
  __global__ void name(float* out, int* flags, bool fixed);                               \
  const Entry entry_of_##name(#name, [](float* out, int* flags, bool fixed, int blocks) { \
    name<<<blocks, 64, 256>>>(out, flags, fixed);                                         \
  });                                                                                     \
  __global__ void name(float* out, int* flags, bool fixed)

struct Entry {
  Entry(const char* name, void (*launch)(float*, int*, bool, int))
      : name(name), launch(launch), previous(std::exchange(last, this)) {}
  static inline const Entry* last = nullptr;
  const char* name;
  void (*launch)(float*, int*, bool, int);
  const Entry* previous;
};

FAULT(missing_barrier) {
  __shared__ float s[64];
  s[threadIdx.x] = 1;
  if (fixed) __syncthreads();
  out[threadIdx.x] = s[63 - threadIdx.x];  // [missing_barrier]
}

FAULT(lost_update) {
  fixed ? atomicAdd(out, 1.0F) : out[0] += 1;  // [lost_update]
}

FAULT(volatile_update) {
  volatile float* sum = out;
  fixed ? atomicAdd(out, 1.0F) : (*sum = *sum + 1, 0.0F);  // [volatile_update]
}

FAULT(one_place) {
  out[fixed ? threadIdx.x : 0] = threadIdx.x;  // [one_place] [freed] [host_pointer]
}

FAULT(blocks_share_a_place) {
  if (threadIdx.x == 0) out[fixed ? blockIdx.x : 0] = 1;  // [blocks_share_a_place]
}

// The readers have long gone, and main's last launch is the later kernel that may write.
FAULT(blocks_late_write) {
  if (blockIdx.x < 30 && out[1] == 5) __trap();
  if (blockIdx.x == 39 && threadIdx.x == 0 && !fixed) out[1] = 1;  // [blocks_late_write]
}

FAULT(blocks_fence_too_narrow) {
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0) {
    out[0] = 1;
    fixed ? __threadfence() : __threadfence_block();
    atomicExch(flags, 1);
  } else {
    while (atomicAdd(flags, 0) == 0) {
    }
    __threadfence();
    out[blockIdx.x] = out[0];  // [blocks_fence_too_narrow]
  }
}

FAULT(blocks_lock_without_fence) {
  if (threadIdx.x != 0) return;
  while (atomicCAS(flags, 0, 1) != 0) continue;
  if (fixed) __threadfence();
  out[0] += 1;  // [blocks_lock_without_fence]
  __threadfence();
  atomicExch(flags, 0);
}

FAULT(struct_result) {
  __shared__ float4 s[64];
  s[fixed ? threadIdx.x : 0] = four_of(1);  // [struct_result]
}

FAULT(struct_argument) {
  __shared__ float4 s[64];
  s[threadIdx.x].x = s[threadIdx.x].y = s[threadIdx.x].z = s[threadIdx.x].w = 1;
  if (fixed) __syncthreads();
  out[threadIdx.x] = first_of(s[63 - threadIdx.x]);  // [struct_argument]
}

FAULT(through_memcpy) {
  const float three[3] = {};
  memcpy(out + threadIdx.x * (fixed ? 3 : 2), three, sizeof(three));  // [through_memcpy]
}

FAULT(through_the_library) {
  const float three[3] = {};
  std::copy(three, three + 3, out + threadIdx.x * (fixed ? 3 : 2));  // [through_the_library]
}

FAULT(through_sincos) {
  float* cosine = out + 64 + (fixed ? threadIdx.x : 0);
  sincosf(threadIdx.x, out + threadIdx.x, cosine);  // [through_sincos]
}

FAULT(shuffle_orders_nothing) {
  __shared__ int s[64];
  s[threadIdx.x] = 1;
  __shfl_sync(~0U, 0, 0);
  if (fixed) __syncwarp();
  flags[threadIdx.x] = s[threadIdx.x ^ 1];  // [shuffle_orders_nothing]
}

FAULT(copy_without_commit) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + threadIdx.x, out + threadIdx.x, 4);
  if (fixed) __pipeline_commit(), __pipeline_wait_prior(0), __syncthreads();
  flags[threadIdx.x] = s[threadIdx.x];  // [copy_without_commit]
}

FAULT(copy_without_barrier) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + threadIdx.x, out + threadIdx.x, 4);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  if (fixed) __syncthreads();
  flags[threadIdx.x] = s[threadIdx.x ^ 1];  // [copy_without_barrier]
}

FAULT(copy_in_flight) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + threadIdx.x, out + threadIdx.x, 4);  // [copy_in_flight]
  if (fixed) __pipeline_commit(), __pipeline_wait_prior(0);
}

FAULT(past_the_end) { out[193 - fixed + threadIdx.x] = 1; }         // [past_the_end]
FAULT(before_the_start) { out[fixed - 1 + int(threadIdx.x)] = 1; }  // [before_the_start]

FAULT(past_dynamic_shared) {
  extern __shared__ int s[];
  s[threadIdx.x + !fixed] = 1;  // [past_dynamic_shared]
}

FAULT(past_a_device_array) {
  if (threadIdx.x < 9 - fixed) table[threadIdx.x] = 1;  // [past_a_device_array]
}

FAULT(writes_a_constant) {
  if (threadIdx.x == 0) (fixed ? table : constants)[0] = 1;  // [writes_a_constant]
}

FAULT(unwritten) {
  __shared__ float s[64];
  if (fixed) s[threadIdx.x] = 0;
  out[threadIdx.x] = s[threadIdx.x];  // [unwritten]
}

FAULT(misaligned) {
  if (threadIdx.x == 0)
    *reinterpret_cast<float4*>(out + (fixed ? 4 : 2)) = four_of(1);  // [misaligned]
}

FAULT(two_barriers) {
  if (fixed || threadIdx.x < 32) {
    __syncthreads();  // [two_barriers]
  } else {
    __syncthreads();
  }
}

FAULT(endless_spin) {
  if (threadIdx.x == 0 && fixed) atomicExch(flags, 1);
  while (threadIdx.x == 32 && atomicAdd(flags, 0) == 0) continue;  // [endless_spin]
}

FAULT(plain_spin) {
  if (threadIdx.x == 32) atomicExch(flags, 1);
  while (threadIdx.x == 0 && (fixed ? atomicOr(flags, 0) : *flags) == 0) continue;  // [plain_spin]
}

FAULT(outside_its_mask) { __syncwarp(fixed ? ~0U : 0xffffU); }  // [outside_its_mask]

FAULT(inline_ptx) {
  if (!fixed) asm volatile("{ .reg .pred p;\n @p bar.sync 1, 64; }");  // [inline_ptx]
}

FAULT(recursion) { flags[threadIdx.x] = fixed ? 0 : halvings(threadIdx.x); }

int main(int argc, char** argv) {
  // The simulator's reports then run on this program's instrumented copy of std::string.
  const auto is = [&](const char* name) {
    return std::string(argv[1]) + '.' == name + std::string(".");
  };
  const bool fixed = argc > 2;
  float* out;
  int* flags;
  float host[257] = {};
  cudaMalloc(&out, 256 * sizeof(float));
  cudaMalloc(&flags, 64 * sizeof(int));
  cudaMemset(flags, 0, 64 * sizeof(int));
  cudaMemcpy(out, host, is("long_copy") && !fixed ? 1028 : 1024, cudaMemcpyDefault);  // [long_copy]
  for (const Entry* entry = Entry::last; entry != nullptr; entry = entry->previous) {
    if (is(entry->name))
      entry->launch(out, flags, fixed, std::strncmp(argv[1], "blocks", 6) ? 1 : 40);
  }
  if (is("launches_nothing")) return 0;
  if (is("freed") && !fixed) cudaFree(out);
  const int threads = is("large_block") && !fixed ? 2048 : 64;
  const int bytes = is("much_shared") ? 1 << 16 : 0;
  if (fixed) cudaFuncSetAttribute(one_place, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  float* target = is("host_pointer") && !fixed ? host : out;
  one_place<<<1, threads, bytes>>>(target, flags, true);  // [large_block] [much_shared]
  cudaStream_t streams[2];
  for (int i = 0; i < 1 + is("two_streams"); ++i) cudaStreamCreate(&streams[i]);  // [two_streams]
  return is("wrong_result") ? 3 : 0;
}
