// Checks the arguments of a product, and turns them into problems for a back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "gemm/engine.hpp"
#include "tilesieve/fp8.hpp"

namespace tilesieve::gemm {

inline constexpr Needs kFp8Needs{.sm80_from = 89,
                                 .sm80_rule = "FP8 needs a GPU of compute capability 8.9 or later"};

struct Product {
  const Engine* engine;
  Backend backend;
  Device device;
  // They differ only in their addresses. None if the output is empty; several only if its leading
  // axes fold into no single one.
  std::vector<Problem> problems;

  [[nodiscard]] std::size_t workspace_bytes() const;
  void run(const Choice& choice, Workspace workspace, Stream stream) const;
};

// Tensors need memory behind them only in order to run.
enum class Purpose : std::uint8_t { kRun, kPlan };

// The tensors of any of the four products. It is gated if it has `up`, and grouped if `offsets`.
struct ProductTensors {
  struct Weights {
    TensorView values;
    fp8::Scale scale;
    std::optional<TensorView> bias;
  };

  TensorView a;
  fp8::Scale scale_a;
  Weights b;
  std::optional<Weights> up;
  std::optional<TensorView> offsets;
  TensorView out;
};

Product check_product(const ProductTensors& tensors, const fp8::MatmulOptions& options,
                      Purpose purpose = Purpose::kRun);

// `fp8::quantize`, which also gives the all-clear if that has a word.
void quantize_for_product(const fp8::QuantizeTensors& tensors, const fp8::QuantizeOptions& options,
                          Workspace workspace, AllClear all_clear, Stream stream);

// Throws unless `workspace` holds `bytes` that are aligned for copies of operands.
void require_workspace(Workspace workspace, std::size_t bytes);

// "none", "relu", "gelu", "gelu_tanh" or "silu".
std::string_view name_of(Activation activation);

}  // namespace tilesieve::gemm
