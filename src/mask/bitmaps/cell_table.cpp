#include "mask/bitmaps/cell_table.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/intervals/runs.hpp"

namespace tilesieve::mask {
namespace {

constexpr int kBitmapsAtOnce = 1 << 15;  // bounds the scratch memory of read()

Bitmap bitmap_of(const Columns& columns) {
  Bitmap bitmap{};
  for (int key = 0; key < kCellSide; ++key) {
    bitmap.words[0][key] = static_cast<std::uint32_t>(columns[key]);
    bitmap.words[1][key] = static_cast<std::uint32_t>(columns[key] >> kWordRows);
  }
  return bitmap;
}

std::string_view bytes_of(const Bitmap& bitmap) {
  return {reinterpret_cast<const char*>(&bitmap), sizeof(bitmap)};
}

// `count` elements that produce(T*) enqueues the writing of, brought to the host.
template <class T, class Produce>
std::vector<T> fetch(std::size_t count, const Queue& queue, Produce produce) {
  std::vector<T> result(count);
  const auto buffer = Buffer::allocate(count * sizeof(T), queue);
  const Buffer::Use use(buffer, Access::kWrite, queue);
  produce(static_cast<T*>(buffer->data()));
  copy_bytes(result.data(), buffer->data(), count * sizeof(T), queue);
  return result;
}

bool add_runs(Runs& runs, std::uint64_t hidden, int first_row, int rows) {
  while (hidden != 0) {
    const int begin = std::countr_zero(hidden);
    const int end = begin + std::countr_one(hidden >> begin);
    if (!runs.add({first_row + begin, std::min(first_row + end, rows)})) return false;
    hidden &= bits_from(end);
  }
  return true;
}

// Appends the intervals of one column of cells, unless some key has more than two runs.
bool fit_column(const CellTable& table, int slice, int key_cell, std::vector<HiddenRows>& fitted) {
  const Cells cells = table.cells();
  const Range keys = extent_of_cell(key_cell, table.form().kv_len);
  std::array<Runs, kCellSide> runs;
  const auto for_all_keys = [&](auto add) {
    for (int key = 0; key < keys.size(); ++key) {
      if (!add(key)) return false;
    }
    return true;
  };
  for (int cell = 0; cell < cells.down;) {
    const int index = cells.at(slice, key_cell, cell);
    const int first_row = cell++ * kCellSide;
    if (index == kAllVisible) continue;
    if (index == kAllHidden) {
      while (cell < cells.down && cells.at(slice, key_cell, cell) == kAllHidden) ++cell;
      const Range rows{first_row, cell * kCellSide};
      if (!for_all_keys([&](int key) { return runs[key].add(rows); })) return false;
    } else {
      const Columns hidden = columns_of(cells.bitmaps[index]);
      if (!for_all_keys(
              [&](int key) { return add_runs(runs[key], hidden[key], first_row, table.rows()); })) {
        return false;
      }
    }
  }
  for (int key = keys.begin; key < keys.end; ++key) {
    fitted.push_back(runs[key - keys.begin].lay_out(key, table.form(), table.rows()));
  }
  return true;
}

std::optional<std::vector<HiddenRows>> fit_intervals(const CellTable& table) {
  const Form& form = table.form();
  std::vector<HiddenRows> fitted;
  for (int slice = 0; slice < form.slice_count(); ++slice) {
    for (int key_cell = 0; key_cell < form.cells_across(); ++key_cell) {
      if (!fit_column(table, slice, key_cell, fitted)) return std::nullopt;
    }
  }
  return fitted;
}

}  // namespace

Columns columns_of(const Bitmap& bitmap) {
  Columns columns{};
  for (int key = 0; key < kCellSide; ++key) {
    columns[key] = bitmap.words[0][key] | std::uint64_t{bitmap.words[1][key]} << kWordRows;
  }
  return columns;
}

void refuse_capture(const Queue& queue, const char* what) {
  if (queue.capture != 0) {
    fail_value(what,
               " waits for the GPU, so it cannot be captured in a graph; build the mask "
               "beforehand, and change it with copy_");
  }
}

CellTable::CellTable(const Form& shape, int settled_row) : form_(shape), bitmaps_(kUniformBitmaps) {
  form_.one_run = false;
  form_.cells_down =
      std::max(ceil_div(shape.q_len.value_or(settled_row + kCellSide), kCellSide), 1);
  grid_.assign(checked(form_).cell_count(), kAllHidden);
  std::memset(&bitmaps_[kAllHidden], 0xFF, sizeof(Bitmap));
}

Contents CellTable::contents() const { return cell_contents(form_, grid_, bitmaps_); }

int& CellTable::at(int slice, int key_cell, int row_cell) {
  return grid_[(slice * form_.cells_across() + key_cell) * form_.cells_down + row_cell];
}

int CellTable::index_of(Columns hidden, int key_cell, int row_cell) {
  const int keys = extent_of_cell(key_cell, form_.kv_len).size();
  const std::uint64_t outside = bits_from(extent_of_cell(row_cell, rows()).size());
  std::uint64_t some_hidden = 0;
  std::uint64_t some_visible = 0;
  for (int key = 0; key < kCellSide; ++key) {
    hidden[key] |= key < keys ? outside : bits_from(0);
    some_hidden |= key < keys ? hidden[key] & ~outside : 0;
    some_visible |= ~hidden[key];
  }
  if (some_visible == 0) return kAllHidden;
  if (some_hidden == 0) return kAllVisible;

  const Bitmap bitmap = bitmap_of(hidden);
  const std::size_t hash = std::hash<std::string_view>{}(bytes_of(bitmap));
  for (auto [known, end] = by_hash_.equal_range(hash); known != end; ++known) {
    if (bytes_of(bitmaps_[known->second]) == bytes_of(bitmap)) return known->second;
  }
  bitmaps_.push_back(bitmap);
  return by_hash_.emplace(hash, static_cast<int>(bitmaps_.size() - 1))->second;
}

void CellTable::read(const Pattern& pattern, CellPlace origin, Device device, Stream stream) {
  if (std::min({pattern.batch, pattern.heads, pattern.q_len, pattern.kv_len}) == 0) return;
  const Routines& routines = routines_for(device);
  const DeviceGuard guard(device);
  const Queue queue = Queue::of(device, stream);
  refuse_capture(queue, "building a mask from a pattern");
  const auto set = [&](int cell, auto index_at) {
    const CellPlace place = pattern.place_of(cell);
    const int key_cell = origin.key_cell + place.key_cell;
    const int row_cell = origin.row_cell + place.row_cell;
    at((origin.batch + place.batch) * form_.heads + origin.head + place.head, key_cell, row_cell) =
        index_at(key_cell, row_cell);
  };

  const auto found = fetch<std::uint8_t>(pattern.cell_count(), queue, [&](std::uint8_t* bytes) {
    routines.survey(pattern, bytes, stream);
  });
  std::vector<int> mixed;
  for (int cell = 0; std::cmp_less(cell, found.size()); ++cell) {
    if (found[cell] == kSomeVisible) set(cell, [](int, int) { return kAllVisible; });
    if (found[cell] == (kSomeVisible | kSomeHidden)) mixed.push_back(cell);
  }

  for (std::span<const int> rest = mixed; !rest.empty();) {
    const auto batch = rest.first(std::min<std::size_t>(rest.size(), kBitmapsAtOnce));
    const auto list = Buffer::allocate(batch.size_bytes(), queue);
    const Buffer::Use use(list, Access::kWrite, queue);
    copy_bytes(list->data(), batch.data(), batch.size_bytes(), queue);
    const auto packed = fetch<Bitmap>(batch.size(), queue, [&](Bitmap* bitmaps) {
      routines.pack(pattern, static_cast<const int*>(list->data()), static_cast<int>(batch.size()),
                    bitmaps, stream);
    });
    for (std::size_t i = 0; i < batch.size(); ++i) {
      set(batch[i], [&](int key_cell, int row_cell) {
        return index_of(columns_of(packed[i]), key_cell, row_cell);
      });
    }
    rest = rest.subspan(batch.size());
  }
}

Mask CellTable::finish(Device device, Stream stream) const {
  if (const auto fitted = fit_intervals(*this)) return mask_of_runs(form_, *fitted, device, stream);
  return State::from_contents(form_, contents(), device, stream);
}

}  // namespace tilesieve::mask
