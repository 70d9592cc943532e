#include "core/buffer.hpp"

#include <cstring>
#include <new>
#include <utility>

#include "core/device.hpp"
#include "core/errors.hpp"

namespace tilesieve {
namespace {

class HostBuffer final : public Buffer {
 public:
  explicit HostBuffer(std::size_t bytes)
      : Buffer(::operator new(bytes, std::align_val_t{kAlignment}, std::nothrow)) {
    if (data() == nullptr) fail_runtime("out of memory: could not allocate ", bytes, " bytes");
  }
  ~HostBuffer() override { ::operator delete(data(), std::align_val_t{kAlignment}); }
};

}  // namespace

Queue Queue::of(Device device, [[maybe_unused]] Stream stream) {
  if constexpr (kHasCuda) {
    if (is_gpu(device)) return gpu::describe_queue(device, stream);
  }
  return {device};
}

std::shared_ptr<Buffer> Buffer::allocate(std::size_t bytes, [[maybe_unused]] const Queue& queue) {
  if constexpr (kHasCuda) {
    if (is_gpu(queue.device)) return gpu::allocate(bytes, queue);
  }
  return std::make_shared<HostBuffer>(bytes);
}

Buffer::Use::Use(std::shared_ptr<Buffer> buffer, Access access, const Queue& queue)
    : buffer_(std::move(buffer)), access_(access), queue_(queue) {
  buffer_->before(access, queue);
}

void copy_bytes(void* to, const void* from, std::size_t bytes,
                [[maybe_unused]] const Queue& queue) {
  if (bytes == 0) return;
  if constexpr (kHasCuda) {
    if (is_gpu(queue.device)) return gpu::copy_bytes(to, from, bytes, queue.stream);
  }
  std::memcpy(to, from, bytes);
}

std::size_t gpu_bytes_held() {
  if constexpr (kHasCuda) return gpu::bytes_held();
  return 0;
}

}  // namespace tilesieve
