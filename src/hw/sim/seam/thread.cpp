#include "hw/sim/seam/thread.hpp"

#include <algorithm>

#include "hw/sim/machine.hpp"

namespace tilesieve::hw {
namespace {

using namespace sim;

// Gives every lane all the lanes' words, folded by `combine`. Like a shuffle, it orders no memory.
template <class Word, class Combine>
Word reduce(Word word, const char* call, Site site, Combine combine) {
  Thread& thread = this_thread();
  meet(thread, thread.warp->meeting, call, site, word, [&](auto word_of) {
    Word total = word_of(0);
    for (int lane = 1; lane < kWarpSize; ++lane) total = combine(total, word_of(lane));
    for (int lane = 0; lane < kWarpSize; ++lane) word_of(lane) = total;
  });
  return word;
}

}  // namespace

int thread_index() { return this_thread().index; }
int block_index() { return this_thread().block->index; }
int block_count() { return this_thread().machine->grid().blocks; }

std::uint32_t sim::shuffle_word(std::uint32_t word, int source_lane, Site site) {
  struct Exchange {
    std::uint32_t given;
    int source;
    std::uint32_t taken;
  } mine{word, source_lane & (kWarpSize - 1), 0};
  Thread& thread = this_thread();
  meet(thread, thread.warp->meeting, "shuffle", site, mine, [](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane) of(lane).taken = of(of(lane).source).given;
  });
  return mine.taken;
}

std::uint32_t sim::uniform_word(std::uint32_t word, Site site) {
  return reduce(word, "uniform", site, [&](std::uint32_t first, std::uint32_t other) {
    if (first != other) {
      fail(Hazard::kMisuse, this_thread(), site,
           text("calls uniform on values that differ: ", first, " and ", other));
    }
    return first;
  });
}

std::uint32_t ballot(bool vote, Site site) {
  return reduce(vote ? 1U << lane_index() : 0U, "ballot", site, std::bit_or<>());
}

int warp_min(int value, Site site) { return reduce(value, "warp_min", site, min_of<int>); }
int warp_max(int value, Site site) { return reduce(value, "warp_max", site, max_of<int>); }

int warp_sum(int value, Site site) {
  return static_cast<int>(reduce(static_cast<unsigned>(value), "warp_sum", site, std::plus<>()));
}

bool elect_one(Site site) {
  Thread& thread = this_thread();
  meet_warp(thread, "elect_one", site, [] {});
  return thread.lane() == 0;
}

void sim::set_registers(int registers, bool grow, Site site) {
  Thread& thread = this_thread();
  Warpgroup& warpgroup = *thread.warp->warpgroup;
  Block& block = *thread.block;
  const char* call = grow ? "grow_registers" : "shrink_registers";
  meet(thread, warpgroup.meeting, call, site, registers, [&](auto /*counts*/) {
    const int more = registers - warpgroup.registers;
    if (registers < 24 || registers > 256 || registers % 8 != 0 || (grow ? more < 0 : more > 0)) {
      fail(Hazard::kMisuse, thread, site,
           text("calls ", call, " to go from ", warpgroup.registers, " to ", registers,
                "; counts are multiples of 8 from 24 to 256"));
    }
    while (block.spare_registers < more) {
      thread.machine->sleep(thread, block.waiting_for_registers, {call, site});
    }
    block.spare_registers -= more;
    warpgroup.registers = registers;
    wake(block.waiting_for_registers);
  });
}

void name_role(const char* name) {
  Thread& thread = this_thread();
  thread.machine->reporter().name_role(thread.index, name);
}

}  // namespace tilesieve::hw
