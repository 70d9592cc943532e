// A ring of stages in shared memory that one role fills and others read. The ring holds only the
// barriers: the stages are arrays beside it, indexed by what the cursors return.
#pragma once

#include <cstdint>

#include "hw/hw.cuh"

namespace tilesieve::hw {

template <int kDepth>
struct Ring {
  Barrier filled[kDepth];
  Barrier emptied[kDepth];

  // Both count the threads that arrive: one for each call of publish, expect or release.
  TS_DEVICE void init(int writers, int readers, Site site = {}) {
    for (int stage = 0; stage < kDepth; ++stage) {
      init_barrier(filled[stage], writers, site);
      init_barrier(emptied[stage], readers, site);
      name_barrier(filled[stage], "filled", stage, kDepth);
      name_barrier(emptied[stage], "emptied", stage, kDepth);
    }
  }
};

// One arrival for the whole warp, after all that its lanes have done.
TS_DEVICE void arrive_as_warp(Barrier& barrier, Site site = {}) {
  sync_warp(site);
  if (elect_one(site)) arrive(barrier, site);
}

template <int kDepth>
class RingCursor {
 public:
  TS_DEVICE explicit RingCursor(Ring<kDepth>& ring) : ring_(ring) {}

  [[nodiscard]] TS_DEVICE int stage() const {
    return static_cast<int>(kWraps ? position_ % kDepth : position_);
  }

 protected:
  [[nodiscard]] TS_DEVICE int lap() const {
    return kWraps ? static_cast<int>(position_ / kDepth % 2) : lap_;
  }
  [[nodiscard]] TS_DEVICE Barrier& filled() const { return ring_.filled[stage()]; }
  [[nodiscard]] TS_DEVICE Barrier& emptied() const { return ring_.emptied[stage()]; }

  TS_DEVICE void advance(int stages = 1) {
    position_ += stages;
    if (kWraps || position_ != kDepth) return;
    position_ = 0;
    lap_ ^= 1;
  }

 private:
  // With a power of two, one count holds stage and lap, and its overflow wraps to the same.
  static constexpr bool kWraps = (kDepth & (kDepth - 1)) == 0;

  Ring<kDepth>& ring_;
  std::uint32_t position_ = 0;
  int lap_ = 0;
};

template <int kDepth>
class RingWriter : public RingCursor<kDepth> {
 public:
  TS_DEVICE explicit RingWriter(Ring<kDepth>& ring) : RingCursor<kDepth>(ring) {}

  // The next stage's barrier, for a warp that announces its bytes itself and then skips.
  using RingCursor<kDepth>::filled;

  // Waits until all readers have released the next stage, and returns it.
  TS_DEVICE int acquire(Site site = {}) {
    wait(this->emptied(), this->lap() ^ 1, site);
    return this->stage();
  }

  // Leaves the next stage to another writer.
  TS_DEVICE void skip() { this->advance(); }

  // Hands over a stage that this thread wrote.
  TS_DEVICE void publish(Site site = {}) {
    arrive(this->filled(), site);
    this->advance();
  }

  // Hands over a stage that this warp wrote.
  TS_DEVICE void publish_as_warp(Site site = {}) {
    arrive_as_warp(this->filled(), site);
    this->advance();
  }

  // Hands over a stage once copies of `bytes` have landed. Returns the barrier for those copies.
  TS_DEVICE Barrier& expect(int bytes, Site site = {}) {
    Barrier& barrier = this->filled();
    arrive_expecting(barrier, bytes, site);
    this->advance();
    return barrier;
  }
};

template <int kDepth>
class RingReader : public RingCursor<kDepth> {
 public:
  TS_DEVICE explicit RingReader(Ring<kDepth>& ring) : RingCursor<kDepth>(ring) {}

  // Waits until the oldest unreleased stage is filled, and returns it.
  TS_DEVICE int wait_filled(Site site = {}) {
    wait(this->filled(), this->lap(), site);
    return this->stage();
  }

  // The same, once `sum` is known, which is not negative.
  TS_DEVICE void wait_filled_after(float sum, Site site = {}) {
    wait(this->filled(), this->lap() | zero_after(sum), site);
  }

  // Moves on, and leaves the release to another cursor.
  TS_DEVICE void skip() { this->advance(); }

  TS_DEVICE void release(Site site = {}) {
    arrive(this->emptied(), site);
    this->advance();
  }

  TS_DEVICE void release_as_warp(Site site = {}) {
    arrive_as_warp(this->emptied(), site);
    this->advance();
  }

  // For a stage that only wgmma read: wgmma_wait already speaks for the whole warp.
  TS_DEVICE void release_after_wgmma(Site site = {}) { release_after_wgmma_if(true, site); }

  // The same or nothing, without a branch.
  TS_DEVICE void release_after_wgmma_if(bool wanted, Site site = {}) {
    const bool elected = elect_one(site);
    if (elected && wanted) arrive(this->emptied(), site);
    this->advance(wanted ? 1 : 0);
  }
};

}  // namespace tilesieve::hw
