// TileBits without spare warps: a math warp makes the bits of its own row of patches. A lane turns
// one key of each patch into a word, and shuffles deal the words out.
#pragma once

#include <cstdint>

#include "attention/common/tile_bits.cuh"

namespace tilesieve::attn::sm80 {

template <int kKeys>
class WarpBits {
 public:
  using Layout = TileBits<32, kKeys>;

  // Nothing here waits for a load.
  TS_DEVICE void fetch(const mask::Plan& plan, int slice, int first_key) {
    runs_ = load_hidden_rows<kPatches>(plan, slice, keys_from(first_key));
  }

  [[nodiscard]] TS_DEVICE typename Layout::Held make(const mask::Plan& plan, const ItemKeys& item,
                                                     const SlabPair& rows, int first_key) const {
    const auto key_at = keys_from(first_key);
    const auto runs_of = [&](int run) {
      hw::Array<mask::Range, kPatches> runs;
      TS_UNROLL
      for (int patch = 0; patch < kPatches; ++patch)
        runs[patch] = run == 0 ? runs_[patch].first : runs_[patch].second;
      return runs;
    };
    hw::Array<std::uint32_t, kPatches> words;
    if (plan.has_cells()) {
      TS_UNROLL
      for (int patch = 0; patch < kPatches; ++patch) {  // a tile may span several cells
        const auto its_key = [&](int) { return key_at(patch); };
        words[patch] =
            rows.hidden<1>(item, {mask::Cuts::kBand | mask::Cuts::kCells}, runs_of, its_key)[0];
      }
    } else {
      words = rows.hidden<kPatches>(
          item, {mask::Cuts::kBand | mask::Cuts::kFirstRun | mask::Cuts::kSecondRun}, runs_of,
          key_at);
    }

    const int lane = late_lane();
    typename Layout::Held held{};
    TS_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) {
      TS_UNROLL
      for (int k = 0; k < 8; ++k) {
        const std::uint32_t word = hw::shuffle(words[patch], k / 2 * 8 + lane % 4 * 2 + k % 2);
        held[patch] += (word >> lane / 4 & 0x01010101U) << k;
      }
    }
    return held;
  }

 private:
  static constexpr int kPatches = Layout::kPatchesAcross;

  static TS_DEVICE auto keys_from(int first_key) {
    return [key = first_key + late_lane()](int patch) { return key + patch * Layout::kSide; };
  }

  hw::Array<mask::HiddenRows, kPatches> runs_{};
};

}  // namespace tilesieve::attn::sm80
