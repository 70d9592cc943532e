// Makes a GPU call's results NaN if it was given values that only the GPU can find to be bad.
#pragma once

#include <cstdint>

#include "hw/types.hpp"
#include "mask/offsets_check.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::attn {

struct Call;

// Enqueued after all else. It launches nothing for a call that cannot have such values.
void spoil_results_if_bad(const Call& call, Stream stream);

// Floating-point tensors of up to four axes.
struct Results {
  static constexpr int kMaxCount = 5;
  static constexpr int kMaxRank = 4;

  struct Tensor {
    void* data;
    std::int64_t elements;
    int element_bytes;
    int rank;
    hw::Array<std::int64_t, kMaxRank> shape;
    hw::Array<std::int64_t, kMaxRank> strides;
  };
  hw::Array<Tensor, kMaxCount> tensors;
  int count = 0;

  void add(const TensorView& view);
};

// One launch each. The first reports what it finds; the second follows an earlier check's verdict.
void spoil_on_gpu(const mask::OffsetsCheck& check, const Results& results, Stream stream);
void spoil_on_gpu(const int* verdict, const Results& results, Stream stream);

}  // namespace tilesieve::attn
