#include "tune/bench.hpp"

#include <chrono>
#include <cstring>
#include <vector>

#include "core/buffer.hpp"
#include "core/device.hpp"

namespace tilesieve::tune {
namespace {

class CpuBench final : public Bench {
 public:
  std::byte* allocate(std::size_t bytes) override {
    return static_cast<std::byte*>(buffers_.emplace_back(Buffer::allocate(bytes, {}))->data());
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void fill(void* to, int byte, std::size_t bytes) override { std::memset(to, byte, bytes); }

  [[nodiscard]] Stream stream() const override { return nullptr; }

  // Widening the weights takes far longer than reading them.
  [[nodiscard]] std::size_t rotation_bytes() const override { return 0; }

  std::function<double()> stopwatch(std::function<void()> enqueue) override {
    return [enqueue = std::move(enqueue)] {
      const auto start = std::chrono::steady_clock::now();
      enqueue();
      const auto elapsed = std::chrono::steady_clock::now() - start;
      return std::chrono::duration<double, std::micro>(elapsed).count();
    };
  }

 private:
  std::vector<std::shared_ptr<Buffer>> buffers_;
};

}  // namespace

std::unique_ptr<Bench> Bench::on([[maybe_unused]] Device device) {
  if constexpr (kHasCuda) {
    if (is_gpu(device)) return gpu_bench(device);
  }
  return std::make_unique<CpuBench>();
}

}  // namespace tilesieve::tune
