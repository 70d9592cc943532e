// Stacks that take turns on one host thread.
#pragma once

#include <cstddef>
#include <cstdint>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace tilesieve::hw::sim {

class Fiber {
 public:
  // The host thread's own stack, or a fiber that `start` will set up.
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // A suspended fiber is dropped without unwinding: kernels own nothing.
  ~Fiber();

  // `entry` runs at the first switch to this fiber, and never returns.
  void start(void (*entry)());

  // Called on the running fiber. On x86-64 it makes no system call.
  void switch_to(Fiber& next);

  [[nodiscard]] bool has_on_stack(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(stack_) <
           kStackBytes;
  }

  static constexpr std::size_t kStackBytes = std::size_t{256} * 1024;

 private:
  std::byte* stack_ = nullptr;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace tilesieve::hw::sim
