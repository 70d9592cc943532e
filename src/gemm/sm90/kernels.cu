#include "gemm/sm90/kernels.hpp"

#include "gemm/common/copy_rows.cuh"
#include "gemm/common/list_bands.cuh"
#include "gemm/common/quantize_launch.cuh"
#include "gemm/sm90/variants.hpp"

namespace tilesieve::gemm::sm90 {
namespace {

void multiply(const Problem& problem, int variant, const Schedule& schedule, Stream stream) {
  const auto launch = problem.summation == Summation::kFast ? launch_product<Summation::kFast>
                      : problem.summation == Summation::kPrecise
                          ? launch_product<Summation::kPrecise>
                          : launch_product<Summation::kScaled>;
  if (problem.grouped) list_bands<Backend::kSm90>(problem, kVariants[variant], schedule, stream);
  launch(problem, variant, schedule, stream);
}

}  // namespace

const Kernels& kernels() {
  static constexpr Kernels kKernels{multiply, copy_rows<Backend::kSm90>, quantize<Backend::kSm90>};
  return kKernels;
}

}  // namespace tilesieve::gemm::sm90

#ifdef TILESIEVE_SIM
const tilesieve::gemm::Kernels* tilesieve_sim_fp8_sm90() {
  return &tilesieve::gemm::sm90::kernels();
}
#endif
