// A device as the tuner uses it: memory of its own, and a stopwatch.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "tilesieve/tensor.hpp"

namespace tilesieve::tune {

class Bench {
 public:
  // `device` is the current one.
  static std::unique_ptr<Bench> on(Device device);

  virtual ~Bench() = default;

  // Freed with the bench.
  virtual std::byte* allocate(std::size_t bytes) = 0;
  // Either address may be on the host. Both wait for earlier work.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, int byte, std::size_t bytes) = 0;

  [[nodiscard]] virtual Stream stream() const = 0;

  // How many bytes of weights to take turns with, so that none are found in a cache.
  [[nodiscard]] virtual std::size_t rotation_bytes() const = 0;

  // Each call of the result runs what `enqueue` puts on the stream, without the host's gaps
  // between launches, and returns the microseconds that it took.
  virtual std::function<double()> stopwatch(std::function<void()> enqueue) = 0;
};

// In a build with CUDA.
std::unique_ptr<Bench> gpu_bench(Device device);

}  // namespace tilesieve::tune
