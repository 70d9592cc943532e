// A buffer remembers the last use on each stream by an event. Its destructor makes no CUDA call,
// since it may run during a capture, in the driver's own thread or at exit: it retires the memory,
// and a later allocation frees it, once that is safe in the allocating stream's order. Memory that
// was borrowed from the caller's allocator goes back at once if only its own stream has used it.
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "core/buffer.hpp"
#include "core/cuda.hpp"

namespace tilesieve::gpu {
namespace {

// The last access of one kind on one queue.
struct Mark {
  Queue queue;
  Access access;
  cudaEvent_t event;

  [[nodiscard]] bool is_on(const Queue& other) const {
    return queue.id == other.id && queue.capture == other.capture;
  }
  // Only for a mark made outside any capture.
  [[nodiscard]] bool has_passed() const {
    const RelaxedCapture relaxed;
    if (cudaEventQuery(event) == cudaSuccess) return true;
    cudaGetLastError();  // "not ready" is no error for the next launch to report
    return false;
  }
};

template <class Predicate>
void drop_marks(std::vector<Mark>& marks, Predicate should_drop) {
  std::erase_if(marks, [&](const Mark& mark) {
    if (!should_drop(mark)) return false;
    cudaEventDestroy(mark.event);
    return true;
  });
}

bool are_all_on(const std::vector<Mark>& marks, const Queue& queue) {
  return std::ranges::all_of(marks, [&](const Mark& mark) { return mark.is_on(queue); });
}

std::atomic<std::size_t> held_bytes = 0;

struct Block {
  void* data;
  std::size_t bytes;
  Queue queue;                     // that it was allocated on
  std::shared_ptr<void> borrowed;  // null for the library's own memory
};

class Heap {
 public:
  // Never destroyed: graphs may release buffers during exit.
  static Heap& of(Device device) {
    static auto& mutex = *new std::mutex;
    static auto& heaps = *new std::map<int, Heap>;
    const std::scoped_lock lock(mutex);
    return heaps[device.index];
  }

  Block allocate(std::size_t bytes, const Queue& queue) {
    const RelaxedCapture relaxed;
    Block block{nullptr, bytes, queue, nullptr};
    if (queue.capture != 0) {
      // A stream-ordered allocation would belong to the graph, and exist only while it runs.
      check_cuda(cudaMalloc(&block.data, bytes), "allocating GPU memory");
    } else {
      free_retired(queue);
      block.borrowed = borrow(bytes, queue);
      block.data = block.borrowed ? block.borrowed.get() : take_from_pool(bytes, queue);
    }
    held_bytes += bytes;
    return block;
  }

  // A block without data leaves only its events to be destroyed.
  void retire(Block block, std::vector<Mark> marks) {
    const std::scoped_lock lock(mutex_);
    retired_.push_back({std::move(block), std::move(marks)});
  }

 private:
  struct Retired {
    Block block;
    std::vector<Mark> marks;
  };

  void* take_from_pool(std::size_t bytes, const Queue& queue) {
    std::call_once(pool_made_, [&] { make_pool(queue.device); });
    void* data = nullptr;
    check_cuda(cudaMallocFromPoolAsync(&data, bytes, pool_, queue.stream), "allocating GPU memory");
    return data;
  }

  void make_pool(Device device) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device.index;
    check_cuda(cudaMemPoolCreate(&pool_, &properties), "creating a memory pool");
    // By default, every synchronisation would hand all free memory back to the driver.
    std::uint64_t kept_bytes = 128 << 20;
    check_cuda(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
               "configuring a memory pool");
  }

  void free_retired(const Queue& queue) {
    std::vector<Retired> candidates;
    {
      // Not held over CUDA calls: the driver's thread takes it to retire a graph's buffers.
      const std::scoped_lock lock(mutex_);
      candidates.swap(retired_);
    }
    for (auto& [block, marks] : candidates) {
      const Queue& freeing = block.borrowed ? block.queue : queue;
      const bool has_data = block.data != nullptr;
      drop_marks(marks, [&](const Mark& mark) {
        return !has_data || mark.queue.capture != 0 || mark.has_passed();
      });
      if (!are_all_on(marks, freeing)) {
        retire(std::move(block), std::move(marks));
      } else if (has_data) {
        drop_marks(marks, [](const Mark&) { return true; });
        held_bytes -= block.bytes;
        if (!block.borrowed) {
          check_cuda(cudaFreeAsync(block.data, queue.stream), "freeing GPU memory");
        }
      }
    }
  }

