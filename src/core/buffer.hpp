// Memory that the library owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "tilesieve/tensor.hpp"

namespace tilesieve {

// Where work is enqueued. On the CPU, it is done at once.
struct Queue {
  Device device;
  Stream stream = nullptr;
  std::uint64_t id = 0;       // unlike the handle, never reused by a later stream
  std::uint64_t capture = 0;  // names the graph capture in progress, if any

  // `device` is the current one.
  static Queue of(Device device, Stream stream);
};

enum class Access : std::uint8_t { kRead, kWrite };

// 256-byte aligned and not initialised. On a GPU, uses are ordered across streams, and the memory
// outlives the buffer until the work and the graphs that use it are gone. Safe from any thread.
class Buffer {
 public:
  static constexpr std::size_t kAlignment = 256;

  // Never waits for the GPU, and is allowed during a capture.
  static std::shared_ptr<Buffer> allocate(std::size_t bytes, const Queue& queue);

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  [[nodiscard]] void* data() const { return data_; }

  // Brackets the enqueueing of work that touches a buffer.
  class Use {
   public:
    Use(std::shared_ptr<Buffer> buffer, Access access, const Queue& queue);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { buffer_->after(access_, queue_); }

   private:
    std::shared_ptr<Buffer> buffer_;
    Access access_;
    Queue queue_;
  };

 protected:
  explicit Buffer(void* data) : data_(data) {}

 private:
  virtual void before(Access /*access*/, const Queue& /*queue*/) {}
  virtual void after(Access /*access*/, const Queue& /*queue*/) noexcept {}

  void* data_;
};

// Either address may be on the host or on the queue's device. Host memory that is not pinned is
// free to change, or holds the result, when the call returns.
void copy_bytes(void* to, const void* from, std::size_t bytes, const Queue& queue);

// The bytes that buffers on all GPUs take now, those that wait to be freed included.
std::size_t gpu_bytes_held();

// Memory from the allocator that the caller has set; null if there is none, or it declines.
std::shared_ptr<void> borrow(std::size_t bytes, const Queue& queue);

// The GPU's side of the above, in a build with CUDA.
namespace gpu {
Queue describe_queue(Device device, Stream stream);
std::shared_ptr<Buffer> allocate(std::size_t bytes, const Queue& queue);
void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream);
std::size_t bytes_held();
}  // namespace gpu

}  // namespace tilesieve
