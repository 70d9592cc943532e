#include "attention/api/bad_values.hpp"
#include "hw/check_values.cuh"

namespace tilesieve::attn {
namespace {

// Each block repeats the check, and calls almost always pass it. So there are few.
constexpr int kBlocks = 4;

template <class Check>
struct Checking {
  Check check;
  LateErrorSlot* slot;

  TS_DEVICE bool is_bad(hw::CheckVotes& votes) const {
    return hw::find_and_report(check, slot, votes);
  }
};

struct Checked {
  const int* verdict;

  TS_DEVICE bool is_bad(hw::CheckVotes& /*votes*/) const { return hw::load_global(verdict) != 0; }
};

// With all bits set, every floating-point format reads as NaN.
TS_DEVICE void store_nan(const Results::Tensor& tensor, std::int64_t element) {
  std::int64_t offset = 0;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    offset += element % tensor.shape[axis] * tensor.strides[axis];
    element /= tensor.shape[axis];
  }
  if (tensor.element_bytes == 2) {
    hw::store_global(static_cast<std::int16_t*>(tensor.data) + offset, std::int16_t{-1});
  } else {
    hw::store_global(static_cast<std::int32_t*>(tensor.data) + offset, -1);
  }
}

template <class Judge>
struct Spoil {
  struct Params {
    Judge judge;
    Results results;
  };
  using SharedMemory = hw::CheckVotes;
  static constexpr int kThreads = hw::kCheckThreads;
  static constexpr const char* kName = "attention_spoil_if_bad";

  static TS_DEVICE void run(const Params& params, SharedMemory& votes) {
    if (!params.judge.is_bad(votes)) return;
    for (int which = 0; which < params.results.count; ++which) {
      const Results::Tensor& tensor = params.results.tensors[which];
      for (std::int64_t element = hw::block_index() * kThreads + hw::thread_index();
           element < tensor.elements; element += kBlocks * kThreads) {
        store_nan(tensor, element);
      }
    }
  }
};

template <class Judge>
void spoil(const Judge& judge, const Results& results, Stream stream) {
  hw::launch<Spoil<Judge>>(kBlocks, {judge, results}, stream);
}

}  // namespace

void spoil_on_gpu(const mask::OffsetsCheck& check, const Results& results, Stream stream) {
  spoil(Checking<mask::OffsetsCheck>{check, late_error_slot()}, results, stream);
}

void spoil_on_gpu(const int* verdict, const Results& results, Stream stream) {
  spoil(Checked{verdict}, results, stream);
}

}  // namespace tilesieve::attn
