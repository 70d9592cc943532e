// Work is timed as a CUDA graph, on a stream that nothing else uses.
#include <memory>
#include <type_traits>
#include <vector>

#include "core/cuda.hpp"
#include "core/device.hpp"
#include "tune/bench.hpp"

namespace tilesieve::tune {
namespace {

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

Owned<cudaEvent_t> new_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreate(&event), "creating an event");
  return {event, cudaEventDestroy};
}

Owned<cudaStream_t> new_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

class GpuBench final : public Bench {
 public:
  explicit GpuBench(Device device) : l2_bytes_(gpu_info(device).l2_bytes) {
    // Work that other streams have queued would spoil the times. Freeing memory waits for it, and
    // unlike cudaDeviceSynchronize may do so while another thread captures a graph.
    GpuBench::allocate(1);
    memory_.clear();
  }

  std::byte* allocate(std::size_t bytes) override {
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes), "allocating GPU memory for tuning");
    memory_.emplace_back(data, cudaFree);
    return static_cast<std::byte*>(data);
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copying");
    check_cuda(cudaStreamSynchronize(stream()), "tuning");
  }

  void fill(void* to, int byte, std::size_t bytes) override {
    check_cuda(cudaMemsetAsync(to, byte, bytes, stream()), "filling memory");
  }

  [[nodiscard]] Stream stream() const override { return stream_.get(); }
  [[nodiscard]] std::size_t rotation_bytes() const override { return 5 * l2_bytes_; }

  // The first replay warms up, and keeps the GPU busy while the host enqueues the second.
  std::function<double()> stopwatch(std::function<void()> enqueue) override {
    return [this, graph = capture(enqueue)] {
      check_cuda(cudaGraphLaunch(graph.get(), stream()), "replaying a graph");
      check_cuda(cudaEventRecord(start_.get(), stream()), "recording an event");
      check_cuda(cudaGraphLaunch(graph.get(), stream()), "replaying a graph");
      check_cuda(cudaEventRecord(end_.get(), stream()), "recording an event");
      check_cuda(cudaEventSynchronize(end_.get()), "tuning");
      float milliseconds = 0;
      check_cuda(cudaEventElapsedTime(&milliseconds, start_.get(), end_.get()), "reading a time");
      return milliseconds * 1e3;
    };
  }

 private:
  [[nodiscard]] Owned<cudaGraphExec_t> capture(const std::function<void()>& enqueue) const {
    check_cuda(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "capturing");
    cudaGraph_t graph = nullptr;
    try {
      enqueue();
    } catch (...) {
      if (cudaStreamEndCapture(stream(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check_cuda(cudaStreamEndCapture(stream(), &graph), "capturing");
    const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, graph, 0), "instantiating a graph");
    return {executable, cudaGraphExecDestroy};
  }

  const RelaxedCapture relaxed_;  // another thread may be capturing a graph of its own
  std::size_t l2_bytes_;
  Owned<cudaStream_t> stream_ = new_stream();
  Owned<cudaEvent_t> start_ = new_event();
  Owned<cudaEvent_t> end_ = new_event();
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace

std::unique_ptr<Bench> gpu_bench(Device device) { return std::make_unique<GpuBench>(device); }

}  // namespace tilesieve::tune
