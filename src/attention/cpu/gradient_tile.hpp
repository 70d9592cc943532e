// What every backward pass does first with a tile: its probabilities and its logits' gradients.
#pragma once

#include <algorithm>

#include "attention/cpu/modifiers.hpp"

namespace tilesieve::attn::cpu {

// What the pass over the rows leaves for the others. Both are shaped like lse.
struct RowTerms {
  float* delta;
  // What makes a row's recomputed probabilities sum to 1. Null unless the call adds to its scores.
  float* corrections;
};

// For the tiles of one query head.
class GradientTile {
 public:
  struct Scratch {
    Tile probabilities;
    Tile gradients;
    TileModifiers::Scratch modifiers;

    void take_from(Arena& arena) { arena.give(modifiers); }
  };

  GradientTile(const Heads& heads, int head, InLanes in_lanes, const RowTerms& terms,
               Scratch& scratch)
      : modifiers(heads, head, in_lanes, scratch.modifiers),
        probabilities(scratch.probabilities),
        gradients(scratch.gradients),
        math_(heads.math),
        rows_in_lanes_(in_lanes == InLanes::kRows),
        corrections_(terms.corrections == nullptr
                         ? nullptr
                         : terms.corrections + heads.statistics_offset(head)) {}

  // Leaves the scores in `probabilities`, from queries and keys. False if the bias hides the tile.
  [[nodiscard]] bool score(TileMask& mask, const Matrix& streamed, const Panel& panel) {
    if (!modifiers.read(mask)) return false;
    math_.multiply(streamed, panel.data(), mask.lanes, nullptr, probabilities.data());
    modifiers.add(mask, probabilities);
    return true;
  }

  // Leaves the gradients of the probabilities in `gradients`, from `d_out` and the values.
  void weigh(const TileMask& mask, const Matrix& streamed, const Panel& panel) const {
    math_.multiply(streamed, panel.data(), mask.lanes, nullptr, gradients.data());
    modifiers.drop(mask, gradients);
  }

  // After both. See TileMath::gradient_step.
  void differentiate(const TileMask& mask, const RowStatistics& rows) const {
    math_.gradient_step(mask, modifiers.scoring(), rows, probabilities.data(), gradients.data());
    if (corrections_ == nullptr) return;
    const std::span factors(corrections_ + mask.first_row,
                            rows_in_lanes_ ? mask.lanes : mask.lines);
    if (std::ranges::all_of(factors, [](float factor) { return factor == 1; })) return;
    for (int line = 0; line < mask.lines; ++line) {
      for (int lane = 0; lane < mask.lanes; ++lane) {
        const float factor = factors[rows_in_lanes_ ? lane : line];
        probabilities[line].lane[lane] *= factor;
        gradients[line].lane[lane] *= factor;
      }
    }
  }

  TileModifiers modifiers;
  Tile& probabilities;
  Tile& gradients;

 private:
  const TileMath& math_;
  bool rows_in_lanes_;
  const float* corrections_;
};

}  // namespace tilesieve::attn::cpu
