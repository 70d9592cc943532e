#include "hw/sim/clock.hpp"

#include <algorithm>

#include "hw/sim/vector_widths.hpp"

namespace tilesieve::hw::sim {
namespace {

TS_FOR_EACH_VECTOR_WIDTH void raise_each(Epoch* to, const Epoch* from, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) to[i] = to[i] < from[i] ? from[i] : to[i];
}

}  // namespace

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
      raise_each(ours->edit(from.size()).data(), from.data(), from.size());
    }
  }
}

}  // namespace tilesieve::hw::sim
