// Quantizes K and V in two passes over each, both bound by memory: one finds each channel's mean
// and range, and the other rounds. The first also reads Q. Every sum has a fixed order.
#include <cstdint>

#include "attention/quantize/codes.cuh"
#include "attention/quantize/direction.cuh"
#include "attention/quantize/quantized.hpp"
#include "attention/quantize/rotation.cuh"
#include "hw/for_each.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn::eight_bit {
namespace {

constexpr int kPatchKeys = 16;
constexpr int kPatchChannels = 8;
constexpr int kPatchesAcross = kRowBytes / kPatchChannels;
constexpr int kPatchesDown = kRowBytes / kPatchKeys;

struct Job {
  ForwardProblem problem;
  mask::Plan plan;
  Quantized quantized;
};

// A block's piece of a sequence. Neighbouring blocks take neighbouring heads, which usually lie
// side by side in memory.
struct Place {
  int head;
  int number;  // of the piece
  int batch;
  std::int64_t slot;
  SlotSequences sequences;
  SlotSequences::Piece piece;
  mask::Sequence sequence;

  TS_DEVICE Place(const Job& job, int block, int pieces, int length)
      : head(block % job.problem.size.kv_heads),
        number(block / job.problem.size.kv_heads % pieces),
        batch(block / job.problem.size.kv_heads / pieces),
        slot(slot_of(job.problem.size, batch, head)),
        sequences(job.plan, job.problem.size, batch, head),
        piece(sequences.piece(number, length)),
        sequence(sequences[piece.sequence]) {}

  [[nodiscard]] TS_DEVICE bool is_seen(int key) const { return sequences.is_seen(sequence, key); }

  [[nodiscard]] TS_DEVICE std::int64_t first_channel(const Quantized& quantized) const {
    return quantized.room.entry(slot, piece.sequence) * quantized.width;
  }
};

// Where a thread's 16 keys by 8 channels lie in a tile. A tile of 64 keys has its channels from 128
// on in the place of keys 64 to 127.
struct PatchPlace {
  int voted_key;  // the thread says whether this one is seen
  int first_key;
  int first_channel;

  TS_DEVICE explicit PatchPlace(int tile_keys)
      : voted_key(hw::thread_index() & (tile_keys - 1)),
        first_key(voted_key / kPatchesAcross * kPatchKeys),
        first_channel(first_row() + (hw::thread_index() < tile_keys ? 0 : kRowBytes)) {}

  // In the transposed tile.
  static TS_DEVICE int first_row() { return hw::thread_index() % kPatchesAcross * kPatchChannels; }
  static TS_DEVICE int first_byte() { return hw::thread_index() / kPatchesAcross * kPatchKeys; }
};

// What does not exist, or no row sees, reads as zeros.
template <class Element>
class Patch {
 public:
  TS_DEVICE Patch(const PatchPlace& at, const Operand& operand, int channels, int batch, int head,
                  int tile_begin, bool is_seen) {
    const std::uint32_t seen_in_warp = hw::ballot(is_seen);
    seen_ = at.first_channel < channels ? seen_in_warp >> at.first_key % hw::kWarpSize : 0;
    const Element* first =
        operand.row<Element>(batch, tile_begin + at.first_key, head) + at.first_channel;
    TS_UNROLL
    for (int key = 0; key < kPatchKeys; ++key) {
      const auto* row = reinterpret_cast<const Row*>(first + key * operand.row_stride);
      rows_[key] = seen(key) ? hw::load_constant(row) : Row{};
    }
  }

  [[nodiscard]] TS_DEVICE bool seen(int key) const { return (seen_ & 1U << key) != 0; }

  // Calls visit(channel, element).
  template <class Visit>
  TS_DEVICE void for_each_seen(Visit visit) const {
    TS_UNROLL
    for (int key = 0; key < kPatchKeys; ++key) {
      if (!seen(key)) continue;
      TS_UNROLL
      for (int c = 0; c < kPatchChannels; ++c) visit(c, at(key, c));
    }
  }

