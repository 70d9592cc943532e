// The steps that a bias, ALiBi and dropout add to a tile. In a call without them each does nothing.
#pragma once

#include <cstdint>

#include "attention/cpu/tiles.hpp"

namespace tilesieve::attn::cpu {

// For the tiles of one query head.
class TileModifiers {
 public:
  struct Scratch {
    std::array<float, kLanes * kLanes> bias;
    Tile addends;  // `add` leaves the soft cap's slopes here
    Rows seen;

    void take_from(Arena& arena) { arena.give(seen); }
  };

  TileModifiers(const Heads& heads, int head, InLanes in_lanes, Scratch& scratch);

  // Of a tile that has been through `add`.
  [[nodiscard]] const Scoring& scoring() const { return scoring_; }

  // Comes first for each tile. Hides the pairs whose bias is -inf; false if that leaves none.
  [[nodiscard]] bool read(TileMask& mask);

  // Adds the bias and ALiBi to the products' scores.
  void add(const TileMask& mask, Tile& products) const;

  // Serves both the weights and their gradients.
  void drop(const TileMask& mask, Tile& weights) const;

  // From the gradients of what `add` gave to those of the scores before the soft cap.
  void undo_add(const TileMask& mask, Tile& gradients) const;

  // `lines`, with zeros for those that the bias hides from every lane: 0 times NaN would be NaN.
  [[nodiscard]] Matrix seen_only(const Matrix& lines) const;

 private:
  void read_bias(TileMask& mask);
  void add_alibi(const TileMask& mask) const;

  const TileMath& math_;
  const ScoreModifiers& modifiers_;
  int batch_;
  int head_;
  bool rows_in_lanes_;
  Scratch& scratch_;
  Scoring of_products_;
  Scoring scoring_;
  DropoutStream stream_{};
  std::uint64_t unseen_lines_ = 0;
};

}  // namespace tilesieve::attn::cpu
