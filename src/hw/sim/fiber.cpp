#include "hw/sim/fiber.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <mutex>
#include <vector>

#include "tilesieve/error.hpp"

#ifdef __x86_64__
extern "C" void tilesieve_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl tilesieve_switch_stack
  .hidden tilesieve_switch_stack
  .type tilesieve_switch_stack, @function
tilesieve_switch_stack:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  pushq %\saved
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  popq %\saved
  .endr
  ret
  .size tilesieve_switch_stack, . - tilesieve_switch_stack
  .popsection
)");
#endif

namespace tilesieve::hw::sim {
namespace {

constexpr std::size_t kStackBytes = Fiber::kStackBytes;

// Mapping a stack costs more than running a short kernel on it, so stacks are kept.
class StackPool {
 public:
  std::byte* take() {
    const std::lock_guard lock(mutex_);
    if (free_.empty()) return map_stack();
    std::byte* stack = free_.back();
    free_.pop_back();
    return stack;
  }

  void give_back(std::byte* stack) {
    const std::lock_guard lock(mutex_);
    free_.push_back(stack);
  }

 private:
  static std::byte* map_stack() {
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED) {
      throw Error(Error::Kind::kRuntime, "the simulator has no memory left for a thread's stack");
    }
    // The guard page is a courtesy: a host that runs out of mappings does without it.
    mprotect(stack, sysconf(_SC_PAGESIZE), PROT_NONE);
    return static_cast<std::byte*>(stack);
  }

  std::mutex mutex_;
  std::vector<std::byte*> free_;
};

StackPool& stack_pool() {
  static auto* const pool = new StackPool;  // outlives threads that still run at exit
  return *pool;
}

}  // namespace

Fiber::~Fiber() {
  if (stack_ != nullptr) stack_pool().give_back(stack_);
}

void Fiber::start(void (*entry)()) {
  stack_ = stack_pool().take();
  // Stacks that all ended at the same offset would compete for the same cache sets.
  const std::size_t stagger = reinterpret_cast<std::uintptr_t>(stack_) / kStackBytes % 127 * 448;
  const std::size_t usable = kStackBytes - stagger;
#ifdef __x86_64__
  constexpr int kSavedRegisters = 6;
  auto** top = reinterpret_cast<void**>(stack_ + usable);
  top[-1] = nullptr;  // where `entry` would return to; it ends backtraces
  top[-2] = reinterpret_cast<void*>(entry);
  stack_pointer_ = static_cast<void*>(top - 2 - kSavedRegisters);
#else
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack_, .ss_size = usable};
  makecontext(&context_, entry, 0);
#endif
}

void Fiber::switch_to(Fiber& next) {
#ifdef __x86_64__
  tilesieve_switch_stack(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
}

}  // namespace tilesieve::hw::sim
