#include "mask/bitmaps/piecewise.hpp"

#include <algorithm>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"

namespace tilesieve::mask {
namespace {

// A function's temporaries take several words a pair. A GPU's pieces are larger, since each is
// waited for.
constexpr int kPairsOnCpu = 1 << 20;
constexpr int kPairsOnGpu = 1 << 24;

Form shape_of(std::int64_t batch, std::int64_t heads, std::int64_t q_len, std::int64_t kv_len) {
  if (batch < 0 || heads < 0) {
    fail_value("batch and heads must be at least 0, got ", batch, " and ", heads);
  }
  return {checked_count(batch, "batch"), checked_count(heads, "heads"),
          checked_length(q_len, "q_len"), checked_length(kv_len, "kv_len")};
}

}  // namespace

Piecewise::Piecewise(std::int64_t batch, std::int64_t heads, std::int64_t q_len,
                     std::int64_t kv_len, Device device, Stream stream)
    : table_(shape_of(batch, heads, q_len, kv_len)),
      device_(device),
      sizes_{table_.form().batch, table_.form().heads, table_.rows(), table_.form().kv_len} {
  routines_for(device);
  const DeviceGuard guard(device);
  refuse_capture(Queue::of(device, stream), "from_function");

  // Each axis takes what the inner ones leave of the budget; rows and keys in whole cells.
  int budget = is_gpu(device) ? kPairsOnGpu : kPairsOnCpu;
  steps_[3] = std::clamp(sizes_[3], 1, budget / kCellSide);
  budget /= steps_[3];
  steps_[2] = std::clamp(sizes_[2], 1, budget / kCellSide * kCellSide);
  for (int axis = 1; axis >= 0; --axis) {
    budget /= steps_[axis + 1];
    steps_[axis] = std::clamp(sizes_[axis], 1, budget);
  }
}

std::optional<Piecewise::Piece> Piecewise::next() const {
  Piece piece{};
  for (int axis = 0; axis < 4; ++axis) {
    piece[axis] = {origin_[axis],
                   origin_[axis] + std::min(steps_[axis], sizes_[axis] - origin_[axis])};
    if (piece[axis].empty()) return std::nullopt;
  }
  return piece;
}

void Piecewise::add(const TensorView& visible, const char* name, Stream stream) {
  const std::optional<Piece> piece = next();
  if (!piece) fail_value("the mask has no piece left for ", name);
  const auto& [batches, heads, rows, keys] = *piece;
  const std::array<std::int64_t, 4> shape{batches.size(), heads.size(), rows.size(), keys.size()};
  table_.read(pairs(broadcast(visible, name, shape), name),
              {batches.begin, heads.begin, keys.begin / kCellSide, rows.begin / kCellSide},
              visible.device, stream);
  for (int axis = 3; axis >= 0; --axis) {
    origin_[axis] = (*piece)[axis].end;
    if (origin_[axis] < sizes_[axis] || axis == 0) break;
    origin_[axis] = 0;
  }
}

}  // namespace tilesieve::mask
