// Turns any number of leading axes into the one batch axis and the rows that kernels know.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/dtype.hpp"
#include "gemm/problem.hpp"

namespace tilesieve::gemm {

// An axis that kTensors tensors walk together.
template <std::size_t kTensors>
struct Axis {
  std::int64_t extent = 1;
  std::array<std::int64_t, kTensors> strides{};

  // Takes in the axis outside this one, if together they step evenly through every tensor.
  bool absorb(const Axis& outer) {
    if (outer.extent == 1) return true;
    if (extent == 1) {
      *this = outer;
      return true;
    }
    const auto continues = [&](auto inner, auto next) { return inner * extent == next; };
    if (extent * outer.extent > kMaxLength) return false;
    if (!std::ranges::equal(strides, outer.strides, continues)) return false;
    extent *= outer.extent;
    return true;
  }
};

template <std::size_t kTensors>
struct FoldedAxes {
  Axis<kTensors> rows;
  Axis<kTensors> batch;
  // Axes that fold into neither take a launch for each of their entries: these are its offsets.
  std::vector<std::array<std::int64_t, kTensors>> launches{1};
};

// `leading` runs from the outermost axis in. An axis joins the rows only if `may_join_rows(axis)`.
template <std::size_t kTensors, class Predicate>
FoldedAxes<kTensors> fold_axes(const std::vector<Axis<kTensors>>& leading, Axis<kTensors> rows,
                               Predicate may_join_rows) {
  FoldedAxes<kTensors> folded{rows};
  auto axis = leading.rbegin();
  const auto end = leading.rend();
  while (axis != end && (axis->extent == 1 || may_join_rows(*axis)) && folded.rows.absorb(*axis)) {
    ++axis;
  }
  while (axis != end && folded.batch.absorb(*axis)) ++axis;
  for (; axis != end; ++axis) {
    const std::size_t inner = folded.launches.size();
    for (std::size_t i = 0; i < inner * (axis->extent - 1); ++i) {
      auto offsets = folded.launches[i];
      for (std::size_t t = 0; t < kTensors; ++t) offsets[t] += axis->strides[t];
      folded.launches.push_back(offsets);
    }
  }
  return folded;
}

// A Matrix or Numbers, moved on by `elements`.
template <class View>
View advanced(View view, std::int64_t elements) {
  if (view.data == nullptr) return view;
  const auto* bytes = static_cast<const std::byte*>(view.data);
  view.data = const_cast<std::byte*>(bytes) + elements * size_of(view.dtype);
  return view;
}

}  // namespace tilesieve::gemm
