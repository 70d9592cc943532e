// Quantizes K and V in two passes over each, both bound by memory: one finds each channel's mean
// and range, and the other rounds. Every sum has a fixed order.
#include <cstdint>

#include "attention/quantize/codes.cuh"
#include "attention/quantize/quantized.hpp"
#include "hw/for_each.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn::eight_bit {
namespace {

constexpr int kWarps = kTileKeys / hw::kWarpSize;
constexpr int kPatchKeys = 16;
constexpr int kPatchChannels = 8;
constexpr int kPatchesAcross = kMaxChannels / kPatchChannels;

struct Job {
  ForwardProblem problem;
  mask::Plan plan;
  Quantized quantized;
};

// Neighbouring blocks take neighbouring heads, which usually lie side by side in memory.
struct Place {
  int batch;
  int head;
  int part;  // of the slot's keys
  std::int64_t slot;

  static TS_DEVICE Place of(int block, const Extents& size, int parts) {
    const int head = block % size.kv_heads;
    const int batch = block / size.kv_heads / parts;
    return {batch, head, block / size.kv_heads % parts, slot_of(size, batch, head)};
  }
};

// A thread's 16 keys by 8 channels of a tile. What does not exist, or no row sees, reads as zeros.
template <class Element>
class Patch {
 public:
  static TS_DEVICE int first_key() { return hw::thread_index() / kPatchesAcross * kPatchKeys; }
  static TS_DEVICE int first_channel() {
    return hw::thread_index() % kPatchesAcross * kPatchChannels;
  }

  TS_DEVICE Patch(const Job& job, const Operand& operand, int channels, const Place& place,
                  int tile) {
    const std::uint32_t seen_in_warp =
        hw::ballot(is_seen(job.plan, job.problem.size, place.batch, place.head,
                           tile * kTileKeys + hw::thread_index()));
    seen_ = first_channel() < channels ? seen_in_warp >> first_key() % hw::kWarpSize : 0;
    const Element* first =
        operand.row<Element>(place.batch, tile * kTileKeys + first_key(), place.head) +
        first_channel();
    TS_UNROLL
    for (int key = 0; key < kPatchKeys; ++key) {
      const auto* row = reinterpret_cast<const Row*>(first + key * operand.row_stride);
      rows_[key] = seen(key) ? hw::load_constant(row) : Row{};
    }
  }

  [[nodiscard]] TS_DEVICE bool seen(int key) const { return (seen_ & 1U << key) != 0; }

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
  static constexpr int kThreads = kTileKeys;
  static constexpr int kBlocksPerMultiprocessor = 4;
};

// A block summarises each channel of K or V over one chunk of keys.
template <class Element>
struct Summarise : TileKernel {
  struct SharedMemory {
    // Padded, so that neither the patches' stores nor the channels' loads meet in a bank.
    hw::Shared<ChannelSummary> parts[kTileKeys / kPatchKeys][kPatchesAcross][kPatchChannels + 1];
  };
  static constexpr const char* kName = "attention_summarise";

  static TS_DEVICE void run(const Job& job, SharedMemory& shared) {
    const Quantized& quantized = job.quantized;
    const Extents& size = job.problem.size;
    const int parts = quantized.tensors * quantized.chunks;
    const Place place = Place::of(hw::block_index(), size, parts);
    const bool of_keys = place.part < quantized.chunks;
    const int first_tile = place.part % quantized.chunks * (kChunkKeys / kTileKeys);
    const int end_tile = min_of(first_tile + kChunkKeys / kTileKeys, quantized.tiles);

    hw::Array<ChannelSummary, kPatchChannels> own;
    TS_NO_UNROLL
    for (int tile = first_tile; tile < end_tile; ++tile) {
      const Patch<Element> patch(job, of_keys ? job.problem.k : job.problem.v,
                                 of_keys ? size.head_dim : size.value_dim, place, tile);
      TS_UNROLL
      for (int key = 0; key < kPatchKeys; ++key) {
        if (!patch.seen(key)) continue;
        TS_UNROLL
        for (int c = 0; c < kPatchChannels; ++c) own[c].add(patch.at(key, c));
      }
    }

    const int thread = hw::thread_index();
    auto& own_parts = shared.parts[thread / kPatchesAcross][thread % kPatchesAcross];
    TS_UNROLL
    for (int c = 0; c < kPatchChannels; ++c) hw::store_shared(hw::address_of(own_parts[c]), own[c]);
    hw::sync_block();
    ChannelSummary whole;
    for (const auto& part : shared.parts) {
      whole.add(hw::load_shared<ChannelSummary>(
          hw::address_of(part[thread / kPatchChannels][thread % kPatchChannels])));
    }
    hw::store_global(
        quantized.summaries + (place.slot * parts + place.part) * kMaxChannels + thread, whole);
  }
};

// One channel's summaries become its mean and scale.
struct ChooseScales {
  static constexpr const char* kName = "attention_choose_scales";
  Quantized quantized;

