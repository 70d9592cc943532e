// What is chosen about an sm90 product: a variant at compile time, a schedule at run time.
#pragma once

#include <cstdint>
#include <string>

#include "gemm/problem.hpp"

namespace tilesieve::gemm::sm90 {

enum class Layout : std::uint8_t {
  kWide,    // tokens on wgmma's 64-row side; persistent blocks that share their loads
  kNarrow,  // channels on that side; one tile a cluster, whose blocks split K
};

struct Variant {
  Layout layout;
  Summation summation;
  int tokens;    // of a tile
  int channels;  // of a tile; in a gated product, half are the gate's and half are up's
  int stages;
  int blocks_per_sm = 1;
  bool any_format = false;  // takes e5m2 operands too
  int x = 0;

  // The wide kernel stores 64 channels at a time.
  [[nodiscard]] constexpr bool can_gate() const {
    return layout == Layout::kNarrow || channels >= 128;
  }

  // Such as "wide128x256_stages4". It tells apart the variants of one summation.
  [[nodiscard]] std::string name() const {
    return (layout == Layout::kWide ? "wide" : "narrow") + std::to_string(tokens) + "x" +
           std::to_string(channels) + "_stages" + std::to_string(stages) +
           (any_format ? "_e5m2" : "");
  }
};

struct Schedule {
  // Wide: a cluster covers this many tiles along M and along N.
  int cluster_m = 1;
  int cluster_n = 1;
  // Wide: tiles are taken in bands this many clusters tall, each band column by column.
  int band = 1;
  // Narrow: the blocks that share a tile's sum.
  int splits = 1;
  // How many steps of weights a block asks L2 for while the previous kernel ends.
  int prefetch_steps = 0;
  int knobs = 0;
};

}  // namespace tilesieve::gemm::sm90
