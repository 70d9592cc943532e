// Memory for tests, on any device. It starts as NaN, and so do the gaps in it and its surroundings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "tilesieve/tensor.hpp"

namespace tilesieve::test {

class Guarded {
 public:
  // `gap` unused elements follow each run of the last axis.
  Guarded(DType dtype, const std::vector<std::int64_t>& shape, Device device, int gap = 0);

  static Guarded of_ints(const std::vector<std::int32_t>& values,
                         const std::vector<std::int64_t>& shape, Device device);
  static Guarded of_bytes(std::size_t count, Device device);

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] Workspace workspace() const;

  // What was last written or read, in host memory.
  [[nodiscard]] TensorView host_view() const;

  // Values are in row-major order. Reading fails the test if a byte outside the tensor changed.
  void write(const std::vector<float>& values);
  std::vector<float> read();
  std::vector<std::byte> read_bytes();

  void write_gaussian(std::uint64_t seed, float deviation = 1);

 private:
  void write_bytes(const void* dense);
  [[nodiscard]] std::int64_t count() const;

  TensorView view_;
  std::size_t run_count_ = 1;
  std::size_t run_bytes_;
  std::size_t run_pitch_;
  std::size_t total_bytes_;
  std::shared_ptr<std::byte> host_;
  std::shared_ptr<std::byte> device_;  // the same memory, on the CPU
};

}  // namespace tilesieve::test
