// What the checks run: variants of kernels, each on a few small cases.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "hw/sim/session.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::lab {

// A case's global memory. Kernels may reach nothing else.
class Tensors {
 public:
  explicit Tensors(hw::sim::Session& session) : session_(session) {}

  // Zeroed, for the case to fill. Kernels may only read it.
  template <class T>
  T* input(const std::string& name, std::size_t count) {
    return static_cast<T*>(allocate(name, count * sizeof(T), Use::kInput));
  }

  // An input of bf16, fp16 or fp32.
  void* gaussian(const std::string& name, DType dtype, std::size_t count);

  // Kernels must write every byte.
  void* output(const std::string& name, std::size_t bytes) {
    return allocate(name, bytes, Use::kOutput);
  }

  // Kernels must write what they read.
  void* scratch(const std::string& name, std::size_t bytes) {
    return allocate(name, bytes, Use::kScratch);
  }

  // A hash of the outputs. Throws a Fault if part of one was never written.
  [[nodiscard]] std::uint64_t digest() const;

 private:
  enum class Use : std::uint8_t { kInput, kOutput, kScratch };

  struct alignas(256) Line {
    std::byte bytes[256];
  };

  struct Allocation {
    std::vector<Line> lines;
    std::size_t bytes;
    Use use;
  };

  void* allocate(const std::string& name, std::size_t bytes, Use use);

  hw::sim::Session& session_;
  std::vector<Allocation> allocations_;
};

struct CheckCase {
  std::string name;
  std::function<void(Tensors&)> launch;
};

struct KernelUnderTest {
  std::string name;              // the kernel, then its variant: "forward/bf16/128"
  std::vector<CheckCase> cases;  // the quickest first
  bool distinct = true;          // false if an earlier variant synchronises in the same way
  bool repeatable = true;        // its bits depend on neither the schedule nor the SM count

  [[nodiscard]] std::string kernel() const { return name.substr(0, name.find('/')); }
};

// Adds a kernel's variants to `check`, `banks` and the mutation test, from a variable at namespace
// scope in the simulator's library.
struct RegisterKernels {
  explicit RegisterKernels(std::vector<KernelUnderTest> (*make)()) noexcept;

  std::vector<KernelUnderTest> (*make)();
  const RegisterKernels* previous;
};

const std::vector<KernelUnderTest>& kernels_under_test();

// The seed picks the schedule, the SM count and how many blocks are resident.
hw::sim::Options options_for_seed(std::uint64_t seed);

// Returns the outputs' digest. Throws the first Fault.
std::uint64_t run_case(const CheckCase& which, hw::sim::Session& session);

}  // namespace tilesieve::lab
