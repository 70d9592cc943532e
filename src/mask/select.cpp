#include "mask/select.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/band.hpp"
#include "mask/combine.hpp"
#include "mask/intervals/runs.hpp"
#include "mask/verdict.hpp"

namespace tilesieve::mask {
namespace {

std::vector<int> indices_of(const TensorView& view, const char* name, int limit) {
  require_device(view, name, Device::cpu(), "the mask's host copy");
  const Input input = per_token(view, name);
  std::vector<int> indices(input.length);
  for (int i = 0; i < input.length; ++i) {
    const std::int64_t index = input.values.at(0, 0, i);
    if (index < 0 || index >= limit) fail_value(name, " must lie below ", limit, ", got ", index);
    indices[i] = static_cast<int>(index);
  }
  return indices;
}

void require_whole_cells(const std::vector<int>& rows, int q_len) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const bool ends_cell = (rows[i] + 1) % kCellSide == 0 || rows[i] + 1 == q_len;
    const int next = i + 1 < rows.size() ? rows[i + 1] : kFar;
    if (std::cmp_not_equal(rows[i] % kCellSide, i % kCellSide) || next <= rows[i] ||
        (!ends_cell && next != rows[i] + 1)) {
      fail_value("rows must ascend in whole blocks of ", kCellSide, "; entry ", i, " is ", rows[i]);
    }
  }
}

Mask on_cpu(const Mask& mask, Stream stream) {
  const DeviceGuard guard(mask.device());
  refuse_capture(Queue::of(mask.device(), stream), "taking a part of a mask");
  return mask.to(Device::cpu(), stream);
}

}  // namespace

Mask take_rows(const Mask& mask, const TensorView& rows, std::int64_t q_len, bool causal,
               const Window& window, Stream stream) {
  Form shape = State::of(mask).form();
  if (shape.q_len && *shape.q_len != q_len) {
    fail_value("mask was built for ", *shape.q_len, " rows, but q_len is ", q_len);
  }
  shape.q_len = checked_length(q_len, "q_len");
  const std::vector<int> taken = indices_of(rows, "rows", *shape.q_len);
  require_whole_cells(taken, *shape.q_len);

  const Reach reach = reach_of(window, causal || shape.causal);
  const Mask band =
      Mask::band(q_len, shape.kv_len, shape.kv_len - q_len, {reach.left, reach.right});
  shape.causal = false;
  const Mask folded = intersect_on_host(State::of(on_cpu(mask, stream)), State::of(band), shape,
                                        Device::cpu(), nullptr);
  const Form& whole = State::of(folded).form();
  const Contents contents = State::of(folded).read({}).contents;
  shape.q_len = static_cast<int>(taken.size());

  if (!whole.has_cells()) {
    const auto rank = [&](int row) {
      return row == kFar ? kFar
                         : static_cast<int>(std::ranges::lower_bound(taken, row) - taken.begin());
    };
    const auto* const given = static_cast<const HiddenRows*>(contents.values);
    std::vector<HiddenRows> keys(given, given + whole.key_count());
    for (HiddenRows& key : keys) {
      for (Range* run : {&key.first, &key.second}) *run = {rank(run->begin), rank(run->end)};
    }
    return mask_of_runs(shape, keys, mask.device(), stream);
  }

  const Cells cells = whole.cells(contents);
  CellTable table(shape);
  for_each_column(shape, [&](int slice, int key_cell) {
    for (int row = 0; row < *shape.q_len; row += kCellSide) {
      const int index = cells.at(slice, key_cell, taken[row] / kCellSide);
      table.at(slice, key_cell, row / kCellSide) =
          index < kUniformBitmaps
              ? index
              : table.index_of(columns_of(cells.bitmaps[index]), key_cell, row / kCellSide);
    }
  });
  return table.finish(mask.device(), stream);
}

Mask take_heads(const Mask& mask, const TensorView& heads, Stream stream) {
  const Form& whole = State::of(mask).form();
  const std::vector<int> taken = indices_of(heads, "heads", whole.heads);
  Form form = whole;
  form.heads = static_cast<int>(taken.size());
  const Mask source = on_cpu(mask, stream);
  const Contents contents = State::of(source).read({}).contents;

  std::vector<std::byte> values(checked(form).bytes());
  const std::size_t slice_bytes = values.empty() ? 0 : values.size() / form.slice_count();
  for (std::int64_t slice = 0; slice < form.slice_count(); ++slice) {
    const std::int64_t from = slice / form.heads * whole.heads + taken[slice % form.heads];
    copy_bytes(values.data() + slice * slice_bytes,
               static_cast<const std::byte*>(contents.values) + from * slice_bytes, slice_bytes,
               {});
  }
  return State::from_contents(form, {values.data(), contents.bitmaps, contents.scattered},
                              mask.device(), stream);
}

Mask take_batch(const Mask& mask, int first, int count, Stream stream) {
  const State& source = State::of(mask);
  Form form = source.form();
  if (first < 0 || count < 0 || count > form.batch - first) {
    fail_value("mask has a batch of ", form.batch, ", so no ", count, " entries from ", first,
               " on");
  }
  const DeviceGuard guard(mask.device());
  const Queue queue = Queue::of(mask.device(), stream);
  const ContentsInUse whole = source.read(queue);
  form.batch = first;
  const void* values = static_cast<const std::byte*>(whole.contents.values) + form.bytes();
  form.batch = count;
  Mask part = State::from_contents(form, {values, whole.contents.bitmaps, whole.contents.scattered},
                                   mask.device(), stream);
  inherit_verdict(source, source, State::of(part), queue);
  return part;
}

}  // namespace tilesieve::mask
