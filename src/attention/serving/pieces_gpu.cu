#include "attention/serving/bad_values.hpp"
#include "attention/serving/pieces.hpp"
#include "hw/check_values.cuh"
#include "hw/for_each.cuh"
#include "hw/warp_team.cuh"

namespace tilesieve::attn {
namespace {

// Each block checks all the slots, which spares a decoding step a second launch.
struct AppendKernel {
  using Params = AppendProblem;
  using SharedMemory = hw::CheckVotes;
  static constexpr int kThreads = hw::kCheckThreads;
  static constexpr const char* kName = "append_kv";

  static TS_DEVICE void run(const Params& problem, SharedMemory& votes) {
    const bool spoiled = hw::find_and_report(AppendCheck{problem}, problem.complaints.slot, votes);
    for (std::int64_t index = hw::block_index() * kThreads + hw::thread_index();
         index < piece_count(problem); index += hw::block_count() * kThreads) {
      append_piece<hw::WarpTeam>(problem, index, spoiled);
    }
  }
};

struct MergePiece {
  static constexpr const char* kName = "merge_results";
  MergeProblem problem;

  TS_DEVICE void operator()(std::int64_t index) const { merge_piece<hw::WarpTeam>(problem, index); }
};

}  // namespace

void append_on_gpu(const AppendProblem& problem, Stream stream) {
  const std::int64_t blocks = ceil_div<std::int64_t>(piece_count(problem), AppendKernel::kThreads);
  hw::launch<AppendKernel>(
      static_cast<int>(min_of<std::int64_t>(blocks, hw::multiprocessor_count())), problem, stream);
}

void merge_on_gpu(const MergeProblem& problem, Stream stream) {
  hw::for_each(piece_count(problem), MergePiece{problem}, stream);
}

}  // namespace tilesieve::attn
