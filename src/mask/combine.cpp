#include "mask/combine.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <vector>

#include "mask/intervals/runs.hpp"

namespace tilesieve::mask {
namespace {

// The slice of `source` that serves a slice of the shape that it broadcasts to.
int slice_in(const Form& source, const Form& shape, int slice) {
  const Plan plan{.mask_batch = source.batch, .mask_heads = source.heads};
  return plan.slice_of(slice / shape.heads, slice % shape.heads, shape.heads);
}

std::span<const HiddenRows> keys_of(const State& intervals, int slice) {
  const std::size_t count = intervals.form().kv_len;
  return {static_cast<const HiddenRows*>(intervals.read({}).contents.values) + slice * count,
          count};
}

std::array<int, 4> bounds_of(const HiddenRows& runs) {
  return {runs.first.begin, runs.first.end, runs.second.begin, runs.second.end};
}

// The row from which on nothing changes, in a mask that fits any number of rows.
int settled_row(const State& source) {
  const Form& form = source.form();
  if (form.has_cells()) return (form.cells_down - 1) * kCellSide;
  int last = 0;
  for (int slice = 0; slice < form.slice_count(); ++slice) {
    for (const HiddenRows& runs : keys_of(source, slice)) {
      for (const int row : bounds_of(runs)) last = row < kMaxLength ? std::max(last, row) : last;
    }
  }
  return round_up(last, kCellSide);
}

// Merges the runs of two interval masks, unless that leaves some key more than two.
std::optional<std::vector<HiddenRows>> merge_runs(const State& a, const State& b,
                                                  const Form& shape) {
  const int rows = shape.q_len.value_or(kMaxLength);
  std::vector<HiddenRows> merged;
  for (int slice = 0; slice < shape.slice_count(); ++slice) {
    const auto of_a = keys_of(a, slice_in(a.form(), shape, slice));
    const auto of_b = keys_of(b, slice_in(b.form(), shape, slice));
    for (int key = 0; key < shape.kv_len; ++key) {
      std::array given{of_a[key].first, of_a[key].second, of_b[key].first, of_b[key].second};
      std::ranges::sort(given, {}, &Range::begin);
      // `causal` hides the rows above this one anyway.
      const int top = shape.causal && shape.q_len ? key + rows - shape.kv_len : 0;
      Runs runs;
      for (const Range run : given) {
        if (run.end > top && !runs.add(intersection(run, {0, rows}))) return std::nullopt;
      }
      merged.push_back(runs.lay_out(key, shape, rows));
    }
  }
  return merged;
}

// Fills one column of cells. A cell is worked out only where some key's runs begin or end in it or
// just before it; elsewhere it is like the one above.
void draw_column(std::span<const HiddenRows> keys, int slice, int key_cell, CellTable& table) {
  const int down = table.form().cells_down;
  std::vector<bool> changes(down);
  changes.front() = changes.back() = true;
  for (const HiddenRows& runs : keys) {
    for (const int row : bounds_of(runs)) {
      changes[std::min(row / kCellSide, down - 1)] = true;
      changes[std::min(row / kCellSide + 1, down - 1)] = true;
    }
  }
  for (int cell = 0, index = 0; cell < down; ++cell) {
    if (changes[cell]) {
      // No call has a row past kMaxLength, so a run that reaches it is as good as endless.
      const auto from = [&](int row) {
        return row >= kMaxLength ? 0 : bits_from(row - cell * kCellSide);
      };
      Columns hidden{};
      std::ranges::transform(keys, hidden.begin(), [&](const HiddenRows& runs) {
        return (from(runs.first.begin) & ~from(runs.first.end)) |
               (from(runs.second.begin) & ~from(runs.second.end));
      });
      index = table.index_of(hidden, key_cell, cell);
    }
    table.at(slice, key_cell, cell) = index;
  }
}

// One side of an intersection, as cells: its own, or those drawn from its intervals.
class Side {
 public:
  Side(const State& source, const Form& shape) : form_(source.form()), shape_(shape) {
    if (form_.has_cells()) {
      cells_ = form_.cells(source.read({}).contents);
    } else {
      form_.q_len = shape.q_len;
      cells_ = drawn_.emplace(to_cells(source, form_)).cells();
    }
  }

  [[nodiscard]] std::span<const int> column(int slice, int key_cell) const {
    const std::size_t index = slice_in(form_, shape_, slice) * cells_.across + key_cell;
    return {cells_.grid + index * cells_.down, static_cast<std::size_t>(cells_.down)};
  }
  [[nodiscard]] Columns hidden(int index) const { return columns_of(cells_.bitmaps[index]); }

 private:
  Form form_;
  Form shape_;
  std::optional<CellTable> drawn_;
  Cells cells_;
};

}  // namespace

CellTable to_cells(const State& source, const Form& shape) {
  CellTable table(shape, shape.q_len ? 0 : settled_row(source));
  for_each_column(shape, [&](int slice, int key_cell) {
    const Range keys = extent_of_cell(key_cell, shape.kv_len);
    draw_column(keys_of(source, slice).subspan(keys.begin, keys.size()), slice, key_cell, table);
  });
  return table;
}

Mask intersect_on_host(const State& a, const State& b, const Form& shape, Device device,
                       Stream stream) {
  if (!a.form().has_cells() && !b.form().has_cells()) {
    if (const auto merged = merge_runs(a, b, shape)) {
      return mask_of_runs(shape, *merged, device, stream);
    }
  }
  CellTable table(shape, shape.q_len ? 0 : std::max(settled_row(a), settled_row(b)));
  const Side first(a, shape);
  const Side second(b, shape);
  for_each_column(shape, [&](int slice, int key_cell) {
    const auto of_first = first.column(slice, key_cell);
    const auto of_second = second.column(slice, key_cell);
    for (int cell = 0; cell < table.form().cells_down; ++cell) {
      const int one = of_first[std::min<std::size_t>(cell, of_first.size() - 1)];
      const int other = of_second[std::min<std::size_t>(cell, of_second.size() - 1)];
      if (one == kAllHidden || other == kAllHidden) continue;
      int index = kAllVisible;
      if (one != kAllVisible || other != kAllVisible) {
        Columns hidden = first.hidden(one);
        std::ranges::transform(hidden, second.hidden(other), hidden.begin(), std::bit_or{});
        index = table.index_of(hidden, key_cell, cell);
      }
      table.at(slice, key_cell, cell) = index;
    }
  });
  return table.finish(device, stream);
}

}  // namespace tilesieve::mask
