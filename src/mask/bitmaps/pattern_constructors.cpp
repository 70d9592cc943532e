// The constructors that take any pattern.
#include <cstdint>
#include <vector>

#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/bitmaps/cell_table.hpp"
#include "mask/bitmaps/piecewise.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve {
namespace {

using mask::Pattern;

Mask from_pattern(const Pattern& pattern, Device device, Stream stream) {
  mask::CellTable table({pattern.batch, pattern.heads, pattern.q_len, pattern.kv_len});
  table.read(pattern, {}, device, stream);
  return table.finish(device, stream);
}

}  // namespace

Mask Mask::from_dense(const TensorView& visible, Stream stream) {
  const Pattern pattern = mask::pairs(visible, "visible");
  if (pattern.q_len != 1) return from_pattern(pattern, visible.device, stream);
  return mask::State::from_rule(
      {.batch = pattern.batch, .heads = pattern.heads, .kv_len = pattern.kv_len, .one_run = true},
      mask::rule::Padding{pattern.keep}, visible.device, stream);
}

Mask Mask::from_blocks(const TensorView& keep, std::int64_t q_len, std::int64_t kv_len,
                       BlockSize block, Stream stream) {
  if (block.rows < 1 || block.keys < 1) {
    fail_value("block must be at least 1 by 1, got ", block.rows, " by ", block.keys);
  }
  const Pattern blocks = mask::pairs(keep, "keep");
  Pattern pattern = blocks;
  pattern.q_len = mask::checked_length(q_len, "q_len");
  pattern.kv_len = mask::checked_length(kv_len, "kv_len");
  pattern.block_rows = static_cast<int>(min_of<std::int64_t>(block.rows, mask::kMaxLength));
  pattern.block_keys = static_cast<int>(min_of<std::int64_t>(block.keys, mask::kMaxLength));
  const int down = ceil_div(pattern.q_len, pattern.block_rows);
  const int across = ceil_div(pattern.kv_len, pattern.block_keys);
  if (blocks.q_len != down || blocks.kv_len != across) {
    fail_value("keep must have shape [batch, heads, ", down, ", ", across, "] for ", q_len,
               " rows and ", kv_len, " keys in blocks of ", block.rows, " by ", block.keys,
               ", got ", shape_text(keep));
  }
  const mask::Routines& routines = mask::routines_for(keep.device);
  if (routines.fill_cells != nullptr && pattern.has_whole_cells() && element_count(keep) > 0) {
    return mask::State::from_whole_cells(pattern, routines, keep.device, stream);
  }
  return from_pattern(pattern, keep.device, stream);
}

Mask Mask::from_function(const PairFunction& visible, std::int64_t batch, std::int64_t heads,
                         std::int64_t q_len, std::int64_t kv_len, Device device, Stream stream) {
  if (!visible) fail_value("visible must be a function, got an empty one");
  mask::Piecewise builder(batch, heads, q_len, kv_len, device, stream);
  std::vector<std::uint8_t> answers;
  while (const auto piece = builder.next()) {
    const auto& [batches, piece_heads, rows, keys] = *piece;
    answers.clear();
    for (int b = batches.begin; b < batches.end; ++b) {
      for (int h = piece_heads.begin; h < piece_heads.end; ++h) {
        for (int i = rows.begin; i < rows.end; ++i) {
          for (int j = keys.begin; j < keys.end; ++j)
            answers.push_back(visible(b, h, i, j) ? 1 : 0);
        }
      }
    }
    builder.add(
        TensorView::contiguous(answers.data(), DType::kBool, Device::cpu(),
                               {batches.size(), piece_heads.size(), rows.size(), keys.size()}),
        "visible", nullptr);
  }
  return builder.finish(stream);
}

}  // namespace tilesieve
