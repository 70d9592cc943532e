#pragma once

#include <cstdint>

#include "hw/types.hpp"

namespace tilesieve::hw {
namespace sim {

// An index that remembers where it was written, since operator[] takes no second argument.
struct Index {
  Index(int value, Site site = {}) : value(value), site(site) {}  // NOLINT: implicit on purpose
  int value;
  Site site;
};

// Follows one thread's accumulator or fragment between ordinary code and the tensor cores.
class RegisterGuard {
 public:
  RegisterGuard() = default;
  RegisterGuard(const RegisterGuard&) = default;
  RegisterGuard& operator=(const RegisterGuard& source);
  ~RegisterGuard() = default;

  // Ordinary code reads or writes the registers. Only the first touch after a fence costs anything.
  void touch(Site site) {
    if (fences_ == nullptr || *fences_ != fences_at_touch_) first_touch(site);
  }

  // A wgmma takes the registers.
  void lend(Site site);

 private:
  void first_touch(Site site);

  const int* fences_ = nullptr;  // the thread's count of wgmma_fence; null unless touched last
  int fences_at_touch_ = 0;
  int group_ = 0;  // of the wgmma that used the registers last; 0 if none has since a touch
  Site last_use_{nullptr, 0};
};

// How the tensor cores read an element type.
struct Format {
  int bytes;
  void (*widen)(const void* chunk, float* values);  // 16 bytes at a time
  bool integral = false;                            // its sums are int32
};

template <class Element>
const Format& format_of();
template <>
const Format& format_of<BFloat16>();
template <>
const Format& format_of<Float16>();

struct MatrixOperand {
  const Format* format;
  Major major;
  std::uint64_t descriptor;
  const std::uint32_t* fragment = nullptr;  // instead of the descriptor
};

template <class Element, Major kMajor>
MatrixOperand erase(SharedOperand<Element, kMajor> operand) {
  return {&format_of<Element>(), kMajor, operand.descriptor};
}

void issue_wgmma(void* d, int columns, const MatrixOperand& a, const MatrixOperand& b,
                 bool accumulate, Site site);
void wait_wgmma(int pending, Site site);

}  // namespace sim

template <int kColumns, class Number = float>
struct Accumulator {
  static_assert(kColumns % 8 == 0);
  static constexpr int kSize = kColumns / 2;
  Number registers[kSize];
  mutable sim::RegisterGuard guard;

  Number& operator[](sim::Index index) {
    guard.touch(index.site);
    return registers[index.value];
  }
  Number operator[](sim::Index index) const {
    guard.touch(index.site);
    return registers[index.value];
  }
};

template <class Element>
struct Fragment {
  std::uint32_t registers[4];
  mutable sim::RegisterGuard guard;

  std::uint32_t& operator[](sim::Index index) {
    guard.touch(index.site);
    return registers[index.value];
  }
  std::uint32_t operator[](sim::Index index) const { return registers[index.value]; }
};

template <int kColumns, class Element, Major kMajorA, Major kMajorB>
void wgmma(Accumulator<kColumns>& d, SharedOperand<Element, kMajorA> a,
           SharedOperand<Element, kMajorB> b, bool accumulate, Site site = {}) {
  static_assert(kColumns <= 256);
  d.guard.lend(site);
  sim::issue_wgmma(d.registers, kColumns, sim::erase(a), sim::erase(b), accumulate, site);
}

template <int kColumns, class Element, Major kMajorB>
void wgmma(Accumulator<kColumns>& d, const Fragment<Element>& a, SharedOperand<Element, kMajorB> b,
           bool accumulate, Site site = {}) {
  static_assert(kColumns <= 256);
  d.guard.lend(site);
  a.guard.lend(site);
  sim::issue_wgmma(d.registers, kColumns, {&sim::format_of<Element>(), Major::kK, 0, a.registers},
                   sim::erase(b), accumulate, site);
}

void wgmma_fence(Site site = {});
void wgmma_commit(Site site = {});

template <int kPending>
void wgmma_wait(Site site = {}) {
  sim::wait_wgmma(kPending, site);
}

template <class... Registers>
void pin(Registers&... /*registers*/) {}

}  // namespace tilesieve::hw
