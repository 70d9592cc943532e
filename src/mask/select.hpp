// Parts of a mask, for ranks that each hold some rows or some heads. Both wait for its device.
#pragma once

#include "tilesieve/mask.hpp"

namespace tilesieve::mask {

// The mask of some `rows` of a call with `q_len`, `causal` and `window`, all folded in. `rows` are
// CPU integers that ascend, in whole aligned blocks of kCellSide but for the call's last.
Mask take_rows(const Mask& mask, const TensorView& rows, std::int64_t q_len, bool causal,
               const Window& window, Stream stream);

// `heads` are CPU integers, and may repeat.
Mask take_heads(const Mask& mask, const TensorView& heads, Stream stream);

// A copy of `count` batch entries. Unlike the others, it does not wait for the GPU.
Mask take_batch(const Mask& mask, int first, int count, Stream stream);

}  // namespace tilesieve::mask