  [[nodiscard]] TS_DEVICE float at(int key, int channel) const {
    return hw::unpack<Element>(rows_[key][channel / 2])[channel % 2];
  }

 private:
  using Row = hw::Vector<std::uint32_t, kPatchChannels / 2>;

  std::uint32_t seen_;
  hw::Array<Row, kPatchKeys> rows_;
};

// What the kernels with a patch to each thread have in common.
struct TileKernel {
  using Params = Job;
  static constexpr int kThreads = kPatchesDown * kPatchesAcross;
  static constexpr int kBlocksPerMultiprocessor = 4;
};

// A block summarises each channel of K or V over one chunk of keys, or of Q over as large a share
// of the rows.
template <class Element>
struct Summarise : TileKernel {
  struct SharedMemory {
    // Padded, so that neither the patches' stores nor the channels' loads meet in a bank.
    hw::Shared<ChannelSummary> parts[kPatchesDown][kPatchesAcross][kPatchChannels + 1];
  };
  using Summaries = hw::Array<ChannelSummary, kPatchChannels>;
  static constexpr const char* kName = "attention_summarise";

  static TS_DEVICE void run(const Job& job, SharedMemory& shared) {
    const Quantized& quantized = job.quantized;
    const int per_tensor = hw::block_count() / quantized.tensors;
    const int tensor = hw::block_index() / per_tensor;
    const Place place(job, hw::block_index() % per_tensor, quantized.chunks, kChunkKeys);
    if (place.piece.keys.empty()) return;
    const Summaries own =
        tensor == Quantized::kQ ? of_queries(job, place) : of_keys(job, place, tensor);

    const int thread = hw::thread_index();
    auto& own_parts = shared.parts[thread / kPatchesAcross][thread % kPatchesAcross];
    TS_UNROLL
    for (int c = 0; c < kPatchChannels; ++c) hw::store_shared(hw::address_of(own_parts[c]), own[c]);
    hw::sync_block();
    if (thread >= quantized.width) return;
    ChannelSummary* to = quantized.summaries_of(place.slot, tensor, place.number) + thread;
    ChannelSummary whole;
    TS_UNROLL
    for (int down = 0; down < kPatchesDown; ++down) {
      if (down * kPatchKeys == quantized.tile_keys) {
        hw::store_global(to, whole);
        to += kRowBytes;
        whole = {};
      }
      whole.add(hw::load_shared<ChannelSummary>(
          hw::address_of(shared.parts[down][thread / kPatchChannels][thread % kPatchChannels])));
    }
    hw::store_global(to, whole);
  }

  static TS_DEVICE Summaries of_keys(const Job& job, const Place& place, int tensor) {
    const ForwardProblem& problem = job.problem;
    const int tile_keys = job.quantized.tile_keys;
    const PatchPlace at(tile_keys);
    const bool is_k = tensor == Quantized::kK;
    Summaries own;
    TS_NO_UNROLL
    for (int key = place.piece.keys.begin; key < place.piece.keys.end; key += tile_keys) {
      const Patch<Element> patch(at, is_k ? problem.k : problem.v,
                                 is_k ? problem.size.head_dim : problem.size.value_dim, place.batch,
                                 place.head, key, place.is_seen(key + at.voted_key));
      patch.for_each_seen([&](int c, float element) { own[c].add(element); });
    }
    return own;
  }

  static TS_DEVICE Summaries of_queries(const Job& job, const Place& place) {
    const ForwardProblem& problem = job.problem;
    const int tile_keys = job.quantized.tile_keys;
    const PatchPlace at(tile_keys);
    const mask::Sequence& sequence = place.sequence;
    const auto row_at = [&](int key) {
      const std::int64_t before = key - sequence.keys.begin;
      return sequence.rows.begin +
             static_cast<int>(before * sequence.rows.size() / sequence.keys.size());
    };
    const mask::Range rows{row_at(place.piece.keys.begin), row_at(place.piece.keys.end)};
    const int group = problem.size.group_size();
    Summaries own;
    TS_NO_UNROLL
    for (int row = rows.begin; row < rows.end; row += tile_keys) {
      TS_NO_UNROLL
      for (int head = place.head * group; head < (place.head + 1) * group; ++head) {
        const Patch<Element> patch(at, problem.q, problem.size.head_dim, place.batch, head, row,
                                   row + at.voted_key < rows.end);
        patch.for_each_seen([&](int c, float element) { own[c].add_query(element); });
      }
    }
    return own;
  }
};

// One channel's summaries over a sequence become its means and scales.
struct ChooseScales {
  static constexpr const char* kName = "attention_choose_scales";
  Job job;

