// A back end's kernels, as the host calls them. The GPU's build and the simulator's each have a
// set.
#pragma once

#include "gemm/problem.hpp"
#include "gemm/schedule/variant.hpp"

namespace tilesieve::gemm {

// Operands are read in aligned chunks of this many bytes.
inline constexpr int kChunkBytes = 16;

// Makes rows that a product can read: `to` is dense, and its rows end in zeros.
struct RowCopy {
  Matrix from;
  Matrix to;
  int batch;
  int rows;
  int columns;
};

struct Kernels {
  // `variant` is an index into the back end's kVariants. The operands are readable, and K is not 0.
  // A grouped product has room for its bands.
  void (*multiply)(const Problem& problem, int variant, const Schedule& schedule, Stream stream);
  void (*copy_rows)(const RowCopy& copy, Stream stream);
  void (*quantize)(const Quantization& quantization, Stream stream);
};

namespace sm80 {
const Kernels& kernels();
}  // namespace sm80

namespace sm90 {
const Kernels& kernels();
}  // namespace sm90

}  // namespace tilesieve::gemm

// The simulator's `kernels()`, as its library exports them.
extern "C" TILESIEVE_API const tilesieve::gemm::Kernels* tilesieve_sim_fp8_sm80();
extern "C" TILESIEVE_API const tilesieve::gemm::Kernels* tilesieve_sim_fp8_sm90();
