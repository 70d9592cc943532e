// The kernels' host functions. The GPU's build and the simulator's each have a set.
#pragma once

#include "gemm/problem.hpp"
#include "gemm/sm90/variant.hpp"

namespace tilesieve::gemm::sm90 {

// Makes rows that TMA can read: `to` is dense, and its rows end in zeros.
struct RowCopy {
  Matrix from;
  Matrix to;
  int batch;
  int rows;
  int columns;
};

struct Kernels {
  // `variant` is an index into kVariants. TMA can read the operands, and K is not 0.
  void (*multiply)(const Problem& problem, int variant, const Schedule& schedule, Stream stream);
  void (*copy_rows)(const RowCopy& copy, Stream stream);
  void (*quantize)(const Quantization& quantization, Stream stream);
};

const Kernels& kernels();

// Each summation's variants are a translation unit, so that they compile side by side.
template <Summation kSummation>
void launch_product(const Problem& problem, int variant, const Schedule& schedule, Stream stream);

}  // namespace tilesieve::gemm::sm90

// The simulator's `kernels()`, as its library exports it.
extern "C" TILESIEVE_API const tilesieve::gemm::sm90::Kernels* tilesieve_sim_fp8_kernels();
