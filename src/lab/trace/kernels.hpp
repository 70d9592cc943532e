// What libtilesieve_trace holds: the Hopper kernels, built with their clock stamps.
#pragma once

#include "attention/problem.hpp"
#include "gemm/common/kernels.hpp"
#include "hw/stages.hpp"

namespace tilesieve::trace {

struct Kernels {
  const attn::Engine& attention;
  const gemm::Kernels& products;
  // Says where this thread's launches leave their stamps. They must have a place.
  void (*aim)(hw::StampTarget target);
};

}  // namespace tilesieve::trace

extern "C" TILESIEVE_API const tilesieve::trace::Kernels* tilesieve_traced_kernels();
