#include "attention/api/backend_ops.hpp"

const tilesieve::attn::BackendOps* tilesieve_sim_ops(tilesieve::Backend backend) {
  return &tilesieve::attn::kernel_ops(backend);
}
