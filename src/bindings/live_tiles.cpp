// The work in each block of rows, by which context parallelism shares a sequence out.
#include <tvm/ffi/container/array.h>

#include <cstdint>
#include <vector>

#include "bindings/mask_object.hpp"
#include "mask/band.hpp"
#include "mask/state.hpp"

namespace tilesieve::bindings {
namespace {

ffi::Array<std::int64_t> count_live_tiles(const mask::Plan& plan) {
  std::vector<std::int64_t> counts(plan.blocks_for(plan.q_len));
  for (int slice = 0; slice < plan.slice_count(); ++slice) {
    for (int index = 0; index < std::ssize(counts); ++index) {
      const mask::RowBlock block = plan.row_block(slice, index);
      for (int tile = block.key_tiles.hull.begin; tile < block.key_tiles.hull.end; ++tile) {
        if (plan.classify(slice, block, tile) != mask::TileClass::kEmpty) ++counts[index];
      }
    }
  }
  return {counts.begin(), counts.end()};
}

// Square tiles of `side`, summed over the mask's batch and heads. The mask is on the CPU, and
// covers `length` rows and keys.
ffi::Array<std::int64_t> live_tiles(const ffi::Optional<MaskRef>& given, int length, bool causal,
                                    const OptionalInteger& left, const OptionalInteger& right,
                                    int side) {
  const mask::Reach reach = mask::reach_of(window_of(left, right), causal);
  const mask::Plan call{.q_len = length,
                        .kv_len = length,
                        .tiling = {.tile = {side, side}, .by_sequence = false},
                        .band = mask::band_of(reach, length, length)};
  if (!given.has_value() || length == 0) return count_live_tiles(call);
  const Device cpu = Device::cpu();
  mask::State& state = mask::State::of((*given)->mask);
  return count_live_tiles(state.plan(call, mask::routines_for(cpu), Queue::of(cpu, nullptr)).plan);
}

}  // namespace

TILESIEVE_EXPORT(live_tiles_by_row_block, live_tiles)

}  // namespace tilesieve::bindings
