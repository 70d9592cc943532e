#include "hw/check_values.cuh"
#include "hw/for_each.cuh"
#include "mask/offsets_check.hpp"
#include "mask/tree_check.hpp"

namespace tilesieve::mask {
namespace {

template <class Check>
struct Judge {
  struct Params {
    Check check;
    LateErrorSlot* slot;
    int* verdict;
  };
  using SharedMemory = hw::CheckVotes;
  static constexpr int kThreads = hw::kCheckThreads;
  static constexpr const char* kName = "mask_check_values";

  static TS_DEVICE void run(const Params& params, SharedMemory& votes) {
    const bool bad = hw::find_and_report(params.check, params.slot, votes);
    if (hw::thread_index() == 0) hw::store_global(params.verdict, int{bad});
  }
};

struct JoinVerdicts {
  static constexpr const char* kName = "mask_join_verdicts";
  const int* a;
  const int* b;
  int* either;

  TS_DEVICE void operator()(std::int64_t /*index*/) const {
    const auto of = [](const int* verdict) { return verdict ? hw::load_global(verdict) : 0; };
    hw::store_global(either, of(a) | of(b));
  }
};

}  // namespace

void judge_on_gpu(const OffsetsCheck& check, int* verdict, Stream stream) {
  hw::launch<Judge<OffsetsCheck>>(1, {check, late_error_slot(), verdict}, stream);
}

void judge_on_gpu(const TreeCheck& check, int* verdict, Stream stream) {
  hw::launch<Judge<TreeCheck>>(1, {check, late_error_slot(), verdict}, stream);
}

void join_verdicts_on_gpu(const int* a, const int* b, int* either, Stream stream) {
  hw::for_each(1, JoinVerdicts{a, b, either}, stream);
}

}  // namespace tilesieve::mask
