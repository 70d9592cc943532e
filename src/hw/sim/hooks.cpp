#include "hw/sim/hooks.hpp"

#include <dlfcn.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <unordered_map>

#include "hw/sim/cuda/api.hpp"
#include "hw/sim/plain.hpp"
#include "hw/sim/source_line.hpp"

namespace tilesieve::hw::sim {
namespace {

void run_instrumented(const Grid& grid, Session& session) {
  require_instrumented(grid);
  Machine(grid, session).run();
}

const bool kInstalled = (run_launch = run_instrumented) != nullptr;

bool is_builtin(const void* address) {
  return address >= &cuda::builtins && address < &cuda::builtins + 1;
}

// The loader gives the C++ library the program's copies of its templates, such as std::string's,
// and so the simulator may itself run instrumented functions. This counts those that are open.
thread_local int calls_by_simulator = 0;

enum class Module : std::uint8_t { kProgram, kSimulator, kStandardLibrary };

Module module_of(const void* code) {
  thread_local std::unordered_map<const void*, Module> known;
  const auto [entry, is_new] = known.try_emplace(code, Module::kProgram);
  Dl_info theirs{};
  Dl_info ours{};
  if (is_new && dladdr(code, &theirs) != 0 && dladdr(&kInstalled, &ours) != 0) {
    if (theirs.dli_fbase == ours.dli_fbase) entry->second = Module::kSimulator;
    if (std::strstr(theirs.dli_fname, "libstdc++") != nullptr) {
      entry->second = Module::kStandardLibrary;
    }
  }
  return entry->second;
}

// Null for the host's code and the simulator's, which pass.
Thread* thread_in_kernel() { return calls_by_simulator == 0 ? running_thread() : nullptr; }

void see(const PlainAccess& access) {
  Thread* thread = thread_in_kernel();
  if (thread == nullptr || thread->fiber.has_on_stack(access.address)) return;
  if (is_builtin(access.address)) return;
  thread->machine->without_unwinding(*thread, [&] { check_plain(*thread, access); });
}

void see_range(const void* address, std::size_t bytes, Effect effect, Site site) {
  constexpr std::size_t kMostBytes = 1 << 30;  // more than any tensor here, so still out of bounds
  see({address, static_cast<int>(min_of(bytes, kMostBytes)), effect, site, false, true});
}

template <class T>
T* written(T* address, Site site) {
  see({address, sizeof(T), Effect::kWrite, site});
  return address;
}

void fail_in_kernel(Hazard hazard, Site site, const std::string& what) {
  if (Thread* thread = thread_in_kernel()) {
    thread->machine->without_unwinding(*thread, [&] { fail(hazard, *thread, site, what); });
  }
}

void refuse_atomic(Site site) {
  if (thread_in_kernel() == nullptr) return;
  fail_in_kernel(Hazard::kNotModelled, site,
                 "uses a C++ atomic, or a static variable that is initialised at run time");
}

}  // namespace

void require_instrumented(const Grid& grid) {
  if (grid.instrumented) return;
  throw Fault(Hazard::kNotModelled,
              text("not modelled: kernel ", grid.name,
                   " was compiled without instrumentation, so its plain accesses cannot be seen"
                   "\n  fix:    compile it with g++, in a target that links tilesieve::simulator"));
}

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming, *-macro-parentheses)
#define TS_ACCESS_HOOKS(bytes)                              \
  void __tsan_read##bytes(const void* address) {            \
    see({address, bytes, Effect::kRead, TS_CALLER});        \
  }                                                         \
  void __tsan_write##bytes(const void* address) {           \
    see({address, bytes, Effect::kWrite, TS_CALLER});       \
  }                                                         \
  void __tsan_volatile_read##bytes(const void* address) {   \
    see({address, bytes, Effect::kRead, TS_CALLER, true});  \
  }                                                         \
  void __tsan_volatile_write##bytes(const void* address) {  \
    see({address, bytes, Effect::kWrite, TS_CALLER, true}); \
  }

#define TS_UPDATE_HOOK(bits, name, builtin)                                                    \
  std::uint##bits##_t __tsan_atomic##bits##_##name(std::uint##bits##_t* word,                  \
                                                   std::uint##bits##_t value, int /*order*/) { \
    refuse_atomic(TS_CALLER);                                                                  \
    return builtin(word, value, __ATOMIC_SEQ_CST);                                             \
  }

#define TS_COMPARE_HOOK(bits, kind)                                                        \
  bool __tsan_atomic##bits##_compare_exchange_##kind(                                      \
      std::uint##bits##_t* word, std::uint##bits##_t* expected, std::uint##bits##_t value, \
      int /*order*/, int /*order_on_failure*/) {                                           \
    refuse_atomic(TS_CALLER);                                                              \
    return __atomic_compare_exchange_n(word, expected, value, false, __ATOMIC_SEQ_CST,     \
                                       __ATOMIC_SEQ_CST);                                  \
  }

