// Puts faults into words, and keeps what only the words need.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hw/sim/block.hpp"
#include "hw/sim/fault.hpp"

namespace tilesieve::hw::sim {

// Something that a thread did and another could wait for.
struct Signal {
  enum class Kind : std::uint8_t { kMBarrier, kNamedBarrier, kFlag };

  Kind kind;
  int number;  // the mbarrier's address, the named barrier's number, or the flag's value
  int phase;
  Site site;
  Moment sender;
  Clock known;  // to the sender
};

class Reporter {
 public:
  struct BarrierName {
    Site initialised;
    const char* name = nullptr;
    int stage = 0;
    int stages = 0;
  };

  explicit Reporter(const Grid& grid) : cuda_shape_(grid.cuda_shape), roles_(grid.threads) {}

  void name_role(int thread, const char* role) { roles_[thread] = role; }
  BarrierName& barrier_name(int address) { return barriers_[address]; }
  void note(Signal signal);

  [[nodiscard]] std::string who(const Thread& thread) const;
  [[nodiscard]] std::string phase_name(BarrierPhase phase) const;

  // `second`, by `thread`, is not ordered after `first`. `where` names the bytes.
  Fault race(const Access& first, const Access& second, const Thread& thread,
             const std::string& where);
  [[nodiscard]] Fault missing_fence(const Access& first, const Access& second, Space space,
                                    const std::string& where) const;
  [[nodiscard]] Fault deadlock(std::span<const std::unique_ptr<Block>> blocks, int unstarted) const;
  [[nodiscard]] Fault wrong_byte_count(const MBarrier& barrier, int block) const;

  // For an access to a cell that is still poisoned. If the write then comes, this was a race.
  Fault unwritten(const Access& read, const Thread& thread, const Shadow::Cell& cell,
                  const std::string& where);
  void note_first_write(const Access& write, const Shadow::Cell& cell);

  // A fault that the kernel can run past. It is reported unless a race follows, which says more.
  void suspect(const Fault& fault);

  // A thread has failed. Later faults are its consequences, and change nothing.
  void close() { closed_ = true; }

  // Whether the other threads should run on, to show what the failed one should have waited for.
  [[nodiscard]] bool wants_more() const { return unordered_ || early_read_; }

  // What to report of a launch that ended with `fault`.
  [[nodiscard]] std::optional<Fault> verdict(const std::optional<Fault>& fault) const;

 private:
  struct Unordered {
    Access first;
    Access second;
  };

  struct EarlyRead {
    Access read;
    const Thread* thread;
    const Shadow::Cell* cell;
    std::string where;
  };

  [[nodiscard]] std::string who(int block, int thread) const;
  [[nodiscard]] std::string describe(const Access& access) const;
  [[nodiscard]] std::string describe(const Sleep& sleep) const;
  [[nodiscard]] std::string describe(const Signal& signal) const;
  [[nodiscard]] Fault describe_race(const Access& first, const Access& second,
                                    const std::string& where) const;
  [[nodiscard]] int emptied_barrier_of(int filled) const;
  [[nodiscard]] std::string early_signal(const Access& first, const Access& second) const;
  void advise(const Access& first, const Access& second, const Thread& thread);
  void advise_on_refill();
  void consider(const Signal& signal);

  const CudaShape* cuda_shape_;
  std::vector<const char*> roles_;
  std::map<int, BarrierName> barriers_;
  std::deque<Signal> signals_;  // the latest
  std::optional<Unordered> unordered_;
  std::optional<EarlyRead> early_read_;
  std::optional<Fault> race_;
  std::optional<Fault> suspicion_;
  std::string advice_;
  std::string early_signal_;
  bool closed_ = false;
};

}  // namespace tilesieve::hw::sim
