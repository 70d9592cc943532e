// Bad values that only the GPU can see. The kernel that finds one leaves a record in host memory
// (hw/check_values.cuh), and the first GPU call after that throws it. Nothing waits, and a replayed
// graph reports like any other launch.
#pragma once

#include <cstdint>
#include <string>

namespace tilesieve {

// The pointers are the host's, to things that last for ever. Kernels only copy them.
struct LateError {
  std::string (*explain)(const LateError&);
  const char* argument;
  std::int64_t index;  // of the bad entry
  std::int64_t value;
  std::int64_t previous;  // the entry before it, where that matters
  std::int64_t limit;
};

// Holds the first error since the last one was thrown.
struct LateErrorSlot {
  LateError error;
  int filled;
};

// The process's slot, at one address for the host and every GPU. Allowed during a capture. In a
// build with CUDA.
LateErrorSlot* late_error_slot();

// Throws the slot's error, if it has one, and empties it. Only calls on a GPU may ask: a forked
// child, which can still work on the CPU, does not inherit the slot's memory.
void raise_late_errors();

}  // namespace tilesieve
