#include "attention/serving/problem.hpp"
#include "core/errors.hpp"

namespace tilesieve::attn {

const ServingOps& sm80_serving() {
  static constexpr ServingOps kOps{[](const PagedProblem&) -> std::size_t {
                                     fail_value("backend 'sm80' has no paged_attention; 'cpu' has");
                                   },
                                   nullptr, append_on_gpu, merge_on_gpu};
  return kOps;
}

}  // namespace tilesieve::attn