  TS_DEVICE void operator()(std::int64_t index) const {
    const Quantized& quantized = job.quantized;
    const Extents& size = job.problem.size;
    const int channel = static_cast<int>(index % quantized.width);
    const int entry = static_cast<int>(index / quantized.width);
    const int slot = entry / (quantized.room.sequences + 1);
    const int sequence = entry % (quantized.room.sequences + 1);
    const SlotSequences sequences(job.plan, size, slot / size.kv_heads, slot % size.kv_heads);
    const bool exists = sequence < sequences.count();
    if (!exists && sequence < quantized.room.sequences) return;
    if (!exists && channel == 0)
      hw::store_global(quantized.key_scales_of(slot) + quantized.tiles, 1.F);

    const mask::Range keys = exists ? sequences[sequence].keys : mask::Range{};
    const auto whole = [&](int tensor) {
      const int first = piece_number(sequence, keys.begin, kChunkKeys);
      ChannelSummary sum;
      for (int chunk = first; chunk < first + ceil_div(keys.size(), kChunkKeys); ++chunk) {
        sum.add(hw::load_constant(quantized.summaries_of(slot, tensor, chunk) + channel));
      }
      return sum;
    };
    hw::store_global(quantized.balances + index,
                     balance(whole(Quantized::kQ), whole(Quantized::kK)));
    if (quantized.tensors > Quantized::kV) {
      hw::store_global(quantized.value_scales + index, whole(Quantized::kV).scale());
    }
  }
};

// A block centres, balances and rotates one tile of K, and rounds it to int8 with one scale. A quad
// takes a few keys, and each of its lanes 8 channels of every 32.
template <class Element, int kWidth>
struct RoundKeys {
  static constexpr int kParts = kWidth / 16;
  static constexpr int kTileKeys = tile_keys_of(kWidth);
  static constexpr int kKeysPerQuad = kMaxChannels / kWidth;
  static constexpr int kQuads = kTileKeys / kKeysPerQuad;
  static constexpr int kThreads = 4 * kQuads;
  static constexpr int kBlocksPerMultiprocessor = 512 / kThreads;
  static constexpr const char* kName = "attention_round_keys";
  using Params = Job;
  using Keys = hw::Array<hw::Array<Four, kParts>, kKeysPerQuad>;
  using Words = hw::Vector<std::uint32_t, 4>;
  struct Loaded {
    hw::Array<hw::Array<Words, kParts / 2>, kKeysPerQuad> words;
    std::uint32_t seen_in_quad;

    [[nodiscard]] TS_DEVICE bool seen(int index) const { return (seen_in_quad & 1U << index) != 0; }
  };
  struct SharedMemory {
    SharedDirection<kWidth> direction;
    hw::Shared<int> largest[kThreads / hw::kWarpSize];
  };

  static TS_DEVICE int key_of(const Place& place, int index) {
    return place.piece.keys.begin + hw::thread_index() / 4 + index * kQuads;
  }
  // A lane's channels are one chain of the error diffusion.
  static TS_DEVICE int channel_of(int part) { return own_channel() + offset_of(part); }
  static TS_DEVICE int own_channel() { return hw::lane_index() % 4 * 8; }
  static TS_DEVICE int offset_of(int part) { return part / 2 * 32 + part % 2 * 4; }