  TS_DEVICE void operator()(std::int64_t index) const {
    const std::int64_t tensor = index / kMaxChannels;  // counted across the slots
    const std::int64_t channel = index % kMaxChannels;
    const ChannelSummary* chunks =
        quantized.summaries + tensor * quantized.chunks * kMaxChannels + channel;
    ChannelSummary whole;
    for (std::int64_t chunk = 0; chunk < quantized.chunks; ++chunk) {
      whole.add(hw::load_constant(chunks + chunk * kMaxChannels));
    }
    const std::int64_t at = tensor / quantized.tensors * kMaxChannels + channel;
    if (tensor % quantized.tensors == 0) {
      hw::store_global(quantized.key_means + at, whole.mean());
    } else {
      hw::store_global(quantized.value_scales + at, whole.scale());
    }
  }
};

// A block centres one tile of K, and rounds it to int8 with one scale.
template <class Element>
struct RoundKeys : TileKernel {
  struct SharedMemory {
    alignas(16) hw::Shared<float> largest[kWarps];
  };
  static constexpr const char* kName = "attention_round_keys";

  static TS_DEVICE void run(const Job& job, SharedMemory& shared) {
    const Quantized& quantized = job.quantized;
    const Extents& size = job.problem.size;
    const Place place = Place::of(hw::block_index(), size, quantized.tiles);
    const Patch<Element> patch(job, job.problem.k, size.head_dim, place, place.part);
    const auto means = hw::load_constant(reinterpret_cast<const hw::Vector<float, kPatchChannels>*>(
        quantized.key_means + place.slot * kMaxChannels + patch.first_channel()));
    const auto centred = [&](int key, int first) {
      Four four;
      TS_UNROLL
      for (int c = 0; c < 4; ++c) four[c] = patch.at(key, first + c) - means[first + c];
      return four;
    };

    float largest = 0;
    TS_UNROLL
    for (int key = 0; key < kPatchKeys; ++key) {
      if (!patch.seen(key)) continue;
      largest = largest_magnitude(largest_magnitude(largest, centred(key, 0)), centred(key, 4));
    }
    const float scale = scale_for(largest_in_block(largest, shared), kLargestInt8);
    if (hw::thread_index() == 0) {
      hw::store_global(quantized.key_scales + place.slot * quantized.tiles + place.part, scale);
    }

    // An unseen key's codes may wrap around: they are hidden from every row.
    if (patch.first_channel() >= size.head_dim) return;
    const float factor = hw::reciprocal(scale);
    const int first_key = place.part * kTileKeys + patch.first_key();
    std::int8_t* to = quantized.keys +
                      (place.slot * size.kv_len + first_key) * quantized.key_stride +
                      patch.first_channel();
    TS_UNROLL
    for (int key = 0; key < kPatchKeys; ++key, to += quantized.key_stride) {
      using Codes = hw::Vector<std::uint32_t, 2>;
      const Codes codes{int8_codes(centred(key, 0), factor), int8_codes(centred(key, 4), factor)};
      if (first_key + key < size.kv_len) hw::store_global(reinterpret_cast<Codes*>(to), codes);
    }
  }

  // Magnitudes order as their bits do.
  static TS_DEVICE float largest_in_block(float magnitude, SharedMemory& shared) {
    const int in_warp = hw::warp_max(same_bits<int>(magnitude));
    const int warp = hw::warp_index();
    if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.largest[warp]), in_warp);
    hw::sync_block();
    return largest_magnitude(0, hw::load_shared<Four>(hw::address_of(shared.largest)));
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
    const int channels = job.problem.size.value_dim;
    const Place place = Place::of(hw::block_index(), job.problem.size, quantized.tiles);
    const Patch<Element> patch(job, job.problem.v, channels, place, place.part);
    if (patch.first_channel() >= channels) return;
    const auto scales =
        hw::load_constant(reinterpret_cast<const hw::Vector<ChannelScale, kPatchChannels>*>(
            quantized.value_scales + place.slot * kMaxChannels + patch.first_channel()));
    const std::int64_t tile = place.slot * quantized.tiles + place.part;
    std::uint8_t* to = quantized.values + (tile * channels + patch.first_channel()) * kTileKeys +
                       patch.first_key();

    TS_UNROLL
    for (int c = 0; c < kPatchChannels; ++c, to += kTileKeys) {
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
  hw::for_each(std::int64_t{slots} * quantized.tensors * kMaxChannels, ChooseScales{quantized},
               stream);
  hw::launch<RoundKeys<Element>>(slots * quantized.tiles, job, stream);
  if (quantized.tensors == 2)
    hw::launch<RoundValues<Element>>(slots * quantized.tiles, job, stream);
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
