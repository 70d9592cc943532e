// Products and the quantizer on the CPU.
#pragma once

#include "gemm/problem.hpp"

namespace tilesieve::gemm::cpu {

// The piece of the output that one task computes. It changes no result.
struct Blocking {
  int tokens;
  int channels;
};

// A blocking's sides are multiples of these, the block of sums that stays in registers.
inline constexpr int kRegisterTokens = 4;
inline constexpr int kRegisterChannels = 16;

void multiply(const Problem& problem, Blocking blocking);
void quantize(const Quantization& quantization);

}  // namespace tilesieve::gemm::cpu
