// In both kernels, neighbouring lanes read neighbouring keys.
#include "hw/for_each.cuh"
#include "hw/hw.cuh"
#include "mask/bitmaps/pattern.hpp"

namespace tilesieve::mask {
namespace {

// A warp for each cell.
struct SurveyCell {
  static constexpr const char* kName = "mask_survey";
  Pattern pattern;
  std::uint8_t* found;

  TS_DEVICE void operator()(std::int64_t position) const {
    const auto cell = static_cast<int>(position / hw::kWarpSize);
    const int mine = pattern.survey(cell, hw::lane_index(), hw::kWarpSize);
    const int all = hw::warp_max(mine & kSomeVisible) | hw::warp_max(mine & kSomeHidden);
    if (hw::lane_index() == 0) hw::store_global(found + cell, static_cast<std::uint8_t>(all));
  }
};

struct PackWord {
  static constexpr const char* kName = "mask_pack";
  static constexpr int kWords = sizeof(Bitmap) / sizeof(std::uint32_t);
  Pattern pattern;
  const int* cells;
  Bitmap* bitmaps;

  TS_DEVICE void operator()(std::int64_t position) const {
    const std::int64_t i = position / kWords;
    const auto word = static_cast<int>(position % kWords / kCellSide);
    const auto key = static_cast<int>(position % kCellSide);
    hw::store_global(&bitmaps[i].words[word][key],
                     pattern.pack(hw::load_constant(cells + i), word, key));
  }
};

}  // namespace

void survey_on_gpu(const Pattern& pattern, std::uint8_t* found, Stream stream) {
  hw::for_each(std::int64_t{pattern.cell_count()} * hw::kWarpSize, SurveyCell{pattern, found},
               stream);
}

void pack_on_gpu(const Pattern& pattern, const int* cells, int count, Bitmap* bitmaps,
                 Stream stream) {
  hw::for_each(std::int64_t{count} * PackWord::kWords, PackWord{pattern, cells, bitmaps}, stream);
}

}  // namespace tilesieve::mask
