// How the lab registers with the library, which knows nothing of it.
#pragma once

#include <utility>

namespace tilesieve {

// While one lives, this thread's sm90 calls run `kernels` in place of the library's own: the same
// kernels with clock stamps, for example.
template <class Kernels>
class Override {
 public:
  explicit Override(const Kernels& kernels) : outer_(std::exchange(current_, &kernels)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { current_ = outer_; }

  // Null if there is none.
  static const Kernels* current() { return current_; }

 private:
  static inline thread_local const Kernels* current_ = nullptr;
  const Kernels* outer_;
};

}  // namespace tilesieve
