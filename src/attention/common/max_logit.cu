#include <cstdint>

#include "attention/common/block_reduce.cuh"
#include "attention/common/modified_rows.cuh"

namespace tilesieve::attn {
namespace {

// One block a head.
struct MaxLogitKernel {
  struct Params {
    const float* row_maxima;
    float* max_logit;
    Extents size;
  };
  using SharedMemory = BlockReduction<32>;
  static constexpr int kThreads = SharedMemory::kThreads;
  static constexpr const char* kName = "attention_max_logit";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const Extents& size = params.size;
    const int head = hw::block_index();
    const std::int64_t batch_stride = std::int64_t{size.heads} * size.q_len;
    float largest = -kInfinity;
    for (int row = hw::thread_index(); row < size.q_len; row += kThreads) {
      const float* const first = params.row_maxima + (std::int64_t{head} * size.q_len + row);
      for (int batch = 0; batch < size.batch; ++batch)
        largest = hw::max(largest, hw::load_global(first + batch * batch_stride));
    }
    shared.store(params.max_logit + head, largest, [](float a, float b) { return hw::max(a, b); });
  }
};

}  // namespace

void launch_max_logit(const ForwardProblem& problem, Stream stream) {
  if (problem.max_logit == nullptr) return;
  hw::launch<MaxLogitKernel>(problem.size.heads,
                             {problem.row_maxima, problem.max_logit, problem.size}, stream);
}

}  // namespace tilesieve::attn
