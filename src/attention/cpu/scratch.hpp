// Each thread's working memory. It is sized by the call's head dims: room for the widest heads
// would cost a short call more in fresh pages than its arithmetic takes.
#pragma once

#include <omp.h>

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "attention/cpu/tile_math.hpp"

namespace tilesieve::attn::cpu {

// Up to 64 rows of a tensor: a line for each channel, a lane for each row.
using Panel = std::span<Line>;

// Up to 64 rows of a tensor, one after another.
using Rows = std::span<float>;

using Tile = std::array<Line, kLanes>;

// Hands out panels and rows. Without memory, it only counts their lines.
class Arena {
 public:
  Arena(Line* memory, int channels) : memory_(memory), channels_(channels) {}

  template <class... Buffers>
  void give(Buffers&... buffers) {
    (give_one(buffers), ...);
  }

  [[nodiscard]] std::size_t lines() const { return used_; }

 private:
  void give_one(Panel& panel) {
    if (memory_ != nullptr) panel = {memory_ + used_, channels_};
    used_ += channels_;
  }
  void give_one(Rows& rows) {
    if (memory_ != nullptr) rows = {reinterpret_cast<float*>(memory_ + used_), channels_ * kLanes};
    used_ += channels_;
  }
  template <class Part, std::size_t kCount>
  void give_one(std::array<Part, kCount>& parts) {
    for (Part& part : parts) give_one(part);
  }
  template <class Part>
  void give_one(Part& part) {
    part.take_from(*this);
  }

  Line* memory_;
  std::size_t channels_;
  std::size_t used_ = 0;
};

// Made before a parallel region, since an exception cannot leave one. `Scratch::take_from(arena)`
// must name all of its panels and rows.
template <class Scratch>
class PerThread {
 public:
  explicit PerThread(const Extents& size) {
    const int threads = omp_get_max_threads();
    const int channels = max_of(size.head_dim, size.value_dim);
    scratch_ = std::make_unique_for_overwrite<Scratch[]>(threads);
    Arena count(nullptr, channels);
    count.give(scratch_[0]);
    lines_ = std::make_unique_for_overwrite<Line[]>(count.lines() * threads);
    Arena arena(lines_.get(), channels);
    for (int thread = 0; thread < threads; ++thread) arena.give(scratch_[thread]);
  }

  [[nodiscard]] Scratch& own() const { return scratch_[omp_get_thread_num()]; }

 private:
  std::unique_ptr<Scratch[]> scratch_;
  std::unique_ptr<Line[]> lines_;
};

}  // namespace tilesieve::attn::cpu
