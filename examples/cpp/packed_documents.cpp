// Causal attention within three documents that are packed into one row of a batch.
// It runs on the CPU. On a GPU, give the views device memory, bf16 and `Device::cuda()`.
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <tilesieve/tilesieve.hpp>
#include <vector>

namespace ts = tilesieve;

constexpr std::int64_t kTokens = 512;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadDim = 64;
constexpr std::int64_t kPerToken = kHeads * kHeadDim;

ts::TensorView view_of(std::vector<float>& values) {
  return ts::TensorView::contiguous(values.data(), ts::DType::kFloat32, ts::Device::cpu(),
                                    {1, kTokens, kHeads, kHeadDim});
}

int main() try {
  // With equal scores, and each token's position as its value, a row's output is the mean position
  // of the keys that it sees.
  std::vector<float> q(kTokens * kPerToken, 1);
  std::vector<float> k = q;
  std::vector<float> v;
  for (int token = 0; token < kTokens; ++token) v.insert(v.end(), kPerToken, token);
  std::vector<float> out(v.size());

  const std::vector<std::int32_t> offsets{0, 100, 400, kTokens};
  const ts::Mask mask = ts::Mask::from_cu_seqlens(
      ts::TensorView::contiguous(offsets.data(), ts::DType::kInt32, ts::Device::cpu(), {4}),
      kTokens);

  const ts::AttentionTensors tensors{view_of(q), view_of(k), view_of(v), view_of(out)};
  const ts::AttentionOptions options{.mask = mask};
  std::vector<std::byte> scratch(ts::attention_workspace(tensors, options));
  ts::attention(tensors, options, {scratch.data(), scratch.size()});

  for (const int token : {99, 100, 511}) {
    std::cout << "token " << token << " looks at " << out[token * kPerToken] << " on average\n";
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
