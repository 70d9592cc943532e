#include "gemm/sm90/launch.cuh"

namespace tilesieve::gemm::sm90 {

template void launch_product<Summation::kPrecise>(const Problem&, int, const Schedule&, Stream);

}  // namespace tilesieve::gemm::sm90
