#include "attention/transfer.hpp"
#include "hw/for_each.cuh"

namespace tilesieve::attn {
namespace {

// A warp takes a piece.
struct TransferLane {
  static constexpr const char* kName = "attention_transfer";
  Transfer transfer;

  TS_DEVICE void operator()(std::int64_t index) const {
    transfer.copy_piece(index / hw::kWarpSize, static_cast<int>(index % hw::kWarpSize),
                        hw::kWarpSize, Store{});
  }

  struct Store {
    template <class Element>
    TS_DEVICE void operator()(Element* address, Element value) const {
      hw::store_global(address, value);
    }
  };
};

}  // namespace

void transfer_on_gpu(const Transfer& transfer, Stream stream) {
  hw::for_each(transfer.piece_count() * hw::kWarpSize, TransferLane{transfer}, stream);
}

}  // namespace tilesieve::attn
