// What a back end offers: the ways in which it can run a product, and the running.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "gemm/problem.hpp"
#include "gemm/schedule/variant.hpp"

namespace tilesieve::gemm {

// One way to run a product.
struct Choice {
  int variant = 0;  // in the engine's table
  Schedule schedule;
};

struct Candidate {
  Choice choice;
  double microseconds = 0;  // as the cost model predicts
};

class Engine {
 public:
  virtual ~Engine() = default;

  // What a tuned choice is good for: the device, and the generation of the kernels.
  [[nodiscard]] virtual std::string device_name() const = 0;
  [[nodiscard]] virtual int kernel_version() const = 0;

  // All that can run `problem`, whatever its M, the likeliest to be fastest first. Never empty.
  [[nodiscard]] virtual std::vector<Candidate> candidates(const Problem& problem) const = 0;
  [[nodiscard]] virtual std::string name_of(const Choice& choice) const = 0;

  // The same for every choice. The output is not empty.
  [[nodiscard]] virtual std::size_t workspace_bytes(const Problem& problem) const = 0;
  virtual void multiply(const Problem& problem, const Choice& choice, void* workspace,
                        Stream stream) const = 0;

  // A choice in place of `choice` that makes the tokens from `x` itself, if there is one.
  [[nodiscard]] virtual std::optional<Choice> quantizing(const Problem& /*problem*/,
                                                         const Choice& /*choice*/,
                                                         const Matrix& /*x*/) const {
    return std::nullopt;
  }
  [[nodiscard]] virtual bool heeds_all_clear(const Problem& /*problem*/,
                                             const Choice& /*choice*/) const {
    return false;
  }
  virtual void quantize(const Quantization& quantization, Stream stream) const = 0;
};

// `backend` is not kAuto, and can serve `device`.
const Engine& engine_for(Backend backend, Device device);

const Engine& cpu_engine();

}  // namespace tilesieve::gemm
