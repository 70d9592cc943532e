// Memory stands idle from one kernel's last load to the next one's first. A narrow block can spend
// that time on loading its first weights and dropping them, which leaves them in the nearest part
// of L2. Only a few loads are in flight: a queue at the memory would hold up the very kernel that
// this one waits for.
#pragma once

#include "gemm/sm90/load_operands.cuh"
#include "hw/early_loads.cuh"
#include "hw/host_or_device.hpp"

namespace tilesieve::gemm::sm90 {

template <class Config>
class WarmUp {
 public:
  // Each load in flight borrows one of the ring's last stages.
  static constexpr int kBorrowed = Config::kTokens > 64 ? 3 : min_of(Config::kStages - 2, 5);
  static constexpr int kFirstBorrowed = Config::kStages - kBorrowed;

  TS_DEVICE void init() {
    stop_.init();
    hw::init_barrier(ended_, 1);
    for (hw::Barrier& landed : landed_) hw::init_barrier(landed, 1);
  }

  // By one thread, which has nothing else to do until the first operands land.
  TS_DEVICE void run(const Params& params, const Work& work, Operands<Config>* stages) {
    const int steps = leads_column(params, work) ? min_of(work.steps, params.warm_up_steps) : 0;
    const int in_flight = clamp_to(params.steps_in_flight, 1, kBorrowed);
    const ChannelSources<Config> sources(params, work, Place{});
    int step = 0;
    TS_NO_UNROLL
    for (; step < steps; ++step) {
      if (step >= in_flight) wait_for(step - in_flight);
      if (stop_.is_raised()) break;
      const auto& channels = stages[kFirstBorrowed + step % kBorrowed].channels;
      hw::Barrier& landed = landed_[step % kBorrowed];
      hw::arrive_expecting(landed, sources.bytes());
      sources.for_each([&](int row, const Source& source) {
        hw::tma_touch(channels.at(row, 0), *source.map, source.at(work.first_step + step), landed);
      });
    }
    hw::store_shared(hw::address_of(issued_), step);
    hw::arrive(ended_);
  }

  // By a whole warp. Returns whether the all-clear came; else there is none, or another warp has
  // seen the previous kernel end.
  [[nodiscard]] TS_DEVICE bool await(const AllClear& all_clear) const {
    if (hw::kSimulated || all_clear.word == nullptr) return false;
    while (!hw::warp_any(hw::word_is(all_clear.word, all_clear.value))) {
      if (hw::warp_any(stop_.is_raised())) return false;
    }
    return true;
  }

  // Once the weights can be loaded for good.
  TS_DEVICE void stop() { stop_.raise(); }

  // Until the last load into a borrowed stage has landed.
  TS_DEVICE void wait(int stage) {
    hw::wait(ended_, 0);
    const int first = stage - kFirstBorrowed;
    const int later = hw::load_shared<int>(hw::address_of(issued_)) - 1 - first;
    if (later >= 0) wait_for(first + later / kBorrowed * kBorrowed);
  }

 private:
  TS_DEVICE void wait_for(unsigned step) {
    hw::wait(landed_[step % kBorrowed], step / kBorrowed % 2);
  }

  hw::Barrier landed_[kBorrowed];
  hw::Barrier ended_;
  hw::Shared<int> issued_;
  hw::StopSignal stop_;
};

}  // namespace tilesieve::gemm::sm90
