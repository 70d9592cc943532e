#include "lab/visible_tiles.hpp"

#include <algorithm>

namespace tilesieve::lab {
namespace {

using Index = std::int64_t;

// Rows from 0 to q_len, in order, between which a key is seen by all rows or by none.
std::vector<Index> turning_rows(const AttentionCase& attention, Index batch, Index head,
                                Index key) {
  const Index q_len = attention.q.shape[1];
  const Index kv_len = attention.k.shape[1];
  const Index diagonal = key + q_len - kv_len;
  const Window& window = attention.visibility.window;
  std::vector<Index> rows{0, q_len, diagonal};
  if (window.left) rows.push_back(diagonal + std::min<Index>(*window.left, q_len + kv_len) + 1);
  if (window.right) rows.push_back(diagonal - std::min<Index>(*window.right, q_len + kv_len));
  if (const auto& indices = attention.visibility.indices) {
    for (int column = 0; column < indices->shape[3]; ++column) {
      rows.push_back(row_index(attention, batch, head, key, column));
    }
  }
  for (Index& row : rows) row = std::clamp<Index>(row, 0, q_len);
  std::ranges::sort(rows);
  return rows;
}

}  // namespace

VisibleTiles VisibleTiles::of(const AttentionCase& attention, Index batch, Index head) {
  VisibleTiles tiles;
  tiles.key_tiles.resize(attention.q.shape[1] / kSide + 1);
  tiles.row_tiles.resize(attention.k.shape[1] / kSide + 1);
  for (Index key = 0; key < attention.k.shape[1]; ++key) {
    const std::vector<Index> turns = turning_rows(attention, batch, head, key);
    for (std::size_t i = 1; i < turns.size(); ++i) {
      const Index begin = turns[i - 1];
      if (begin == turns[i] || !is_visible(attention, batch, head, begin, key)) continue;
      for (Index row_tile = begin / kSide; row_tile * kSide < turns[i]; ++row_tile) {
        std::vector<int>& seen = tiles.key_tiles[row_tile];
        if (seen.empty() || seen.back() != key / kSide) seen.push_back(key / kSide);
      }
    }
  }
  for (int row_tile = 0; row_tile < std::ssize(tiles.key_tiles); ++row_tile) {
    for (const int key_tile : tiles.key_tiles[row_tile]) {
      tiles.row_tiles[key_tile].push_back(row_tile);
    }
  }
  return tiles;
}

}  // namespace tilesieve::lab
