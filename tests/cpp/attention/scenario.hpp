// An attention call described by its shape and options, run through the public API.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "guarded.hpp"
#include "lab/reference.hpp"
#include "tilesieve/tilesieve.hpp"

namespace tilesieve::test {

// A mask in FlashMask's form.
struct IndexMask {
  bool causal;
  // The indices of a key in one slice, where slices count through batch entries and heads.
  std::function<std::vector<std::int32_t>(int slice, int key)> indices;
  int batch = 1;
  int heads = 1;
};

// Documents that end at these rows, the last of which is the length.
IndexMask causal_documents(const std::vector<int>& ends);

struct Scenario {
  std::string name;
  int batch = 1;
  int q_len = 200;
  int kv_len = q_len;
  int heads = 1;
  int kv_heads = heads;
  int head_dim = 64;
  int value_dim = head_dim;
  DType dtype = DType::kBFloat16;
  std::optional<IndexMask> mask;
  bool causal = false;
  Window window;
  std::optional<double> scale;
  std::optional<double> softcap;
  std::vector<float> sinks;
  std::vector<std::int64_t> bias;  // its shape, of four axes
  bool alibi = false;
  double dropout = 0;
  bool max_logit = false;
  bool through_lse = false;
  float deviation = 1;  // of q, k and v
  int gap = 0;          // between the heads of every tensor, in elements
};

inline void PrintTo(const Scenario& scenario, std::ostream* stream) { *stream << scenario.name; }

using Results = std::map<std::string, std::vector<float>>;

// A scenario's tensors on a back end, with seeded inputs.
class Call {
 public:
  Call(const Scenario& scenario, Backend backend);

  Guarded& operator[](const std::string& name) { return tensors_.at(name); }

  [[nodiscard]] AttentionTensors tensors() const;
  [[nodiscard]] AttentionGradients gradients() const;
  AttentionOptions options;

  Results forward();
  Results forward_and_backward();

  [[nodiscard]] lab::AttentionCase reference_case(bool backward) const;
  void expect_accurate(const Results& results) const;

 private:
  [[nodiscard]] std::optional<TensorView> on_device(const std::string& name) const;
  [[nodiscard]] std::optional<TensorView> on_host(const std::string& name) const;

  Device device_;
  bool indices_are_causal_ = false;
  std::map<std::string, Guarded> tensors_;
};

// Infinite if a value is NaN. Equal infinities are no error.
double largest_error(const std::vector<float>& actual, const std::vector<double>& expected);

inline constexpr Backend kAllBackends[] = {Backend::kCpu, Backend::kSim, Backend::kSm90,
                                           Backend::kSm80};

Device device_for(Backend backend);

// Call it in SetUp: it skips a back end whose GPU is missing. The others always run.
void skip_without(Backend backend);

}  // namespace tilesieve::test