  std::once_flag pool_made_;
  cudaMemPool_t pool_ = nullptr;
  std::mutex mutex_;
  std::vector<Retired> retired_;
};

class GpuBuffer final : public Buffer, public std::enable_shared_from_this<GpuBuffer> {
 public:
  GpuBuffer(Heap& heap, Block block) : Buffer(block.data), heap_(heap), block_(std::move(block)) {}
  ~GpuBuffer() override {
    // A graph's buffer may be ending in the driver's thread, where the allocator must not run.
    if (block_.borrowed && last_capture_ == 0 && are_all_on(marks_, block_.queue)) {
      held_bytes -= block_.bytes;
      block_ = {};
    }
    heap_.retire(std::move(block_), std::move(marks_));
  }

 private:
  static constexpr std::size_t kMarksBeforePruning = 16;

  void before(Access access, const Queue& queue) override {
    const std::scoped_lock lock(mutex_);
    if (queue.capture != 0 && queue.capture != last_capture_) keep_alive_in_graph(queue);
    for (const Mark& mark : marks_) {
      const bool conflicts = access == Access::kWrite || mark.access == Access::kWrite;
      if (conflicts && !mark.is_on(queue)) wait_for(mark, queue);
    }
  }

  void after(Access access, const Queue& queue) noexcept override {
    const std::scoped_lock lock(mutex_);
    // These calls fail only on a broken stream or device, which the caller's next one reports.
    Mark* mark = find_mark(access, queue);
    if (mark == nullptr) {
      if (marks_.size() >= kMarksBeforePruning) prune(queue);
      cudaEvent_t event = nullptr;
      if (cudaEventCreateWithFlags(&event, cudaEventDisableTiming) != cudaSuccess) return;
      mark = &marks_.emplace_back(Mark{queue, access, event});
    }
    cudaEventRecord(mark->event, queue.stream);
  }

  Mark* find_mark(Access access, const Queue& queue) {
    const auto found = std::ranges::find_if(
        marks_, [&](const Mark& mark) { return mark.access == access && mark.is_on(queue); });
    return found == marks_.end() ? nullptr : &*found;
  }

  void prune(const Queue& queue) {
    drop_marks(marks_, [&](const Mark& mark) {
      if (mark.queue.capture == 0) return mark.has_passed();
      return queue.capture != 0 && mark.queue.capture != queue.capture;
    });
  }

  // When a graph runs is up to its owner, so marks made in other captures order nothing.
  static void wait_for(const Mark& mark, const Queue& queue) {
    if (mark.queue.capture == queue.capture) {
      check_cuda(cudaStreamWaitEvent(queue.stream, mark.event), "ordering two streams");
    } else if (mark.queue.capture == 0) {
      // A graph cannot depend on work outside it. Captures usually start on an idle device.
      const RelaxedCapture relaxed;
      check_cuda(cudaEventSynchronize(mark.event), "finishing work from before a capture");
    }
  }

  void keep_alive_in_graph(const Queue& queue) {
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamGetCaptureInfo(queue.stream, &status, nullptr, &graph),
               "finding the graph being captured");
    using Owner = std::shared_ptr<GpuBuffer>;
    auto owner = std::make_unique<Owner>(shared_from_this());
    cudaUserObject_t object = nullptr;
    const auto release = [](void* held) { delete static_cast<Owner*>(held); };
    check_cuda(
        cudaUserObjectCreate(&object, owner.get(), release, 1, cudaUserObjectNoDestructorSync),
        "tying memory to a graph");
    std::ignore = owner.release();
    check_cuda(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
               "tying memory to a graph");
    last_capture_ = queue.capture;
  }

  Heap& heap_;
  Block block_;
  std::mutex mutex_;
  std::vector<Mark> marks_;
  std::uint64_t last_capture_ = 0;
};

}  // namespace

Queue describe_queue(Device device, Stream stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "asking whether a stream is captured");
  if (status != cudaStreamCaptureStatusNone) {
    // Asking a capturing stream for its id would spoil the capture; within one, the handle serves.
    return {device, stream, reinterpret_cast<std::uintptr_t>(stream), id + 1};
  }
  check_cuda(cudaStreamGetId(stream, &id), "identifying a stream");
  return {device, stream, id, 0};
}

std::shared_ptr<Buffer> allocate(std::size_t bytes, const Queue& queue) {
  Heap& heap = Heap::of(queue.device);
  return std::make_shared<GpuBuffer>(heap, heap.allocate(std::max<std::size_t>(bytes, 1), queue));
}

std::size_t bytes_held() { return held_bytes; }

void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying memory");
}

}  // namespace tilesieve::gpu
