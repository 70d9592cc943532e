#include "tilesieve/attention.hpp"

#include "attention/call.hpp"
#include "attention/execution.hpp"
#include "core/errors.hpp"

namespace tilesieve {
namespace {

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
