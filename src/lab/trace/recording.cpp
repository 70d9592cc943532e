#include "lab/trace/recording.hpp"

#include <cstddef>
#include <memory>

#include "core/buffer.hpp"
#include "core/cuda.hpp"
#include "core/device.hpp"
#include "core/dynamic_library.hpp"
#include "core/override.hpp"
#include "lab/trace/kernels.hpp"

namespace tilesieve::trace {
namespace {

constexpr std::size_t kSlotBytes = hw::StampTarget::kWarps * sizeof(hw::WarpStamps);

const Kernels& traced_kernels() {
  static const DynamicLibrary library("libtilesieve_trace.so", "the kernels with stamps");
  using Export = decltype(&tilesieve_traced_kernels);
  return *reinterpret_cast<Export>(library.symbol("tilesieve_traced_kernels"))();
}

}  // namespace

std::vector<hw::WarpStamps> record(Device device, unsigned block, int calls,
                                   const std::function<void()>& work) {
  const DeviceGuard guard(device);
  const Queue queue = Queue::of(device, nullptr);
  constexpr std::size_t kBytes = hw::StampTarget::kSlots * kSlotBytes;
  std::size_t room = kBytes + sizeof(hw::WarpStamps);
  const auto buffer = Buffer::allocate(room, queue);
  const Buffer::Use use(buffer, Access::kWrite, queue);
  void* slots = buffer->data();
  std::align(sizeof(hw::WarpStamps), kBytes, slots, room);

  const Kernels& traced = traced_kernels();
  traced.aim({static_cast<hw::WarpStamps*>(slots), block});
  const Override<attn::Engine> attention(traced.attention);
  const Override<gemm::Kernels> products(traced.products);
  for (int call = 1; call < calls; ++call) work();
  check_cuda(cudaMemsetAsync(slots, 0, kSlotBytes), "clearing the stamps");
  work();
  std::vector<hw::WarpStamps> warps(hw::StampTarget::kWarps);
  check_cuda(cudaMemcpy(warps.data(), slots, kSlotBytes, cudaMemcpyDeviceToHost),
             "reading the stamps");
  return warps;
}

}  // namespace tilesieve::trace
