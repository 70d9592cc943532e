// K and V as the quantizing kernels leave them in a call's workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/problem.hpp"
#include "attention/quantize/format.hpp"
#include "attention/quantize/room.hpp"

namespace tilesieve::attn::eight_bit {

// The keys that one block summarises.
inline constexpr int kChunkKeys = 1024;

struct Quantized {
  enum Tensor : std::uint8_t { kQ, kK, kV };

  Room room{};
  int tiles = 0;  // a slot. Tiles and chunks go by piece_number.
  int chunks = 0;
  int width = 0;  // of a key
  int tile_keys = 0;
  // Of a tile. Its rows hold 128 keys of a channel, or 64 of channels 128 apart.
  int value_rows = 0;
  int tensors = 0;  // that are summarised: 3 if V is quantized too

  std::int8_t* keys = nullptr;           // [slots, kv_len, width]
  std::uint8_t* values = nullptr;        // e4m3 [slots, tiles, value_rows, kRowBytes]; see key_at
  float* key_scales = nullptr;           // [slots, tiles + 1]; the last is for "no keys"
  ChannelScale* balances = nullptr;      // [Room::entry, width]
  ChannelScale* value_scales = nullptr;  // likewise
  ChannelSummary* summaries = nullptr;   // [slots, tensors, chunks, width]
  std::size_t bytes = 0;

  // With a null `memory`, good only for `bytes`.
  static Quantized in(void* memory, const ForwardProblem& problem) {
    const Extents& size = problem.size;
    const Room room = Room::of(problem);
    const int width = rotated_width(size);
    Quantized all{.room = room,
                  .tiles = room.pieces(tile_keys_of(width)),
                  .chunks = room.pieces(kChunkKeys),
                  .width = width,
                  .tile_keys = tile_keys_of(width),
                  .value_rows = min_of(size.value_dim, kRowBytes),
                  .tensors = problem.precision == Precision::kInt8Fp8 ? 3 : 2};
    const auto place = [&]<class T>(T*& array, std::size_t per_slot) {
      if (memory != nullptr)
        array = reinterpret_cast<T*>(static_cast<std::byte*>(memory) + all.bytes);
      all.bytes += round_up<std::size_t>(sizeof(T) * per_slot * size.batch * size.kv_heads, 256);
    };
    place(all.keys, std::int64_t{size.kv_len} * width);
    place(all.key_scales, all.tiles + 1);
    place(all.balances, room.entry(1, 0) * width);
    place(all.summaries, std::int64_t{all.tensors} * all.chunks * width);
    if (all.tensors > kV) {
      place(all.values, std::int64_t{all.tiles} * all.value_rows * kRowBytes);
      place(all.value_scales, room.entry(1, 0) * width);
    }
    return all;
  }

  [[nodiscard]] TS_HOST_DEVICE float* key_scales_of(std::int64_t slot) const {
    return key_scales + slot * (tiles + 1);
  }

  [[nodiscard]] TS_HOST_DEVICE ChannelSummary* summaries_of(std::int64_t slot, int tensor,
                                                            int chunk) const {
    return summaries + ((slot * tensors + tensor) * chunks + chunk) * width;
  }
};

// Which of 16 keys stands at `position` in a row of `values`. A math thread holds the weights of
// keys 2t, 2t+1, 2t+8 and 2t+9, and the tensor cores take them for four neighbours.
TS_HOST_DEVICE constexpr int key_at(int position) {
  return position / 4 * 2 + position % 4 / 2 * 8 + position % 2;
}

// Fills `quantized` from the problem's operands.
void quantize(const ForwardProblem& problem, const mask::Plan& plan, const Quantized& quantized,
              Stream stream);

}  // namespace tilesieve::attn::eight_bit
