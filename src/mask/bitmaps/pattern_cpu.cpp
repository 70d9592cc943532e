#include "mask/bitmaps/pattern.hpp"

namespace tilesieve::mask {
namespace {

constexpr int kWorthThreads = 256;

}  // namespace

void survey_on_cpu(const Pattern& pattern, std::uint8_t* found, Stream /*stream*/) {
  const int count = pattern.cell_count();
#pragma omp parallel for schedule(dynamic, 64) if (count >= kWorthThreads)
  for (int cell = 0; cell < count; ++cell) {
    found[cell] = static_cast<std::uint8_t>(pattern.survey(cell, 0, 1));
  }
}

void pack_on_cpu(const Pattern& pattern, const int* cells, int count, Bitmap* bitmaps,
                 Stream /*stream*/) {
#pragma omp parallel for if (count >= kWorthThreads)
  for (int i = 0; i < count; ++i) {
    for (int word = 0; word < kCellSide / kWordRows; ++word) {
      for (int key = 0; key < kCellSide; ++key) {
        bitmaps[i].words[word][key] = pattern.pack(cells[i], word, key);
      }
    }
  }
}

}  // namespace tilesieve::mask
