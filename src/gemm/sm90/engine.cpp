// The sm90 and sim back ends: one planner in front of either build of the kernels.
#include "gemm/engine.hpp"

#include <utility>

#include "core/device.hpp"
#include "core/sim_library.hpp"
#include "gemm/sm90/kernels.hpp"
#include "gemm/sm90/planner.hpp"
#include "gemm/sm90/variants.hpp"

namespace tilesieve::gemm {
namespace {

constexpr int kTmaAlignment = 16;
constexpr int kSimulatedMultiprocessors = 8;  // few, so that small products meet the usual choices

// Points `problem` at copies of the operands that TMA cannot read, and lists those to be made.
class Repacking {
 public:
  Repacking(Problem& problem, void* workspace) : workspace_(static_cast<std::byte*>(workspace)) {
    consider(problem.a.matrix, problem, problem.m);
    consider(problem.b.matrix, problem, problem.n);
    if (problem.gated) consider(problem.up.matrix, problem, problem.n);
    problem.k = max_of(problem.k, 1);  // an empty sum is one of zeros
  }

  [[nodiscard]] const std::vector<sm90::RowCopy>& copies() const { return copies_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  void consider(Matrix& matrix, const Problem& problem, int rows) {
    const std::int64_t pitch = round_up(max_of(problem.k, 1), kTmaAlignment);
    if (rows == 1) matrix.row_stride = pitch;
    if (problem.k > 0 && matrix.rows_are_aligned(kTmaAlignment) && matrix.row_stride > 0 &&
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
  std::vector<sm90::RowCopy> copies_;
  std::size_t bytes_ = 0;
};

class Sm90Engine final : public Engine {
 public:
  Sm90Engine(const sm90::Kernels& kernels, std::string name, int multiprocessors)
      : kernels_(kernels), name_(std::move(name)), multiprocessors_(multiprocessors) {}

  [[nodiscard]] std::string device_name() const override {
    return name_ + ", " + std::to_string(multiprocessors_) + " SMs";
  }

  [[nodiscard]] int kernel_version() const override { return sm90::kKernelVersion; }

  [[nodiscard]] std::vector<Candidate> candidates(const Problem& problem) const override {
    return sm90::rank_candidates(problem, multiprocessors_);
  }

  [[nodiscard]] std::string name_of(const Choice& choice) const override {
    return sm90::name_of(choice);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Problem& problem) const override {
    Problem readable = problem;
    return Repacking(readable, nullptr).bytes();
  }

  void multiply(const Problem& problem, const Choice& choice, void* workspace,
                Stream stream) const override {
    Problem readable = problem;
    const Repacking repacking(readable, workspace);
    for (const sm90::RowCopy& copy : repacking.copies()) kernels_.copy_rows(copy, stream);
    kernels_.multiply(readable, choice.variant, choice.schedule, stream);
  }

  void quantize(const Quantization& quantization, Stream stream) const override {
    kernels_.quantize(quantization, stream);
  }

 private:
  const sm90::Kernels& kernels_;
  std::string name_;
  int multiprocessors_;
};

const Engine& sim_engine() {
  using Export = decltype(&tilesieve_sim_fp8_kernels);
  static const Sm90Engine kEngine(
      *reinterpret_cast<Export>(sim_symbol("tilesieve_sim_fp8_kernels"))(), "simulator",
      kSimulatedMultiprocessors);
  return kEngine;
}

}  // namespace

const Engine& engine_for(Backend backend, [[maybe_unused]] Device device) {
  if constexpr (kHasCuda) {
    if (backend == Backend::kSm90) {
      static const std::vector<Sm90Engine> kEngines = [] {
        std::vector<Sm90Engine> engines;
        for (const GpuInfo& gpu : gpus()) {
          engines.emplace_back(sm90::kernels(), gpu.name, gpu.multiprocessors);
        }
        return engines;
      }();
      return kEngines[device.index];
    }
  }
  return backend == Backend::kSim ? sim_engine() : cpu_engine();
}

}  // namespace tilesieve::gemm
