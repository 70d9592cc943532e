// The sm90, sm80 and sim back ends: one planner in front of any build of the kernels.
#include "gemm/engine.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/override.hpp"
#include "core/sim_library.hpp"
#include "gemm/common/kernels.hpp"
#include "gemm/schedule/band.hpp"
#include "gemm/schedule/cost_model.hpp"
#include "gemm/schedule/planner.hpp"
#include "gemm/sm80/variants.hpp"
#include "gemm/sm90/variants.hpp"

namespace tilesieve::gemm {
namespace {

// A slice of a Hopper card, so that small products meet the usual choices.
constexpr Card kSimulatedCard{
    .multiprocessors = 8, .memory_bytes_per_microsecond = 3.35e6, .l2_bytes = 50e6};

struct Architecture {
  Family family;
  int kernel_version;
  const char* suffix;       // of a device's name in the cache: a Hopper card runs both
  bool reads_whole_chunks;  // even past the end of a row
};

constexpr Architecture kSm90{
    {sm90::kVariants, sm90::predict_microseconds}, sm90::kKernelVersion, "", false};
constexpr Architecture kSm80{
    {sm80::kVariants, sm80::predict_microseconds}, sm80::kKernelVersion, ", sm80", true};

// Points `problem` at copies of the operands that a kernel cannot read, and lists those to be made.
class Repacking {
 public:
  Repacking(const Architecture& architecture, Problem& problem, void* workspace)
      : workspace_(static_cast<std::byte*>(workspace)),
        pads_rows_(problem.k == 0 ||
                   (architecture.reads_whole_chunks && problem.k % kChunkBytes != 0)) {
    consider(problem.a.matrix, problem, problem.m);
    consider(problem.b.matrix, problem, problem.n);
    if (problem.gated) consider(problem.up.matrix, problem, problem.n);
    problem.k = max_of(problem.k, 1);  // an empty sum is one of zeros
  }

  [[nodiscard]] const std::vector<RowCopy>& copies() const { return copies_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  void consider(Matrix& matrix, const Problem& problem, int rows) {
    const std::int64_t pitch = round_up(max_of(problem.k, 1), kChunkBytes);
    if (rows == 1) matrix.row_stride = pitch;
    if (!pads_rows_ && matrix.rows_are_aligned(kChunkBytes) && matrix.row_stride > 0 &&
        matrix.batch_stride >= 0) {
      return;
    }
    const int batch = matrix.batch_stride == 0 ? 1 : problem.batch;
    const Matrix copy{workspace_ != nullptr ? workspace_ + bytes_ : nullptr, matrix.dtype,
                      batch == 1 ? 0 : pitch * rows, pitch};
    copies_.push_back({std::exchange(matrix, copy), copy, batch, rows, problem.k});
    bytes_ += pitch * rows * batch;
  }

  std::byte* workspace_;
  bool pads_rows_;
  std::vector<RowCopy> copies_;
  std::size_t bytes_ = 0;
};

class KernelEngine final : public Engine {
 public:
  KernelEngine(const Architecture& architecture, const Kernels& kernels, std::string name,
               Card card)
      : architecture_(architecture), kernels_(kernels), name_(std::move(name)), card_(card) {}

  [[nodiscard]] std::string device_name() const override {
    return name_ + ", " + std::to_string(card_.multiprocessors) + " SMs" + architecture_.suffix;
  }

  [[nodiscard]] int kernel_version() const override { return architecture_.kernel_version; }

  [[nodiscard]] std::vector<Candidate> candidates(const Problem& problem) const override {
    return rank_candidates(architecture_.family, problem, card_);
  }

  [[nodiscard]] std::string name_of(const Choice& choice) const override {
    return gemm::name_of(architecture_.family.variants[choice.variant], choice.schedule);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Problem& problem) const override {
    Problem readable = problem;
    return Repacking(architecture_, readable, nullptr).bytes() + band_list_bytes(problem);
  }

