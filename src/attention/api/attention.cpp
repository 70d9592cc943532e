#include "tilesieve/attention.hpp"

#include <algorithm>
#include <array>

#include "attention/api/call.hpp"
#include "attention/api/execution.hpp"
#include "core/errors.hpp"

namespace tilesieve {
namespace {

constexpr std::array<std::string_view, 3> kPrecisionNames{"native", "int8", "int8_fp8"};

std::size_t measure(const attn::Arguments& arguments) {
  const attn::Call call = attn::check_call(arguments);
  return attn::Execution(call, nullptr).workspace_bytes();
}

void run(const attn::Arguments& arguments, Workspace workspace, Stream stream) {
  const attn::Call call = attn::check_call(arguments);
  attn::check_memory(call);
  const attn::Execution execution(call, workspace.data);
  const std::size_t available = workspace.data == nullptr ? 0 : workspace.bytes;
  if (available < execution.workspace_bytes()) {
    fail_value("workspace has ", available, " bytes, but this call needs ",
               execution.workspace_bytes());
  }
  execution.run(stream);
}

}  // namespace

std::string_view precision_name(Precision precision) {
  const auto index = static_cast<std::size_t>(precision);
  if (index >= kPrecisionNames.size()) {
    fail_value("precision ", static_cast<int>(precision), " is not a member of Precision");
  }
  return kPrecisionNames[index];
}

Precision precision_from_name(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisionNames, name);
  if (found == kPrecisionNames.end()) {
    fail_value("precision must be 'native', 'int8' or 'int8_fp8', got '", name, "'");
  }
  return static_cast<Precision>(found - kPrecisionNames.begin());
}

std::size_t attention_workspace(const AttentionTensors& tensors, const AttentionOptions& options) {
  return measure({tensors, options});
}

void attention(const AttentionTensors& tensors, const AttentionOptions& options,
               Workspace workspace, Stream stream) {
  run({tensors, options}, workspace, stream);
}

std::size_t attention_backward_workspace(const AttentionTensors& tensors,
                                         const AttentionGradients& gradients,
                                         const AttentionOptions& options) {
  return measure({tensors, options, &gradients});
}

void attention_backward(const AttentionTensors& tensors, const AttentionGradients& gradients,
                        const AttentionOptions& options, Workspace workspace, Stream stream) {
  run({tensors, options, &gradients}, workspace, stream);
}

std::size_t attention_varlen_workspace(const AttentionTensors& tensors,
                                       const PackedSequences& sequences,
                                       const AttentionOptions& options) {
  return measure({tensors, options, nullptr, &sequences});
}

void attention_varlen(const AttentionTensors& tensors, const PackedSequences& sequences,
                      const AttentionOptions& options, Workspace workspace, Stream stream) {
  run({tensors, options, nullptr, &sequences}, workspace, stream);
}

std::size_t attention_varlen_backward_workspace(const AttentionTensors& tensors,
                                                const AttentionGradients& gradients,
                                                const PackedSequences& sequences,
                                                const AttentionOptions& options) {
  return measure({tensors, options, &gradients, &sequences});
}

void attention_varlen_backward(const AttentionTensors& tensors, const AttentionGradients& gradients,
                               const PackedSequences& sequences, const AttentionOptions& options,
                               Workspace workspace, Stream stream) {
  run({tensors, options, &gradients, &sequences}, workspace, stream);
}

}  // namespace tilesieve
