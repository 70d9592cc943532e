// A pass of its own, since many heads, rows or keys may share an element of the bias. One thread
// owns a patch of the gradient, and visits all tiles that add to it in a fixed order.
#include <algorithm>
#include <utility>

#include "attention/cpu/passes.hpp"

namespace tilesieve::attn::cpu {
namespace {

// Tiles start where their sequence does, and one that straddles two patches is computed for each.
constexpr int kPatchSide = 4 * kLanes;

struct Scratch {
  Panel queries;
  Panel d_out;
  std::array<Rows, 2> buffers;
  GradientTile::Scratch tile;
  std::array<std::array<double, kPatchSide>, kPatchSide> sums;  // [keys, rows]

  void take_from(Arena& arena) { arena.give(queries, d_out, buffers, tile); }
};

// A patch along one axis.
struct Side {
  Range own;     // of the gradient
  Range served;  // of the scores: the same, or all of them if the bias broadcasts

  [[nodiscard]] int place_of(int index) const { return own.size() == 1 ? 0 : index - own.begin; }
};

struct Patch {
  Side entries, heads, rows, keys;
};

class BiasGradient {
 public:
  BiasGradient(const BackwardProblem& problem, const Plan& plan, const RowTerms& terms)
      : problem_(problem), forward_(problem.forward), plan_(plan), terms_(terms) {}

  [[nodiscard]] std::int64_t patch_count() const {
    return patches(0) * patches(1) * patches(2) * patches(3);
  }

  void fill_patch(std::int64_t number, Scratch& scratch) const {
    const Patch patch = patch_of(number);
    const auto& [entries, heads, rows, keys] = patch;
    for (int key = 0; key < keys.own.size(); ++key) {
      std::fill_n(scratch.sums[key].begin(), rows.own.size(), 0.0);
    }
    for (int batch = entries.served.begin; batch < entries.served.end; ++batch) {
      for (int head = heads.served.begin; head < heads.served.end; ++head) {
        add_head({math_, forward_, batch}, head, patch, scratch);
      }
    }
    for (int row = rows.own.begin; row < rows.own.end; ++row) {
      for (int key = keys.own.begin; key < keys.own.end; ++key) {
        const double sum = scratch.sums[keys.place_of(key)][rows.place_of(row)];
        problem_.d_bias.write({entries.own.begin, heads.own.begin, row, key},
                              static_cast<float>(sum), [](auto* to, auto value) { *to = value; });
      }
    }
  }

 private:
  static int side_of(int axis) { return axis < 2 ? 1 : kPatchSide; }

  [[nodiscard]] std::int64_t patches(int axis) const {
    return ceil_div<std::int64_t>(problem_.d_bias.shape[axis], side_of(axis));
  }

  [[nodiscard]] Patch patch_of(std::int64_t number) const {
    const Extents& size = forward_.size;
    const std::array scores{size.batch, size.heads, size.q_len, size.kv_len};
    std::array<Side, 4> sides{};
    for (int axis = 3; axis >= 0; number /= patches(axis--)) {
      const auto length = static_cast<int>(problem_.d_bias.shape[axis]);
      const int first = static_cast<int>(number % patches(axis)) * side_of(axis);
      const Range own{first, std::min(first + side_of(axis), length)};
      sides[axis] = {own, length == 1 ? Range{0, scores[axis]} : own};
    }
    return {sides[0], sides[1], sides[2], sides[3]};
  }

  void add_head(const Heads& heads, int head, const Patch& patch, Scratch& scratch) const {
    const int slice = plan_.slice_of(heads.batch, head, forward_.size.heads);
    GradientTile tile(heads, head, InLanes::kRows, terms_, scratch.tile);
    for (int block = 0; block < plan_.counts(slice).row_blocks; ++block) {
      const mask::RowBlock row_block = plan_.row_block(slice, block);
      const Range rows = row_block.rows;
      if (intersection(rows, patch.rows.served).empty()) continue;
      Line lse{};
      Line delta{};
      bool has_rows = false;
      TileMask mask;
      const Range live = row_block.key_tiles.hull;
      for (int key_tile = live.begin; key_tile < live.end; ++key_tile) {
        const Range keys = plan_.key_tile(slice, key_tile).keys;
        if (intersection(keys, patch.keys.served).empty() ||
            !mask_live_tile(plan_, slice, block, key_tile, InLanes::kRows, mask)) {
          continue;
        }
        if (!std::exchange(has_rows, true)) {
          heads.like_keys(forward_.q, head).read_panel(rows, scratch.buffers[0], scratch.queries);
          heads.like_values(problem_.d_out, head)
              .read_panel(rows, scratch.buffers[0], scratch.d_out);
          const std::int64_t first = heads.statistics_offset(head) + rows.begin;
          std::copy_n(forward_.lse + first, rows.size(), lse.lane);
          std::copy_n(terms_.delta + first, rows.size(), delta.lane);
        }
        const KeysAndValues streamed = heads.read_for(head, keys, scratch.buffers);
        if (!tile.score(mask, streamed.keys, scratch.queries)) continue;
        tile.weigh(mask, streamed.values, scratch.d_out);
        tile.differentiate(mask, {lse.lane, delta.lane, true});
        add_tile(tile.gradients, rows, keys, patch, scratch);
      }
    }
  }

  static void add_tile(const Tile& gradients, Range rows, Range keys, const Patch& patch,
                       Scratch& scratch) {
    const Range own_rows = intersection(rows, patch.rows.served);
    const Range own_keys = intersection(keys, patch.keys.served);
    for (int key = own_keys.begin; key < own_keys.end; ++key) {
      auto& sums = scratch.sums[patch.keys.place_of(key)];
      for (int row = own_rows.begin; row < own_rows.end; ++row) {
        sums[patch.rows.place_of(row)] += gradients[key - keys.begin].lane[row - rows.begin];
      }
    }
  }

  const BackwardProblem& problem_;
  const ForwardProblem& forward_;
  const Plan& plan_;
  RowTerms terms_;
  const TileMath& math_ = chosen_tile_math();
};

}  // namespace

void sum_bias_gradient(const BackwardProblem& problem, const Plan& plan, const RowTerms& terms) {
  const BiasGradient gradient(problem, plan, terms);
  const PerThread<Scratch> scratch(problem.forward.size);
  const std::int64_t count = gradient.patch_count();
#pragma omp parallel for schedule(dynamic) if (count > 1)
  for (std::int64_t patch = 0; patch < count; ++patch) gradient.fill_patch(patch, scratch.own());
}

}  // namespace tilesieve::attn::cpu
