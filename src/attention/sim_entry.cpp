#include "attention/provider.hpp"

const tilesieve::attn::Provider* tilesieve_sim_provider(tilesieve::Backend backend) {
  return &tilesieve::attn::kernel_provider(backend);
}
