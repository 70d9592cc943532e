#include "attention/serving/problem.hpp"
#include "core/errors.hpp"

namespace tilesieve::attn {

const ServingOps& sm90_serving() {
  static constexpr ServingOps kOps{[](const PagedProblem&) -> std::size_t {
                                     fail_value("backend 'sm90' has no paged_attention; 'cpu' has");
                                   },
                                   nullptr, append_on_gpu, merge_on_gpu};
  return kOps;
}

}  // namespace tilesieve::attn
