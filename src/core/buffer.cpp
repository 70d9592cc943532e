#include "core/buffer.hpp"

#include <cstring>
#include <mutex>
#include <new>
#include <string>
#include <utility>

#include "core/device.hpp"
#include "tilesieve/allocator.hpp"

namespace tilesieve {
namespace {

class HostBuffer final : public Buffer {
 public:
  explicit HostBuffer(std::size_t bytes)
      : Buffer(::operator new(bytes, std::align_val_t{kAlignment}, std::nothrow)) {
    if (data() == nullptr) {
      throw OutOfMemory("out of memory: could not allocate " + std::to_string(bytes) + " bytes");
    }
  }
  ~HostBuffer() override { ::operator delete(data(), std::align_val_t{kAlignment}); }
};

// Never destroyed: a thread may still build masks during exit.
struct ChosenAllocator {
  std::mutex mutex;
  Allocator allocator;

  static ChosenAllocator& get() {
    static auto& chosen = *new ChosenAllocator;
    return chosen;
  }
};

}  // namespace

std::shared_ptr<void> borrow(std::size_t bytes, const Queue& queue) {
  ChosenAllocator& chosen = ChosenAllocator::get();
  std::unique_lock lock(chosen.mutex);
  const Allocator allocator = chosen.allocator;
  lock.unlock();
  return allocator ? allocator(bytes, queue.device, queue.stream) : nullptr;
}

void set_allocator(Allocator allocator) {
  ChosenAllocator& chosen = ChosenAllocator::get();
  const std::scoped_lock lock(chosen.mutex);
  chosen.allocator.swap(allocator);
}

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
