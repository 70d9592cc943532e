// The FP8 products and the quantizer, for `check` and `banks`.
#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <vector>

#include "core/float8.hpp"
#include "gemm/common/kernels.hpp"
#include "gemm/schedule/band.hpp"
#include "gemm/sm80/variants.hpp"
#include "gemm/sm90/variants.hpp"
#include "lab/check/kernel_under_test.hpp"

namespace tilesieve::lab {
namespace {

using namespace gemm;

Matrix operand(Tensors& tensors, const std::string& name, DType dtype, int rows, int k) {
  const std::size_t count = static_cast<std::size_t>(rows) * k;
  auto* bytes = tensors.input<std::uint8_t>(name, count);
  // Small numbers of both signs, in either format.
  for (std::size_t i = 0; i < count; ++i) bytes[i] = (i * 2654435761U >> 13) & 0xBF;
  return {bytes, dtype, 0, k};
}

Numbers numbers(Tensors& tensors, const std::string& name, int rows, int row_shift, int steps,
                int batch = 1) {
  const int count = ceil_div(rows, 1 << row_shift) * steps;
  return {.data = tensors.gaussian(name, DType::kFloat32, static_cast<std::size_t>(batch) * count),
          .row_shift = row_shift,
          .batch_stride = batch > 1 ? count : 0,
          .row_stride = steps,
          .step_stride = 1};
}

struct ProductCase {
  const char* name;
  int m;
  int n;
  int steps;
  Schedule schedule;
  DType out = DType::kBFloat16;
  bool gated = false;
  std::vector<int> ends;  // of the experts, if it is grouped
};

void launch_product(Tensors& tensors, const Kernels& kernels, int index, const Variant& variant,
                    const ProductCase& shape) {
  const int k = shape.steps * kStepDepth - 16;
  const bool scaled = variant.summation == Summation::kScaled;
  const int batch = std::max<int>(shape.ends.size(), 1);
  const auto weights = [&](const std::string& name) {
    Operand result{operand(tensors, name, DType::kFloat8E4M3, batch * shape.n, k)};
    if (batch > 1) result.matrix.batch_stride = std::int64_t{shape.n} * k;
    result.factors.bias = numbers(tensors, "bias of " + name, shape.n, 0, 1, batch);
    (scaled ? result.factors.step_scale : result.factors.row_scale) = numbers(
        tensors, "scale of " + name, shape.n, scaled ? 7 : 0, scaled ? shape.steps : 1, batch);
    return result;
  };
  Problem problem{
      .batch = batch, .m = shape.m, .n = shape.n, .k = k, .summation = variant.summation};
  problem.a.matrix =
      operand(tensors, "a", variant.for_e5m2 ? DType::kFloat8E5M2 : DType::kFloat8E4M3, shape.m, k);
  (scaled ? problem.a.factors.step_scale : problem.a.factors.row_scale) =
      numbers(tensors, "scale of a", shape.m, 0, scaled ? shape.steps : 1);
  if (variant.quantizes) {
    problem.x = {tensors.gaussian("x", DType::kBFloat16, static_cast<std::size_t>(shape.m) * k),
                 DType::kBFloat16, 0, k};
    problem.a.factors.row_scale = kOnes;
  }
  problem.b = weights("b");
  problem.gated = shape.gated && variant.can_gate();
  if (problem.gated) problem.up = weights("up");
  const std::size_t out_bytes = static_cast<std::size_t>(shape.m) * shape.n * size_of(shape.out);
  problem.out = {tensors.output("out", out_bytes), shape.out, 0, shape.n};
  if (!shape.ends.empty()) {
    problem.grouped = true;
    int* ends = tensors.input<int>("offsets", batch);
    std::ranges::copy(shape.ends, ends);
    problem.routing = {.ends = ends, .bands = tensors.scratch("bands", band_list_bytes(problem))};
  }
  kernels.multiply(problem, index, shape.schedule, nullptr);
}

// Each ring wraps around in some case: of operands, of step scales, and of a tile's factors.
std::vector<ProductCase> cases_for(const Variant& variant) {
  const int tokens = variant.tokens;
  const int channels = variant.channels;
  const int long_k = std::max(2 * variant.stages + 1, 17);
  // One expert ends within a warp's rows, one is empty, one has two tiles, and three rows have
  // none.
  const auto grouped = [&](const char* name, Schedule schedule, int last_end) {
    return ProductCase{name,     tokens + 25,      channels - 8, 2,
                       schedule, DType::kBFloat16, false,        {21, 21, last_end}};
  };
  const ProductCase rejected = grouped("bad offsets", {}, 1 << 30);
  if (variant.layout == Layout::kMma) {
    return {rejected,
            grouped("experts", {}, tokens + 22),
            {"several tiles", tokens + 1, channels + 8, 1, {.band = 2}},
            {"gated, ragged, FP8", tokens - 3, channels - 5, 2, {}, DType::kFloat8E4M3, true},
            {"long", tokens, channels, variant.stages + 2, {}}};
  }
  if (variant.quantizes) {
    return {{"long", 3, channels, long_k, {}},
            {"scanned in parts", 4, channels, long_k, {.splits = 2}},
            {"split in three, gated", 1, channels - 8, 4, {.splits = 3}, DType::kBFloat16, true}};
  }
  if (variant.layout == Layout::kNarrow) {
    return {
        rejected,
        grouped("experts", {.splits = 2}, tokens + 22),
        {"split in three, warmed up", tokens - 3, channels - 8, 4, {.splits = 3, .warms_up = true}},
        {"gated, ragged, FP8",
         tokens + 1,
         channels - 5,
         2,
         {.splits = 2},
         DType::kFloat8E4M3,
         true},
        {"long, warmed up", 1, channels, long_k, {.warms_up = true}}};
  }
  return {rejected,
          grouped("experts", {}, tokens + 22),
          {"several tiles", tokens - 3, 5 * channels - 8, 1, {}},
          {"several tiles, unaligned", 5, 13 * channels - 5, 1, {}},
          {"pair, long", tokens + 1, channels, long_k, {.cluster_m = 2}},
          {"split in two", tokens - 3, 3 * channels - 8, 3, {.splits = 2}},
          {"four, gated, fp32",
           tokens + 1,
           2 * channels + 3,
           3,
           {.cluster_m = 2, .cluster_n = 2},
           DType::kFloat32,
           true}};
}

std::vector<KernelUnderTest> products_under_test(const std::string& kernel, const Kernels& kernels,
                                                 std::span<const Variant> variants) {
  std::vector<KernelUnderTest> all;
  for (int index = 0; index < std::ssize(variants); ++index) {
    const Variant& variant = variants[index];
    const auto synchronises_alike = [&](const Variant& other) {
      return other.layout == variant.layout && other.summation == variant.summation &&
             other.quantizes == variant.quantizes &&
             (variant.layout == Layout::kMma ||
              sm90::pairs_steps(other) == sm90::pairs_steps(variant));
    };
    constexpr std::array kPrefixes{"/fast/", "/precise/", "/scaled/"};
    KernelUnderTest tested{kernel + kPrefixes[static_cast<int>(variant.summation)] +
                           variant.name()};
    tested.distinct = std::none_of(variants.begin(), variants.begin() + index, synchronises_alike);
    for (const ProductCase& shape : cases_for(variant)) {
      tested.cases.push_back({shape.name, [=](Tensors& tensors) {
                                launch_product(tensors, kernels, index, variant, shape);
                              }});
    }
    all.push_back(tested);
  }
  return all;
}

CheckCase quantize_case(const Kernels& kernels, const char* name, DType dtype, Quantization work) {
  return {name, [=](Tensors& tensors) mutable {
            const std::size_t count = static_cast<std::size_t>(work.rows) * work.k;
            const int across = work.regions_across();
            work.x = {tensors.gaussian("x", dtype, count), dtype, 0, work.k};
            work.out = {tensors.output("out", count), DType::kFloat8E4M3, 0, work.k};
            work.scale = {
                .data = tensors.output("scale", sizeof(float) * work.regions_down() * across),
                .row_stride = across,
                .step_stride = 1};
            work.limit = kLargestFloat8<Float8E4M3>;
            kernels.quantize(work, nullptr);
          }};
}

std::vector<KernelUnderTest> quantizers_under_test(const std::string& kernel,
                                                   const Kernels& kernels) {
  std::vector<KernelUnderTest> all;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    all.push_back(
        {kernel + "/" + std::string(name_of(dtype)),
         {quantize_case(kernels, "ragged blocks", dtype,
                        {.rows = 130, .k = 133, .region_rows = 128, .region_columns = 128}),
          quantize_case(kernels, "groups", dtype, {.rows = 70, .k = 392, .region_columns = 128}),
          quantize_case(kernels, "rows", dtype, {.rows = 5, .k = 1800, .region_columns = 1800}),
          quantize_case(kernels, "long rows", dtype,
                        {.rows = 2, .k = 17000, .region_columns = 17000})},
         all.empty()});
  }
  return all;
}

const RegisterKernels kProducts([] {
  return products_under_test("fp8", sm90::kernels(), sm90::kVariants);
});
const RegisterKernels kQuantizers([] {
  return quantizers_under_test("quantize", sm90::kernels());
});
const RegisterKernels kSm80Products([] {
  return products_under_test("sm80_fp8", sm80::kernels(), sm80::kVariants);
});
const RegisterKernels kSm80Quantizers([] {
  return quantizers_under_test("sm80_quantize", sm80::kernels());
});

}  // namespace
}  // namespace tilesieve::lab
