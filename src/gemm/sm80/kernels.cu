#include "gemm/common/kernels.hpp"

#include "gemm/common/copy_rows.cuh"
#include "gemm/common/list_bands.cuh"
#include "gemm/common/quantize_launch.cuh"
#include "gemm/sm80/product_kernel.cuh"
#include "gemm/sm80/variants.hpp"

namespace tilesieve::gemm::sm80 {
namespace {

void multiply(const Problem& problem, int variant, const Schedule& schedule, Stream stream) {
  if (problem.grouped) list_bands<Backend::kSm80>(problem, kVariants[variant], schedule, stream);
  with_variant<kVariants>(variant, [&]<Variant kVariant>() {
    const ProductParams params(problem, kVariant, schedule);
    hw::launch<ProductKernel<kVariant>>(params.order.most_tiles(), params, stream);
  });
}

}  // namespace

const Kernels& kernels() {
  static constexpr Kernels kKernels{multiply, copy_rows<Backend::kSm80>, quantize<Backend::kSm80>};
  return kKernels;
}

}  // namespace tilesieve::gemm::sm80

#ifdef TILESIEVE_SIM
const tilesieve::gemm::Kernels* tilesieve_sim_fp8_sm80() {
  return &tilesieve::gemm::sm80::kernels();
}
#endif
