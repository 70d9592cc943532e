// The records of a plan: how a mask is cut into sequences, and those into row blocks and key tiles.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "mask/intervals/intervals.hpp"

namespace tilesieve::mask {

struct TileShape {
  int rows;
  int keys;
  friend constexpr bool operator==(const TileShape&, const TileShape&) = default;
};

// A tile's rows come in slabs, one for each warp.
inline constexpr int kSlabRows = 16;

// GQA packing: query heads that read the same keys share the rows of tiles. A slab holds a few
// queries of 2^shift heads, query after query, and `spread` slabs hold those queries of all heads.
// So any number of heads fills its tiles, and every slab is a box of the tensor.
struct HeadPacking {
  static constexpr int kMostHeads = 128;

  int shift = 0;
  int spread = 1;
  int inverse = 1 << 16;  // of `spread`

  struct Corner {
    int query;
    int head;
  };

  // As many of `group` heads as fit.
  static constexpr HeadPacking of(int group) {
    int heads = min_of(group, kMostHeads);
    while (group % heads != 0) --heads;
    int shift = 0;
    while (heads % (2 << shift) == 0 && (2 << shift) <= kSlabRows) ++shift;
    return {shift, heads >> shift, ceil_div(1 << 16, heads >> shift)};
  }

  [[nodiscard]] TS_HOST_DEVICE int heads() const { return spread << shift; }
  [[nodiscard]] TS_HOST_DEVICE int slab_queries() const { return kSlabRows >> shift; }
  [[nodiscard]] TS_HOST_DEVICE int slabs_for(int queries) const {
    return ((queries + slab_queries() - 1) << shift) / kSlabRows * spread;
  }

  // `slab` is at most a tile's worth past `spread`.
  [[nodiscard]] TS_HOST_DEVICE Corner corner_of(int slab) const {
    const int down = slab * inverse >> 16;
    return {down * slab_queries(), (slab - down * spread) << shift};
  }
  // Of one of a slab's rows, from the slab's own corner.
  [[nodiscard]] TS_HOST_DEVICE Corner within_slab(int row) const {
    return {row >> shift, row & ((1 << shift) - 1)};
  }
  friend constexpr bool operator==(const HeadPacking&, const HeadPacking&) = default;
};

enum class Axis : std::uint8_t { kRows, kKeys };

// Where a sequence's key tiles count from. A window hides the first keys from a later chunk of
// rows, and its tiles must not move with it if its bits are to be those of the whole.
enum class KeyOrigin : std::uint8_t {
  kFirstSeen,
  kWithoutBand,  // the first key that the intervals alone let its first row see
  kNextSlice,    // likewise, for intervals that hold the window: another slice follows without it
};

// What a kernel asks of a plan.
struct Tiling {
  TileShape tile{};
  HeadPacking packing{};
  Axis items = Axis::kRows;  // whether work items are row blocks or key tiles
  bool by_sequence = true;   // if not, all the rows and all the keys that they see are one sequence
  KeyOrigin origin = KeyOrigin::kFirstSeen;  // only plans of intervals follow it
  bool follows_diagonal = false;  // a first row block may be short: see Plan::rows_left_out
  int segment_tiles = 0;  // if not 0, the kernel sums that many tiles apart, counted likewise
  friend constexpr bool operator==(const Tiling&, const Tiling&) = default;
};

// A run of rows and keys that shares no visible pair with the rest. Its blocks and tiles start at
// its first row and key, and end with it. The rows and keys between it and the sequence before are
// padding, and have blocks and tiles of their own, which come first.
struct alignas(16) Sequence {
  Range rows;
  Range keys;
  int padding_row;  // where the padding begins
  int padding_key;
  int first_block;  // of the padding
  int first_tile;
};

// Of one slice of a mask. Its last sequence is empty, and stands for the padding at the end.
struct alignas(16) Counts {
  int sequences;
  int row_blocks;
  int key_tiles;
};

// What the keys of one tile have in common. It also describes a run of tiles.
struct alignas(16) KeyTile {
  HiddenRows from_all;  // rows hidden from every key
  HiddenRows from_any;  // covers the rows hidden from some key
  Range seen_by;        // covers the rows that see some key, the band included
  Range keys;
};

// The blocks or tiles that something reaches: from the first to the last, but for one gap.
struct Span {
  Range hull;  // {0, 0} if there are none
  Range gap;   // strictly inside the hull, or {0, 0}

  [[nodiscard]] TS_HOST_DEVICE int size() const { return hull.size() - gap.size(); }
  [[nodiscard]] TS_HOST_DEVICE int at(int position) const {
    const int index = hull.begin + position;
    return index < gap.begin ? index : index + gap.size();
  }
};

struct alignas(16) RowBlock {
  Span key_tiles;  // its first and last tiles are live
  Range rows;      // queries, if heads are packed
  int first_key;   // of its first live tile
  int key_end;     // of its sequence
  int index;
  int first_slab;  // for HeadPacking::corner_of
};

// The classes of a row block's tiles 32w to 32w + 31, a bit each.
struct alignas(8) TileWord {
  static constexpr int kTiles = 32;
  std::uint32_t live;
  std::uint32_t whole;
};

// A row block or a key tile.
struct alignas(8) ItemIndex {
  int slice;
  int index;
};

// Items are sorted only by the power of two of their length: neighbours then still run together,
// and find each other's operands in L2.
inline constexpr int kLengthClasses = 6;

// The items of all slices together. A step is a live tile.
struct alignas(16) Workload {
  // Of key tiles:
  static constexpr std::uint32_t kInOrder = 1;    // neither end of their rows ever moves up
  static constexpr std::uint32_t kLevel = 2;      // most begin at the same row as the one before
  static constexpr std::uint32_t kLongFirst = 4;  // as where all rows see a few global tokens

  int items;
  int longest;  // in steps
  float steps;
  std::uint32_t traits;

  [[nodiscard]] TS_HOST_DEVICE bool is(std::uint32_t trait) const { return (traits & trait) != 0; }
};

}  // namespace tilesieve::mask