  static TS_DEVICE void run(const Job& job, SharedMemory& shared) {
    const Quantized& quantized = job.quantized;
    const Place place(job, hw::block_index(), quantized.tiles, kTileKeys);
    if (place.piece.keys.empty()) return;
    const ChannelScale* balances = quantized.balances + place.first_channel(quantized);
    // The keys are on their way while the direction is found.
    const Loaded loaded = load(job, place);
    if (hw::warp_index() == 0) {
      shared.direction.template find<Element>(job.problem, place.batch, place.head, place.sequence,
                                              place.piece.keys.begin, balances);
    }
    Keys keys = balanced(loaded, balances);
    float largest = 0;
    TS_UNROLL
    for (int index = 0; index < kKeysPerQuad; ++index) {
      rotate<4>(keys[index], hw::lane_index());
      largest = hw::max(largest, largest_magnitude<1>(keys[index]));
    }
    const float scale = scale_for(largest_in_block(largest, shared), kLargestInt8);
    if (hw::thread_index() == 0)
      hw::store_global(quantized.key_scales_of(place.slot) + place.number, scale);

    round(keys, scale, shared.direction);
    TS_UNROLL
    for (int index = 0; index < kKeysPerQuad; ++index) {
      const int key = key_of(place, index);
      if (key >= place.piece.keys.end) continue;
      std::int8_t* const to =
          quantized.keys + (place.slot * job.problem.size.kv_len + key) * kWidth;
      TS_UNROLL
      for (int part = 0; part < kParts; part += 2) {
        using Codes = hw::Vector<std::uint32_t, 2>;
        hw::store_global(
            reinterpret_cast<Codes*>(to + own_channel() + offset_of(part)),
            Codes{lowest_bytes(keys[index][part]), lowest_bytes(keys[index][part + 1])});
      }
    }
  }

  static TS_DEVICE Loaded load(const Job& job, const Place& place) {
    Loaded loaded;
    loaded.seen_in_quad =
        hw::ballot(place.is_seen(key_of(place, hw::lane_index() % kKeysPerQuad))) >>
        hw::lane_index() / 4 * 4;
    TS_UNROLL
    for (int index = 0; index < kKeysPerQuad; ++index) {
      const Element* row =
          job.problem.k.row<Element>(place.batch, key_of(place, index), place.head);
      TS_UNROLL
      for (int part = 0; part < kParts; part += 2) {
        const bool exists = loaded.seen(index) && channel_of(part) < job.problem.size.head_dim;
        loaded.words[index][part / 2] = exists ? hw::load_constant(reinterpret_cast<const Words*>(
                                                     row + own_channel() + offset_of(part)))
                                               : Words{};
      }
    }
    return loaded;
  }

  // What does not exist, or no row sees, is zero.
  static TS_DEVICE Keys balanced(const Loaded& loaded, const ChannelScale* balances) {
    Keys keys;
    TS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const auto four = load_four(balances + own_channel() + offset_of(part));
      TS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float factor = hw::reciprocal(four[i].scale);
        TS_UNROLL
        for (int index = 0; index < kKeysPerQuad; ++index) {
          const float element =
              hw::unpack<Element>(loaded.words[index][part / 2][part % 2 * 2 + i / 2])[i % 2];
          const float centred = hw::fma(four[i].mean, loaded.seen(index) ? -1.F : 0.F, element);
          // A plain product might be fused into the rotation, or not, as the compiler likes.
          keys[index][part][i] = hw::fma(centred, factor, 0);
        }
      }
    }
    return keys;
  }

  // Leaves the codes, plus kWholeNumbers.
  static TS_DEVICE void round(Keys& keys, float scale, const SharedDirection<kWidth>& direction) {
    const float inverse = hw::reciprocal(scale);
    const auto replace = [&](int part, auto code_of) {
      TS_UNROLL
      for (int i = 0; i < 4 * kKeysPerQuad; ++i) {
        float& element = keys[i / 4][part][i % 4];
        element = code_of(element, i / 4, i % 4);
      }
    };
    if (direction.exists()) {
      hw::Array<float, kKeysPerQuad> drifts{};
      TS_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Four along = direction.from(channel_of(part));
        replace(part, [&](float element, int index, int i) {
          return steered_code(element, along[i], scale, inverse, drifts[index]);
        });
      }
    } else {
      TS_UNROLL
      for (int part = 0; part < kParts; ++part) {
        replace(part,
                [&](float element, int, int) { return hw::fma(element, inverse, kWholeNumbers); });
      }
    }
  }

  // Magnitudes order as their bits do.
  static TS_DEVICE float largest_in_block(float magnitude, SharedMemory& shared) {
    int largest = hw::warp_max(same_bits<int>(magnitude));
    const int warp = hw::warp_index();
    if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.largest[warp]), largest);
    hw::sync_block();
    for (const auto& of_warp : shared.largest)
      largest = max_of(largest, hw::load_shared<int>(hw::address_of(of_warp)));
    return same_bits<float>(largest);
  }
};

