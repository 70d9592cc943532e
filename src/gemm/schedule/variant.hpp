// What is chosen about a product on a GPU: a variant at compile time, a schedule at run time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "gemm/problem.hpp"

namespace tilesieve::gemm {

enum class Layout : std::uint8_t {
  kWide,    // tokens on wgmma's 64-row side; persistent blocks that share their loads
  kNarrow,  // channels on that side; one tile a cluster, whose blocks split K
  kMma,     // sm80's: one tile a block
};

struct Variant {
  Layout layout;
  Summation summation;
  int tokens;    // of a tile
  int channels;  // of a tile; in a gated product, half are the gate's and half are up's
  int stages;
  int blocks_per_sm = 1;
  bool for_e5m2 = false;   // for products with an e5m2 operand
  bool quantizes = false;  // it makes its tokens from Problem::x

  // The columns of the output that a tile covers.
  [[nodiscard]] constexpr int width(bool gated) const { return gated ? channels / 2 : channels; }

  // The wide kernel stores 64 channels at a time. Under block scales, halves of other widths would
  // cut its tile into too many strips with scales of their own.
  [[nodiscard]] constexpr bool can_gate() const {
    return layout != Layout::kWide ||
           (channels >= 128 && (summation != Summation::kScaled || channels % 64 == 0));
  }

  // Such as "wide128x256_stages4". It tells apart the variants of one summation.
  [[nodiscard]] std::string name() const {
    constexpr std::array kLayouts{"wide", "narrow", "mma"};
    return kLayouts[static_cast<int>(layout)] + std::to_string(tokens) + "x" +
           std::to_string(channels) + "_stages" + std::to_string(stages) +
           (for_e5m2 ? "_e5m2" : "") + (quantizes ? "_quantizing" : "");
  }
};

inline constexpr int kMostSplits = 8;      // the largest cluster that every card can start
inline constexpr int kMostWideSplits = 2;  // each block finishes the rows of one warpgroup

struct Schedule {
  // Wide: a cluster covers this many tiles along M and along N.
  int cluster_m = 1;
  int cluster_n = 1;
  // Wide and mma: tiles are taken in bands this many clusters tall, each band column by column.
  int band = 1;
  // Narrow, and wide with one tile a cluster: the blocks that share a tile's sum.
  int splits = 1;
  // Narrow: whether it loads weights for as long as it waits for the previous kernel, or only asks
  // L2 for the first few.
  bool warms_up = false;

  [[nodiscard]] TS_HOST_DEVICE int cluster_blocks() const { return cluster_m * cluster_n * splits; }
};

// Calls visit.operator()<kTable[index]>().
template <const auto& kTable, class Visit>
void with_variant(int index, Visit visit) {
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((index == static_cast<int>(kIndex) ? visit.template operator()<kTable[kIndex]>() : void()),
     ...);
  }(std::make_index_sequence<kTable.size()>());
}

}  // namespace tilesieve::gemm
