// Vector clocks: what is known to have happened before a point in a kernel.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace tilesieve::hw::sim {

// Something whose progress others can learn of, in order: a thread, a warp's wgmma groups, a
// thread's store or copy groups, or a barrier's phases.
struct Agent {
  int block = -1;
  int index = -1;
  friend bool operator==(const Agent&, const Agent&) = default;
};

// An agent's progress. The first is 1.
using Epoch = std::int32_t;

struct Moment {
  Agent agent;
  Epoch epoch = 0;
  friend bool operator==(const Moment&, const Moment&) = default;
};

// Copies share their storage until one changes.
class Clock {
 public:
  [[nodiscard]] Epoch at(Agent agent) const {
    for (const Part& part : parts_) {
      if (part.block != agent.block) continue;
      return agent.index < std::ssize(*part.epochs) ? (*part.epochs)[agent.index] : 0;
    }
    return 0;
  }

  void raise(Moment moment);
  void join(const Clock& other);

 private:
  // Only blocks that were heard from have a part.
  struct Part {
    int block;
    std::shared_ptr<std::vector<Epoch>> epochs;

    std::vector<Epoch>& edit(std::size_t size);
  };

  Part* find(int block);

  std::vector<Part> parts_;
};

// What a proxy fence hands from ordinary code to wgmma and TMA.
enum class Space : std::uint8_t { kShared, kGlobal, kBarriers };
inline constexpr int kSpaces = 3;

// All that one thread knows.
struct View {
  Moment now;
  Clock known;
  std::array<Clock, kSpaces> fenced;  // `known` as of the thread's last fence

  [[nodiscard]] Epoch seen(Agent agent) const {
    return agent == now.agent ? now.epoch : known.at(agent);
  }
  [[nodiscard]] bool follows(Moment moment) const { return seen(moment.agent) >= moment.epoch; }

  // Whoever joins `clock` will follow all that this thread has done so far.
  void release_into(Clock& clock) {
    clock.join(known);
    clock.raise(now);
    ++now.epoch;
  }
};

}  // namespace tilesieve::hw::sim
