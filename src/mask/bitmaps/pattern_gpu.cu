#include "hw/for_each.cuh"
#include "hw/hw.cuh"
#include "mask/bitmaps/pattern.hpp"

namespace tilesieve::mask {
namespace {

// A warp for each cell. Here and in PackWord, neighbouring lanes read neighbouring keys.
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

// Blocks lie row by row and cells column by column. So neighbouring lanes write neighbouring rows,
// and each goes across a strip of columns, whose blocks share a sector.
struct FillCells {
  static constexpr const char* kName = "mask_fill_cells";
  static constexpr int kStrip = 8;
  static constexpr int kUniformWords = kUniformBitmaps * PackWord::kWords;
  Pattern pattern;
  int* grid;
  Bitmap* bitmaps;

  [[nodiscard]] TS_HOST_DEVICE int strips() const { return ceil_div(pattern.across(), kStrip); }
  [[nodiscard]] int tasks() const {
    return kUniformWords + pattern.batch * pattern.heads * strips() * pattern.down();
  }

  TS_DEVICE void operator()(std::int64_t position) const {
    const auto task = static_cast<int>(position);
    if (task < kUniformWords) {
      write_uniform_word(task / PackWord::kWords, task % PackWord::kWords);
    } else {
      write_strip((task - kUniformWords) / pattern.down(), (task - kUniformWords) % pattern.down());
    }
  }

 private:
  TS_DEVICE void write_uniform_word(int bitmap, int word) const {
    hw::store_global(&bitmaps[bitmap].words[word / kCellSide][word % kCellSide],
                     bitmap == kAllHidden ? ~0U : 0U);
  }

  TS_DEVICE void write_strip(int strip, int row_cell) const {
    const int slice = strip / strips();
    const int first = strip % strips() * kStrip;
    const int row_block = row_cell * kCellSide / pattern.block_rows;
    // All loads come first, so that they are in flight together.
    hw::Array<bool, kStrip> visible;
    TS_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const int key = min_of(first + i, pattern.across() - 1) * kCellSide;
      visible[i] = pattern.keep.at(slice / pattern.heads, slice % pattern.heads,
                                   key / pattern.block_keys, row_block) != 0;
    }
    TS_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      if (first + i >= pattern.across()) break;
      const int bitmap = visible[i] ? kAllVisible : kAllHidden;
      hw::store_global(grid + ((slice * pattern.across() + first + i) * pattern.down() + row_cell),
                       bitmap);
    }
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

void fill_cells_on_gpu(const Pattern& pattern, int* grid, Bitmap* bitmaps, Stream stream) {
  const FillCells body{pattern, grid, bitmaps};
  hw::for_each(body.tasks(), body, stream);
}

}  // namespace tilesieve::mask
