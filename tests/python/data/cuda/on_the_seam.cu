// Kernels on hw/ that also make plain accesses. The argument picks a fault.
#include <cstring>

#include "hw/hw.cuh"
#include "hw/tile.cuh"

namespace hw = tilesieve::hw;

enum class Fault { kNone, kBarrier, kByReference, kUpdate, kBounds };

struct Mirror {
  struct Params {
    float* out;
    Fault fault;
  };
  struct SharedMemory {
    float s[64];
  };
  static constexpr int kThreads = 64;
  static constexpr const char* kName = "mirror";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const auto [out, fault] = params;
    const int own = hw::thread_index();
    shared.s[own] = 1;
    if (fault != Fault::kBarrier && fault != Fault::kByReference) hw::sync_block();
    if (fault == Fault::kByReference)
      hw::store_global(out + own, shared.s[63 - own]);  // [by_reference]
    const float x = shared.s[63 - own];                 // [barrier]
    if (fault == Fault::kUpdate) out[0] += x;           // [update]
    if (fault == Fault::kBounds) out[own + 1] = x;      // [bounds]
    if (fault == Fault::kNone) hw::store_global(out + own, x);
  }
};

// Squares a tile of zeros, with TMA and wgmma.
struct Square {
  using Tile = hw::Tile<tilesieve::BFloat16, 64, 64>;
  struct Params {
    hw::TensorMap map;
    float* out;
  };
  struct SharedMemory {
    Tile tile;
    hw::Barrier filled;
  };
  static constexpr int kThreads = 128;
  static constexpr const char* kName = "square";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    if (threadIdx.x == 0) {
      hw::init_barrier(shared.filled, 1);
      hw::fence_barrier_init();
      hw::arrive_expecting(shared.filled, Tile::kBytes);
      hw::load_tile(shared.tile, params.map, hw::Coordinates<3>{}, shared.filled);
    }
    __syncthreads();
    hw::wait(shared.filled, 0);
    hw::Accumulator<64> d;
    hw::start_product<4>(d, shared.tile.rows_from(0), shared.tile.rows_from(0), false);
    hw::wgmma_wait<0>();
    hw::pin(d);
    atomicAdd(params.out, d[0]);
  }
};

int main(int, char** argv) {
  const char* const names[] = {"none", "barrier", "by_reference", "update", "bounds"};
  int fault = 0;
  while (std::strcmp(names[fault], argv[1]) != 0) ++fault;
  float* out;
  cudaMalloc(&out, 64 * sizeof(float));
  cudaMemset(out, 0, 64 * sizeof(float));
  hw::launch<Mirror>(1, {out, Fault(fault)}, nullptr);
  void* matrix;
  cudaMalloc(&matrix, Square::Tile::kBytes);
  cudaMemset(matrix, 0, Square::Tile::kBytes);
  const hw::TensorMapSpec spec{
      matrix, 2, 3, {64, 64, 1}, {2, 128, 8192}, {64, 64, 1}, hw::Swizzle::k128Bytes};
  hw::launch<Square>(1, {hw::make_tensor_map(spec), out}, nullptr);
  return cudaDeviceSynchronize() != cudaSuccess;
}
