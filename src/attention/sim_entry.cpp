#include "attention/provider.hpp"

const tilesieve::attn::Provider* tilesieve_sim_provider() {
  return &tilesieve::attn::kernel_provider();
}