// A block centres one tile of V, rounds it to e4m3, and transposes it: 8-bit operands of the tensor
// cores must be contiguous along the summed axis.
template <class Element>
struct RoundValues : TileKernel {
  using SharedMemory = hw::NoSharedMemory;
  static constexpr const char* kName = "attention_round_values";

  static TS_DEVICE void run(const Job& job, SharedMemory& /*shared*/) {
    const Quantized& quantized = job.quantized;
    const Place place(job, hw::block_index(), quantized.tiles, quantized.tile_keys);
    if (place.piece.keys.empty()) return;
    const int first_key = place.piece.keys.begin;
    const PatchPlace at(quantized.tile_keys);
    const Patch<Element> patch(at, job.problem.v, job.problem.size.value_dim, place.batch,
                               place.head, first_key, place.is_seen(first_key + at.voted_key));
    if (PatchPlace::first_row() >= quantized.value_rows) return;
    const auto scales =
        hw::load_constant(reinterpret_cast<const hw::Vector<ChannelScale, kPatchChannels>*>(
            quantized.value_scales + place.first_channel(quantized) + at.first_channel));
    const std::int64_t tile = place.slot * quantized.tiles + place.number;
    std::uint8_t* to = quantized.values +
                       (tile * quantized.value_rows + PatchPlace::first_row()) * kRowBytes +
                       PatchPlace::first_byte();

    TS_UNROLL
    for (int c = 0; c < kPatchChannels; ++c, to += kRowBytes) {
      const float factor = hw::reciprocal(scales[c].scale);
      const auto scaled = [&](int position) {
        return (patch.at(key_at(position), c) - scales[c].mean) * factor;
      };
      hw::Vector<std::uint32_t, kPatchKeys / 4> codes;
      TS_UNROLL
      for (int i = 0; i < kPatchKeys; i += 4) {
        codes[i / 4] = e4m3_codes({scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3)});
      }
      hw::store_global(reinterpret_cast<decltype(codes)*>(to), codes);
    }
  }
};

template <class Element>
void launch_all(const Job& job, Stream stream) {
  const Quantized& quantized = job.quantized;
  const int slots = job.problem.size.batch * job.problem.size.kv_heads;
  hw::launch<Summarise<Element>>(slots * quantized.tensors * quantized.chunks, job, stream);
  hw::for_each(quantized.room.entry(slots, 0) * quantized.width, ChooseScales{job}, stream);
  const int tiles = slots * quantized.tiles;
  if (quantized.width == 64) {
    hw::launch<RoundKeys<Element, 64>>(tiles, job, stream);
  } else if (quantized.width == 128) {
    hw::launch<RoundKeys<Element, 128>>(tiles, job, stream);
  } else {
    hw::launch<RoundKeys<Element, kMaxChannels>>(tiles, job, stream);
  }
  if (quantized.tensors > Quantized::kV) hw::launch<RoundValues<Element>>(tiles, job, stream);
}

}  // namespace

void quantize(const ForwardProblem& problem, const mask::Plan& plan, const Quantized& quantized,
              Stream stream) {
  const Job job{problem, plan, quantized};
  if (problem.dtype == DType::kFloat16) {
    launch_all<Float16>(job, stream);
  } else {
    launch_all<BFloat16>(job, stream);
  }
}

}  // namespace tilesieve::attn::eight_bit
