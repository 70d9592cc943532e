// K and V as the quantizing kernels leave them in a call's workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/problem.hpp"
#include "attention/quantize/format.hpp"

namespace tilesieve::attn::eight_bit {

// The keys that one block summarises.
inline constexpr int kChunkKeys = 4 * kTileKeys;

// Where there are two tensors, K comes first.
struct Quantized {
  int tiles = 0;  // a slot
  int chunks = 0;
  int key_stride = 0;
  int tensors = 0;  // 2 if V is quantized too

  std::int8_t* keys = nullptr;           // [slots, kv_len, key_stride]
  std::uint8_t* values = nullptr;        // e4m3 [slots, tiles, value_dim, kTileKeys]; see key_at
  float* key_scales = nullptr;           // [slots, tiles]
  float* key_means = nullptr;            // [slots, kMaxChannels]; 0 past the head dim
  ChannelScale* value_scales = nullptr;  // [slots, kMaxChannels]
  ChannelSummary* summaries = nullptr;   // [slots, tensors, chunks, kMaxChannels]
  std::size_t bytes = 0;

  // With a null `memory`, good only for `bytes`.
  static Quantized in(void* memory, const ForwardProblem& problem) {
    const Extents& size = problem.size;
    Quantized all{.tiles = ceil_div(size.kv_len, kTileKeys),
                  .chunks = ceil_div(size.kv_len, kChunkKeys),
                  .key_stride = round_up(size.head_dim, 16),
                  .tensors = problem.precision == Precision::kInt8Fp8 ? 2 : 1};
    const auto place = [&]<class T>(T*& array, std::size_t per_slot) {
      if (memory != nullptr)
        array = reinterpret_cast<T*>(static_cast<std::byte*>(memory) + all.bytes);
      all.bytes += round_up<std::size_t>(sizeof(T) * per_slot * size.batch * size.kv_heads, 256);
    };
    place(all.keys, std::int64_t{size.kv_len} * all.key_stride);
    place(all.key_scales, all.tiles);
    place(all.key_means, kMaxChannels);
    place(all.summaries, std::int64_t{all.tensors} * all.chunks * kMaxChannels);
    if (all.tensors == 2) {
      place(all.values, std::int64_t{all.tiles} * size.value_dim * kTileKeys);
      place(all.value_scales, kMaxChannels);
    }
    return all;
  }
};

// Which of 16 keys stands at `position` in a row of `values`. A math thread holds the weights of
// keys 2t, 2t+1, 2t+8 and 2t+9, and the tensor cores take them for four neighbours.
TS_HOST_DEVICE constexpr int key_at(int position) {
  return position / 4 * 2 + position % 4 / 2 * 8 + position % 2;
}

// Fills `quantized` from the problem's K and V.
void quantize(const ForwardProblem& problem, const mask::Plan& plan, const Quantized& quantized,
              Stream stream);

}  // namespace tilesieve::attn::eight_bit
