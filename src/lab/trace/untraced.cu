// Stands in for the kernels that have no build with stamps.
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {
namespace {

[[noreturn]] void refuse() {
  fail_value("the kernels with stamps take no score modifiers, and head dims up to ",
             kMostUsualChannels);
}

}  // namespace

void run_modified_forward(const ForwardProblem&, const mask::Plan&, void*, Stream) { refuse(); }
void run_modified_backward(const BackwardProblem&, const mask::Plan&, void*, Stream) { refuse(); }
void run_wide_backward(const BackwardProblem&, const mask::Plan&, void*, Stream) { refuse(); }

}  // namespace tilesieve::attn::sm90
