#include "trace/recording.hpp"

#include <cstddef>
#include <memory>

#include "core/buffer.hpp"
#include "core/dynamic_library.hpp"
#include "core/cuda.hpp"
#include "core/device.hpp"
#include "trace/kernels.hpp"

namespace tilesieve::trace {
namespace {

constexpr std::size_t kSlotBytes = hw::StampTarget::kWarps * sizeof(hw::WarpStamps);

const Kernels& traced_kernels() {
  static const DynamicLibrary library("libtilesieve_trace.so", "the kernels with stamps");
  using Export = decltype(&tilesieve_traced_kernels);
  return *reinterpret_cast<Export>(library.symbol("tilesieve_traced_kernels"))();
}

class InUse {
 public:
  InUse(const Kernels& kernels, hw::StampTarget target) {
    kernels.aim(target);
    in_use = &kernels;
  }
  InUse(const InUse&) = delete;
  InUse& operator=(const InUse&) = delete;
  ~InUse() { in_use = nullptr; }
};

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

  const InUse traced(traced_kernels(), {static_cast<hw::WarpStamps*>(slots), block});
  for (int call = 1; call < calls; ++call) work();
  check_cuda(cudaMemsetAsync(slots, 0, kSlotBytes), "clearing the stamps");
  work();
  std::vector<hw::WarpStamps> warps(hw::StampTarget::kWarps);
  check_cuda(cudaMemcpy(warps.data(), slots, kSlotBytes, cudaMemcpyDeviceToHost),
             "reading the stamps");
  return warps;
}

}  // namespace tilesieve::trace
