#include "mask/intervals/runs.hpp"

#include <algorithm>

namespace tilesieve::mask {

bool Runs::add(Range rows) {
  if (rows.empty()) return true;
  if (count_ > 0 && rows.begin <= runs_[count_ - 1].end) {
    runs_[count_ - 1].end = std::max(runs_[count_ - 1].end, rows.end);
    return true;
  }
  if (count_ == 2) return false;
  runs_[count_++] = rows;
  return true;
}

HiddenRows Runs::lay_out(int key, const Form& shape, int rows) const {
  HiddenRows laid_out = visible_only_to({0, kFar});
  const auto open_ended = [rows](Range run) {
    return Range{run.begin, run.end >= rows ? kFar : run.end};
  };
  if (count_ == 2) return {runs_[0], open_ended(runs_[1])};
  if (count_ == 1) {
    const Range run = open_ended(runs_[0]);
    const int diagonal = key + shape.q_len.value_or(shape.kv_len) - shape.kv_len;
    const bool below = run.end == kFar || (run.begin > 0 && run.begin > diagonal);
    (below ? laid_out.second : laid_out.first) = run;
  }
  return laid_out;
}

Mask mask_of_runs(Form shape, std::span<const HiddenRows> keys, Device device, Stream stream) {
  shape.cells_down = 0;
  shape.one_run = std::ranges::all_of(keys, is_one_run);
  return State::from_contents(shape, {keys.data()}, device, stream);
}

}  // namespace tilesieve::mask
