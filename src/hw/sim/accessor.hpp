// Checks one instruction's accesses: against the bounds, against poison, and against every earlier
// access to the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "hw/sim/machine.hpp"

namespace tilesieve::hw::sim {

// Whether a proxy fence lies between an ordinary write and what `view` does next.
bool fenced_since(Machine& machine, Moment write, const View& view, Space space);

class Accessor {
 public:
  // An ordinary access by the thread itself.
  Accessor(Thread& thread, Effect effect, Site site);

  // An asynchronous one that `thread` starts. It must be safe in each of `views`.
  Accessor(Thread& thread, const Access& access, std::span<const View> views)
      : thread_(thread), access_(access), views_(views) {
    access_.block = thread.block->index;
  }

  // One side of a cp.async, which joins the thread's open group.
  static Accessor of_async_copy(Thread& thread, Effect effect, Site site);

  // Returns where the bytes are.
  std::byte* shared(Block& block, std::uint32_t address, int bytes, int alignment);
  std::byte* shared(std::uint32_t address, int bytes, int alignment) {
    return shared(*thread_.block, address, bytes, alignment);
  }
  void global(const void* address, int bytes, int alignment);

  // Within the bounds of a memory that has a shadow of its own.
  void visit(Shadow& shadow, std::size_t offset, int bytes);

  void set_view(const View& view) { views_ = {&view, 1}; }
  void set_relaxed() { access_.relaxed = true; }

  // For the copy of a struct, which may have bytes that nothing ever writes.
  void set_may_have_padding() { may_have_padding_ = true; }

  // For an addition: it writes, and what it adds to must have been written.
  void set_accumulates() { accumulates_ = true; }

 private:
  [[noreturn]] void fail_outside_tensors(const void* address, int bytes) const;
  void order_after(const Access& earlier, const Shadow& shadow, std::size_t offset);
  [[nodiscard]] bool needs_fence(const Access& earlier, Space space) const;

  Thread& thread_;
  Access access_;
  std::span<const View> views_;
  bool accumulates_ = false;
  bool may_have_padding_ = false;
  Moment last_safe_write_;
};

}  // namespace tilesieve::hw::sim
