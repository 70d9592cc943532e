#include "tune/key.hpp"

#include <algorithm>
#include <bit>

#include "core/dtype.hpp"
#include "gemm/api/product.hpp"
#include "gemm/api/scales.hpp"

namespace tilesieve::tune {

Key key_of(const gemm::Engine& engine, const gemm::Problem& problem) {
  std::string epilogue(gemm::name_of(problem.activation));
  if (problem.gated) epilogue = "gated " + epilogue;
  if (problem.grouped) epilogue = "grouped " + epilogue;
  if (problem.has_bias()) epilogue += " with bias";
  return {.device = engine.device_name(),
          .kernels = engine.kernel_version(),
          .a = std::string(name_of(problem.a.matrix.dtype)),
          .b = std::string(name_of(problem.b.matrix.dtype)),
          .out = std::string(name_of(problem.out.dtype)),
          .scaling = std::string(gemm::name_of(problem.scaling)),
          .epilogue = epilogue,
          .accumulate = problem.summation == gemm::Summation::kFast ? "fast" : "precise",
          .batch_invariant = problem.batch_invariant,
          .batch = problem.batch,
          .n = problem.n,
          .k = problem.k,
          .m = bucket_of(problem.m, problem.grouped)};
}

std::int64_t bucket_of(std::int64_t m, bool grouped) {
  const std::int64_t largest = grouped ? 262144 : 16384;
  const auto power = static_cast<std::int64_t>(
      std::bit_ceil(static_cast<std::uint64_t>(std::clamp<std::int64_t>(m, 16, largest))));
  const std::int64_t between = power / 4 * 3;
  return power > 128 && m <= between ? between : power;
}

}  // namespace tilesieve::tune
