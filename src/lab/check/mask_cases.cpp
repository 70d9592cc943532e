// The kernels behind Mask's constructors. Only those that look for flags share any memory.
#include <vector>

#include "hw/sim/fault.hpp"
#include "lab/check/kernel_under_test.hpp"
#include "mask/intervals/fill.hpp"

namespace tilesieve::lab {
namespace {

mask::Integers runs_of(Tensors& tensors, const char* name, int run, int length) {
  int* values = tensors.input<int>(name, length);
  for (int token = 0; token < length; ++token) values[token] = token / run;
  return {.data = values, .key_stride = 1};
}

void fill_shared_prefix(Tensors& tensors, int length) {
  const mask::rule::SharedPrefix rule{runs_of(tensors, "ids", 700, length),
                                      runs_of(tensors, "part", 90, length)};
  void* table = tensors.output("the mask", length * sizeof(mask::HiddenRows));
  mask::fill_on_gpu(rule, {static_cast<mask::HiddenRows*>(table), 1, 1, length},
                    tensors.scratch("the notes", mask::fill_scratch_bytes(1, length)), nullptr);
}

const RegisterKernels kMasks([] {
  KernelUnderTest tested{.name = "masks"};
  for (const int length : {100, 2 * mask::kChunkTokens + 5}) {
    tested.cases.push_back({hw::sim::text(length, "-tokens"),
                            [length](Tensors& tensors) { fill_shared_prefix(tensors, length); }});
  }
  return std::vector{tested};
});

}  // namespace
}  // namespace tilesieve::lab
