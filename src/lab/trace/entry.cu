#include "hw/ptx/stamps.cuh"
#include "lab/trace/kernels.hpp"

const tilesieve::trace::Kernels* tilesieve_traced_kernels() {
  using namespace tilesieve;
  static const trace::Kernels kernels{attn::sm90_engine(), gemm::sm90::kernels(),
                                      [](hw::StampTarget target) { hw::tracing.target = target; }};
  return &kernels;
}
