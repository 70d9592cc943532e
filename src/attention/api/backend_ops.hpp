// Everything that runs on behalf of one back end.
#pragma once

#include "attention/problem.hpp"
#include "attention/serving/problem.hpp"
#include "attention/transfer.hpp"
#include "mask/routines.hpp"

namespace tilesieve::attn {

struct BackendOps {
  const Engine& engine;
  const mask::Routines& masks;
  decltype(&transfer_on_gpu) transfer;
  const ServingOps& serving;
};

// `backend` is one that choose_backend returned.
const BackendOps& ops_of(Backend backend);

// The kernels of the library that this is compiled into: the GPU's, or the simulator's.
// `backend` is kSm90 or kSm80.
inline const BackendOps& kernel_ops(Backend backend) {
  static const BackendOps sm90{sm90_engine(), mask::kernel_routines(), transfer_on_gpu,
                               sm90_serving()};
  static const BackendOps sm80{sm80_engine(), mask::kernel_routines(), transfer_on_gpu,
                               sm80_serving()};
  return backend == Backend::kSm90 ? sm90 : sm80;
}

}  // namespace tilesieve::attn

// The simulator's way in.
extern "C" TILESIEVE_API const tilesieve::attn::BackendOps* tilesieve_sim_ops(
    tilesieve::Backend backend);
