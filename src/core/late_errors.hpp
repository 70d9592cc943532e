// Errors in values that only the GPU can check. A kernel sets a flag in the host's memory, and a
// later call finds it there without waiting for anything.
#pragma once

#include <string>

namespace tilesieve {

// A new flag for kernels on any GPU to store 1 to. It lasts as long as the process, so a kind of
// error takes one, once. Allowed during a capture.
int* new_late_error_flag(std::string message);

// Clears the first flag that is set, and throws its message.
void raise_late_errors();

}  // namespace tilesieve
