#include "gemm/engine.hpp"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

#include "gemm/cpu/kernels.hpp"
#include "gemm/schedule/cost_model.hpp"

namespace tilesieve::gemm {
namespace {

using cpu::Blocking;

constexpr auto kBlockings = std::to_array<Blocking>(
    {{16, 16}, {16, 64}, {64, 32}, {64, 128}, {128, 64}, {128, 256}, {256, 128}, {256, 256}});

// Tall and wide blocks widen each operand less often; small ones share the work more evenly.
double predict_microseconds(const Problem& problem, Blocking blocking) {
  constexpr double kMultiplyAddsPerMicrosecond = 25'000;
  constexpr double kWideningsPerMicrosecond = 1'500;
  const auto m = static_cast<int>(std::ceil(tokens_per_matrix(problem)));
  const double tokens = std::min(blocking.tokens, round_up(m, cpu::kRegisterTokens));
  const double channels = std::min(blocking.channels, round_up(problem.n, cpu::kRegisterChannels));
  const std::int64_t tasks = std::llround(matrices_in_use(problem)) * ceil_div(m, blocking.tokens) *
                             ceil_div(problem.n, blocking.channels);
  const double per_k = tokens * channels / kMultiplyAddsPerMicrosecond +
                       (tokens + channels) / kWideningsPerMicrosecond;
  return ceil_div<std::int64_t>(tasks, omp_get_max_threads()) * per_k * std::max(problem.k, 1) *
         (problem.gated ? 2 : 1);
}

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuEngine final : public Engine {
 public:
  [[nodiscard]] std::string device_name() const override {
    static const std::string kProcessor = processor_name();
    return kProcessor + ", " + std::to_string(omp_get_max_threads()) + " threads";
  }

  [[nodiscard]] int kernel_version() const override { return 1; }

  [[nodiscard]] std::vector<Candidate> candidates(const Problem& problem) const override {
    std::vector<Candidate> all;
    all.reserve(kBlockings.size());
    for (int i = 0; i < std::ssize(kBlockings); ++i) {
      all.push_back({{i}, predict_microseconds(problem, kBlockings[i])});
    }
    std::ranges::stable_sort(all, {}, &Candidate::microseconds);
    return all;
  }

  [[nodiscard]] std::string name_of(const Choice& choice) const override {
    const Blocking blocking = kBlockings[choice.variant];
    return "block" + std::to_string(blocking.tokens) + "x" + std::to_string(blocking.channels);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Problem& /*problem*/) const override { return 0; }

  void multiply(const Problem& problem, const Choice& choice, void* /*workspace*/,
                Stream /*stream*/) const override {
    cpu::multiply(problem, kBlockings[choice.variant]);
  }

  void quantize(const Quantization& quantization, Stream /*stream*/) const override {
    cpu::quantize(quantization);
  }
};

}  // namespace

const Engine& cpu_engine() {
  static const CpuEngine kEngine;
  return kEngine;
}

}  // namespace tilesieve::gemm
