// A checked attention call, as the back ends receive it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"
#include "mask/plan.hpp"
#include "tilesieve/attention.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::attn {

// A [batch, rows, heads, channels] tensor whose channels are contiguous. Strides count elements.
struct Operand {
  void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;

  template <class Element>
  [[nodiscard]] TS_HOST_DEVICE Element* row(int batch, int row, int head) const {
    return static_cast<Element*>(data) + batch * batch_stride + row * row_stride +
           head * head_stride;
  }
};

// Every extent is at least 1: calls with nothing to sum never reach a back end.
struct Extents {
  int batch = 0;
  int q_len = 0;
  int kv_len = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;

  [[nodiscard]] TS_HOST_DEVICE int group_size() const { return heads / kv_heads; }
};

struct ForwardProblem {
  DType dtype = DType::kBFloat16;
  Extents size;
  float scale = 1;
  float softcap = 0;  // 0 for none
  Operand q, k, v, out;
  const float* sinks = nullptr;  // [heads], or null
  float* lse = nullptr;          // contiguous [batch, heads, q_len]; may be null in a forward call
  Precision precision = Precision::kNative;
  bool suits_tall_tiles = false;  // many rows, and no mask or window whose edges would cut them
};

struct BackwardProblem {
  ForwardProblem forward;  // its `out` and `lse` are inputs here
  Operand d_out, d_q, d_k, d_v;
  const float* d_lse = nullptr;  // laid out like lse, or null
  float* d_sinks = nullptr;      // [heads], or null
};

// What a back end asks of its operands. The dispatcher goes through copies where they differ.
struct Requirements {
  // Of every operand's address, strides and channel count, in bytes. Above 1, the strides of
  // axes longer than 1 must also be positive and under 2^40 bytes.
  int alignment = 1;
  bool positive_forward_scale = false;
  bool native_precision = true;  // it has no 8-bit modes
};

// Calls run on the current device. Workspaces are 256-byte aligned and hold anything on entry;
// their sizes depend on `dtype`, `size`, `softcap` and `precision` alone.
class Engine {
 public:
  virtual ~Engine() = default;

  [[nodiscard]] virtual Requirements requirements() const = 0;

  [[nodiscard]] virtual mask::TileShape forward_tile(const ForwardProblem& problem) const = 0;
  [[nodiscard]] virtual std::size_t forward_workspace(const ForwardProblem& problem) const = 0;
  virtual void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                       Stream stream) const = 0;

  [[nodiscard]] virtual mask::TileShape backward_tile(const BackwardProblem& problem) const = 0;
  [[nodiscard]] virtual std::size_t backward_workspace(const BackwardProblem& problem) const = 0;
  virtual void backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                        Stream stream) const = 0;
};

const Engine& cpu_engine();

// Defined in the main library when it is built with CUDA, and again in the simulator's library.
const Engine& sm90_engine();
const Engine& sm80_engine();

}  // namespace tilesieve::attn