// The host's standard library needs these.
#define TS_ATOMIC_HOOKS(bits)                                                                      \
  std::uint##bits##_t __tsan_atomic##bits##_load(const std::uint##bits##_t* word, int /*order*/) { \
    refuse_atomic(TS_CALLER);                                                                      \
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);                                                \
  }                                                                                                \
  void __tsan_atomic##bits##_store(std::uint##bits##_t* word, std::uint##bits##_t value,           \
                                   int /*order*/) {                                                \
    refuse_atomic(TS_CALLER);                                                                      \
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);                                               \
  }                                                                                                \
  TS_UPDATE_HOOK(bits, exchange, __atomic_exchange_n)                                              \
  TS_UPDATE_HOOK(bits, fetch_add, __atomic_fetch_add)                                              \
  TS_UPDATE_HOOK(bits, fetch_sub, __atomic_fetch_sub)                                              \
  TS_UPDATE_HOOK(bits, fetch_and, __atomic_fetch_and)                                              \
  TS_UPDATE_HOOK(bits, fetch_or, __atomic_fetch_or)                                                \
  TS_UPDATE_HOOK(bits, fetch_xor, __atomic_fetch_xor)                                              \
  TS_UPDATE_HOOK(bits, fetch_nand, __atomic_fetch_nand)                                            \
  TS_COMPARE_HOOK(bits, strong)                                                                    \
  TS_COMPARE_HOOK(bits, weak)

// The mathematical functions that write through a pointer.
#define TS_MATH_HOOKS(Number, suffix)                                        \
  void __wrap_sincos##suffix(Number x, Number* sine, Number* cosine) {       \
    sincos##suffix(x, written(sine, TS_CALLER), written(cosine, TS_CALLER)); \
  }                                                                          \
  Number __wrap_frexp##suffix(Number x, int* exponent) {                     \
    return std::frexp(x, written(exponent, TS_CALLER));                      \
  }                                                                          \
  Number __wrap_modf##suffix(Number x, Number* whole) {                      \
    return std::modf(x, written(whole, TS_CALLER));                          \
  }                                                                          \
  Number __wrap_remquo##suffix(Number x, Number y, int* quotient) {          \
    return std::remquo(x, y, written(quotient, TS_CALLER));                  \
  }

extern "C" {

void __tsan_init() {}

// Only the kernel itself may be a function of its own: see TS_SIM_KERNEL.
void __tsan_func_entry(const void* return_address) {
  constexpr int kKernelDepth = 2;  // a launch calls it through a lambda's function pointer
  Thread* thread = running_thread();
  if (thread == nullptr) return;
  int& depth = thread->plain.call_depth;
  const Module caller =
      calls_by_simulator > 0 ? Module::kStandardLibrary : module_of(return_address);
  if (caller == Module::kStandardLibrary || (caller == Module::kSimulator && depth > 0)) {
    ++calls_by_simulator;
    return;
  }
  if (++depth <= kKernelDepth) return;
  fail_in_kernel(Hazard::kNotModelled, site_of_call(return_address),
                 "calls a function that cannot be inlined: a recursive or virtual one, one from "
                 "another file, or one through a pointer");
}

void __tsan_func_exit() {
  Thread* thread = running_thread();
  if (thread != nullptr) --(calls_by_simulator > 0 ? calls_by_simulator : thread->plain.call_depth);
}

TS_ACCESS_HOOKS(1)
TS_ACCESS_HOOKS(2)
TS_ACCESS_HOOKS(4)
TS_ACCESS_HOOKS(8)
TS_ACCESS_HOOKS(16)

void __tsan_read_range(const void* address, std::size_t bytes) {
  see_range(address, bytes, Effect::kRead, TS_CALLER);
}

void __tsan_write_range(const void* address, std::size_t bytes) {
  see_range(address, bytes, Effect::kWrite, TS_CALLER);
}

void __tsan_vptr_update(const void* address, const void* /*table*/) {
  see({address, sizeof(void*), Effect::kWrite, TS_CALLER});
}

TS_ATOMIC_HOOKS(8)
TS_ATOMIC_HOOKS(16)
TS_ATOMIC_HOOKS(32)
TS_ATOMIC_HOOKS(64)

void __tsan_atomic_thread_fence(int /*order*/) {
  refuse_atomic(TS_CALLER);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void __tsan_atomic_signal_fence(int /*order*/) {}

// The thread sanitizer's hooks know an access's size, but not the alignment that its type needs.
struct TypeMismatch {
  const char* file;
  std::uint32_t line;
  std::uint32_t column;
  const void* type;
  std::uint8_t log_alignment;
};

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* mismatch, const void* /*address*/) {
  fail_in_kernel(Hazard::kMisuse, TS_CALLER,
                 text("uses an address that is not a multiple of ", 1 << mismatch->log_alignment));
}

// The linker sends instrumented code's calls here.
void* __wrap_memmove(void* to, const void* from, std::size_t bytes) {
  see_range(from, bytes, Effect::kRead, TS_CALLER);
  see_range(to, bytes, Effect::kWrite, TS_CALLER);
  return std::memmove(to, from, bytes);
}

[[gnu::alias("__wrap_memmove")]] void* __wrap_memcpy(void* to, const void* from, std::size_t bytes);

void* __wrap_memset(void* to, int byte, std::size_t bytes) {
  see_range(to, bytes, Effect::kWrite, TS_CALLER);
  return std::memset(to, byte, bytes);
}

TS_MATH_HOOKS(float, f)
TS_MATH_HOOKS(double, )

}  // extern "C"
// NOLINTEND(*-reserved-identifier, *-identifier-naming, *-macro-parentheses)

}  // namespace tilesieve::hw::sim
