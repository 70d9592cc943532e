// A checked attention call, as the back ends receive it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>

#include "attention/score/modifiers.hpp"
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

// An operand's batch entries and rows as positions on one axis, as TMA needs them.
struct RowSteps {
  static constexpr std::int64_t kStrideLimitBytes = std::int64_t{1} << 34;

  std::int64_t bytes;  // from one position to the next
  std::int64_t per_batch;
  std::int64_t per_row;

  // Frameworks leave any stride on an axis of one element.
  static RowSteps of(const Operand& operand, std::int64_t batch, std::int64_t rows,
                     int element_bytes) {
    const std::int64_t batch_bytes = batch == 1 ? 0 : operand.batch_stride * element_bytes;
    const std::int64_t row_bytes =
        rows == 1 ? max_of<std::int64_t>(batch_bytes, 16) : operand.row_stride * element_bytes;
    const std::int64_t bytes = std::gcd(batch_bytes, row_bytes);
    return {bytes, batch_bytes / bytes, row_bytes / bytes};
  }

  // Whether TMA can, given that the tensor is aligned.
  static bool can_address(const Strided& tensor, int element_bytes) {
    for (int axis = 0; axis < 3; ++axis) {
      const std::int64_t stride = tensor.strides[axis];
      if (tensor.shape[axis] > 1 && (stride <= 0 || stride >= kStrideLimitBytes / element_bytes))
        return false;
    }
    return of({nullptr, tensor.strides[0], tensor.strides[1]}, tensor.shape[0], tensor.shape[1],
              element_bytes)
               .count(tensor.shape[0], tensor.shape[1]) < INT32_MAX;
  }

  // Up to the end of the last entry's `rows`.
  [[nodiscard]] std::int64_t count(std::int64_t batch, std::int64_t rows) const {
    return (batch - 1) * per_batch + rows * per_row;
  }
};

// Head dims. Heads wider than the usual are for Hopper and the CPU, and latent ones forward only.
inline constexpr int kMostUsualChannels = 256;
inline constexpr int kMostWideChannels = 512;
inline constexpr int kMostLatentChannels = 576;

// Calls of more queries never split their keys, so that a sequence's bits are its own.
inline constexpr int kFewQueries = 128;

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
  [[nodiscard]] bool is_wide() const { return max_of(head_dim, value_dim) > kMostUsualChannels; }
};

// What the host knows of a call's mask.
struct Masking {
  enum Form : std::uint8_t { kBand, kIntervals, kCells };

  Form form = kBand;
  bool per_query_head = false;
  bool has_window = false;       // that hides earlier keys
  bool is_causal = false;        // by the call or by its mask
  mask::Band band;               // of `causal` and `window`, unless offsets align them
  std::optional<int> sequences;  // how many offsets mark
  bool scattered = false;        // see mask::is_scattered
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
  std::uint8_t* residual = nullptr;  // contiguous, shaped like out: see residual.hpp. Likewise.
  Masking masking;
  ScoreModifiers modifiers;
  float* max_logit = nullptr;   // [heads], or null
  float* row_maxima = nullptr;  // with it: scratch memory shaped like lse
  bool batch_invariant = false;

  // Whether the forward pass needs the kernels with score modifiers.
  [[nodiscard]] bool is_modified() const { return modifiers.any() || max_logit != nullptr; }
  [[nodiscard]] bool may_split_keys() const {
    return precision == Precision::kNative && !batch_invariant && max_logit == nullptr &&
           !modifiers.dropout.drops();
  }
};

struct BackwardProblem {
  ForwardProblem forward;  // its `out`, `lse` and `residual` are inputs here
  Operand d_out, d_q, d_k, d_v;
  const float* d_lse = nullptr;  // laid out like lse, or null
  float* d_sinks = nullptr;      // [heads], or null
  Strided d_bias;                // laid out like the bias, but with any strides; or without data
};

// What a back end asks of its operands. The dispatcher goes through copies where they differ.
struct Requirements {
  // Of every operand's address, strides and channel count, in bytes. Above 1, the strides of
  // axes longer than 1 must also be positive and under 2^34 bytes, and RowSteps must fit int32.
  int alignment = 1;
  bool positive_forward_scale = false;
  bool reads_residual = true;
  bool native_precision = true;  // it has no 8-bit modes
  bool wide_heads = true;
};

// Calls run on the current device. Workspaces are 256-byte aligned and hold anything on entry;
// their sizes depend on no pointer of the problem.
class Engine {
 public:
  virtual ~Engine() = default;

  [[nodiscard]] virtual Requirements requirements() const = 0;

  [[nodiscard]] virtual mask::Tiling forward_tiling(const ForwardProblem& problem) const = 0;
  [[nodiscard]] virtual std::size_t forward_workspace(const ForwardProblem& problem) const = 0;
  virtual void forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                       Stream stream) const = 0;

  [[nodiscard]] virtual mask::Tiling backward_tiling(const BackwardProblem& problem) const = 0;
  [[nodiscard]] virtual std::size_t backward_workspace(const BackwardProblem& problem) const = 0;
  virtual void backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                        Stream stream) const = 0;
};

const Engine& cpu_engine();

// Defined in the main library when it is built with CUDA, and again in the simulator's library.
const Engine& sm90_engine();
const Engine& sm80_engine();

}  // namespace tilesieve::attn
