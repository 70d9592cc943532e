#include "attention/transfer.hpp"

namespace tilesieve::attn {

void transfer_on_cpu(const Transfer& transfer, Stream /*ignored*/) {
  const std::int64_t pieces = transfer.piece_count();
#pragma omp parallel for if (pieces > 1024)
  for (std::int64_t piece = 0; piece < pieces; ++piece) {
    transfer.copy_piece(piece, 0, 1, [](auto* address, auto value) { *address = value; });
  }
}

}  // namespace tilesieve::attn