  void multiply(const Problem& problem, const Choice& choice, void* workspace,
                Stream stream) const override {
    Problem readable = problem;
    const Repacking repacking(architecture_, readable, workspace);
    if (problem.grouped)
      readable.routing.bands = static_cast<std::byte*>(workspace) + repacking.bytes();
    for (const RowCopy& copy : repacking.copies()) kernels_.copy_rows(copy, stream);
    const Kernels* const other = &architecture_ == &kSm90 ? Override<Kernels>::current() : nullptr;
    const Kernels& kernels = other != nullptr ? *other : kernels_;
    kernels.multiply(readable, choice.variant, choice.schedule, stream);
  }

  [[nodiscard]] std::optional<Choice> quantizing(const Problem& problem, const Choice& choice,
                                                 const Matrix& x) const override {
    const bool fits = problem.m <= sm90::kMostUnquantizedTokens && problem.batch == 1 &&
                      !problem.grouped && problem.k > 0 && problem.k % kChunkBytes == 0 &&
                      size_of(x.dtype) == 2 && x.rows_are_aligned(kChunkBytes);
    const std::span<const Variant> variants = architecture_.family.variants;
    if (!fits || variants[choice.variant].for_e5m2) return std::nullopt;
    const auto found = std::ranges::find_if(variants, [&](const Variant& variant) {
      return variant.quantizes && variant.summation == problem.summation;
    });
    if (found == variants.end()) return std::nullopt;
    // Every block repeats the quantizing, so K is split only to fill the SMs once. Clusters of more
    // than two do not reach them all.
    const int tiles = ceil_div(problem.n, found->width(problem.gated));
    const int sms = card_.multiprocessors;
    const int filling = max_of(min_of(sms / tiles, 2), sms * 7 / 8 / tiles);
    const int splits = clamp_to(filling, 1, choice.schedule.splits);
    const int own_columns = min_of(ceil_div(problem.steps(), splits) * kStepDepth, problem.k);
    if (!sm90::can_hold_tokens(problem.m, own_columns)) return std::nullopt;
    return Choice{static_cast<int>(found - variants.begin()), {.splits = splits}};
  }

  // With a workspace, another kernel comes between the two. Blocks of a later wave gain nothing.
  [[nodiscard]] bool heeds_all_clear(const Problem& problem, const Choice& choice) const override {
    const Variant& variant = architecture_.family.variants[choice.variant];
    return variant.layout == Layout::kNarrow && workspace_bytes(problem) == 0 &&
           block_count(problem, variant, choice.schedule) <=
               card_.multiprocessors * variant.blocks_per_sm;
  }

  void quantize(const Quantization& quantization, Stream stream) const override {
    kernels_.quantize(quantization, stream);
  }

 private:
  const Architecture& architecture_;
  const Kernels& kernels_;
  std::string name_;
  Card card_;
};

const Engine& sim_engine() {
  const auto engine = [](const Architecture& architecture, const char* symbol) {
    using Export = decltype(&tilesieve_sim_fp8_sm90);
    return KernelEngine(architecture, *reinterpret_cast<Export>(sim_symbol(symbol))(), "simulator",
                        kSimulatedCard);
  };
  static const KernelEngine kForSm90 = engine(kSm90, "tilesieve_sim_fp8_sm90");
  static const KernelEngine kForSm80 = engine(kSm80, "tilesieve_sim_fp8_sm80");
  return simulated_backend() == Backend::kSm80 ? kForSm80 : kForSm90;
}

}  // namespace

const Engine& engine_for(Backend backend, [[maybe_unused]] Device device) {
  if constexpr (kHasCuda) {
    if (is_gpu(device)) {
      static const std::vector<KernelEngine> kEngines = [] {
        std::vector<KernelEngine> engines;
        for (const GpuInfo& gpu : gpus()) {
          const Card card{gpu.multiprocessors, memory_bytes_per_second(gpu.device) / 1e6,
                          static_cast<double>(gpu.l2_bytes)};
          engines.emplace_back(kSm90, sm90::kernels(), gpu.name, card);
          engines.emplace_back(kSm80, sm80::kernels(), gpu.name, card);
        }
        return engines;
      }();
      return kEngines[2 * device.index + (backend == Backend::kSm80 ? 1 : 0)];
    }
  }
  return backend == Backend::kSim ? sim_engine() : cpu_engine();
}

}  // namespace tilesieve::gemm
