// Everything that runs on behalf of one back end.
#pragma once

#include "attention/problem.hpp"
#include "attention/transfer.hpp"
#include "mask/routines.hpp"

namespace tilesieve::attn {

struct Provider {
  const Engine& engine;
  const mask::Routines& masks;
  decltype(&transfer_on_gpu) transfer;
};

// `backend` is one that choose_backend returned.
const Provider& provider_of(Backend backend);

// The kernels of the library that this is compiled into: the GPU's, or the simulator's.
inline const Provider& kernel_provider() {
  static const Provider provider{sm90_engine(), mask::kernel_routines(), transfer_on_gpu};
  return provider;
}

}  // namespace tilesieve::attn

// The simulator's way in.
extern "C" TILESIEVE_API const tilesieve::attn::Provider* tilesieve_sim_provider();
