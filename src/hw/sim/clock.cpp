#include "hw/sim/clock.hpp"

#include <algorithm>

namespace tilesieve::hw::sim {

std::vector<Epoch>& Clock::Part::edit(std::size_t size) {
  if (epochs.use_count() > 1) epochs = std::make_shared<std::vector<Epoch>>(*epochs);
  if (epochs->size() < size) epochs->resize(size);
  return *epochs;
}

Clock::Part* Clock::find(int block) {
  const auto found = std::ranges::find(parts_, block, &Part::block);
  return found == parts_.end() ? nullptr : &*found;
}

void Clock::raise(Moment moment) {
  if (at(moment.agent) >= moment.epoch) return;
  Part* part = find(moment.agent.block);
  if (part == nullptr) {
    part = &parts_.emplace_back(Part{moment.agent.block, std::make_shared<std::vector<Epoch>>()});
  }
  part->edit(moment.agent.index + 1)[moment.agent.index] = moment.epoch;
}

void Clock::join(const Clock& other) {
  for (const Part& theirs : other.parts_) {
    Part* ours = find(theirs.block);
    if (ours == nullptr) {
      parts_.push_back(theirs);
    } else if (ours->epochs != theirs.epochs) {
      const std::vector<Epoch>& from = *theirs.epochs;
      std::vector<Epoch>& to = ours->edit(from.size());
      std::transform(from.begin(), from.end(), to.begin(), to.begin(),
                     [](Epoch a, Epoch b) { return a < b ? b : a; });
    }
  }
}

}  // namespace tilesieve::hw::sim
