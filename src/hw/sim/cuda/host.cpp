// CUDA's run time, for one program with one host thread and one stream. Every call is over when it
// returns.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <thread>
#include <utility>

#include "hw/environment.hpp"
#include "hw/sim/cuda/api.hpp"
#include "hw/sim/cuda/device.hpp"
#include "hw/sim/cuda/results.hpp"
#include "hw/sim/hooks.hpp"

namespace tilesieve::hw::sim::cuda {
namespace {

constexpr std::size_t kGlobalMargin = std::size_t{1} << 21;
constexpr std::uint64_t kMostThreads = std::uint64_t{1} << 24;

struct Program {
  static Options options() {
    const auto seed = static_cast<std::uint64_t>(integer_setting("TILESIEVE_SIM_SEED", 0, 0));
    return {.seed = seed, .resident_blocks = 2 + static_cast<int>(seed / 2 % 3)};
  }

  Session session{options()};
  bool counts_banks = integer_setting("TILESIEVE_SIM_BANKS", 0, 0) != 0;
  std::thread::id host_thread = std::this_thread::get_id();
  std::set<const void*> allocations;
  std::size_t allocated_bytes = 0;
  std::size_t allowed_dynamic_bytes = std::size_t{48} * 1024;
  int streams = 0;
  SharedVariable* dynamic_shared = nullptr;
  const Grid* running = nullptr;
};

Program& the_program() {
  static auto* const program = new Program;  // static objects may free memory after main
  return *program;
}

Program& program_for_call(Site site) {
  if (running_thread() != nullptr)
    refuse("a launch or a call of the run time in device code", site);
  if (std::this_thread::get_id() != the_program().host_thread) {
    refuse("CUDA calls from a second host thread", site);
  }
  return the_program();
}

void set_builtins(const Thread& thread) {
  builtins.thread = builtins.shape.block.index_of(thread.index);
  builtins.block = builtins.shape.grid.index_of(thread.block->index);
}

// Whole warps run, so a block's last may have lanes that exit at once.
void run_thread(const void* params, void* shared) {
  Thread& thread = this_thread();
  if (static_cast<unsigned>(thread.index) < builtins.shape.block.count()) {
    the_program().running->run(params, shared);
  }
  leave_kernel(thread);
}

// Launches on the seam come here too, with the program's own session if it has one.
void run_and_report(const Grid& grid, Session& session) {
  Program& program = program_for_call({grid.name, 0});
  program.running = &grid;
  builtins.shape = grid.cuda_shape != nullptr
                       ? *grid.cuda_shape
                       : CudaShape{Extent3(grid.blocks), Extent3(grid.threads)};
  Grid wrapped = grid;
  wrapped.run = run_thread;
  if (program.counts_banks) session.start_counting_banks();
  try {
    require_instrumented(grid);
    if (!session.options().find_races) {
      throw Fault(Hazard::kNotModelled, "not modelled: the program's session turns the checks off");
    }
    Machine(wrapped, session).run(set_builtins);
  } catch (const Fault& fault) {
    report_fault(fault);
  }
  report_launch(grid.name, std::exchange(session.banks(), {}));
}

void check_launch(const Launch& launch, const Program& program) {
  const auto [grid, block] = launch.shape;
  const auto fail_launch = [&](Hazard hazard, const auto&... parts) {
    report_host_fault(hazard, launch.site, text(launch.name, " is launched with ", parts...));
  };
  if (block.count() < 1 || block.count() > 1024 || block.z > 64) {
    fail_launch(Hazard::kMisuse, "blocks of ", block.x, " x ", block.y, " x ", block.z,
                " threads; a block has 1 to 1024, and at most 64 in z");
  }
  if (grid.count() < 1 || grid.y > 65535 || grid.z > 65535) {
    fail_launch(Hazard::kMisuse, grid.x, " x ", grid.y, " x ", grid.z,
                " blocks; a grid has at least one, and at most 65535 in y and z");
  }
  if (launch.dynamic_bytes > program.allowed_dynamic_bytes) {
    fail_launch(Hazard::kMisuse, launch.dynamic_bytes, " bytes of dynamic shared memory; ",
                program.allowed_dynamic_bytes,
                " are allowed\n  fix:    cudaFuncSetAttribute allows up to ", kMaxSharedBytes);
  }
  if (grid.count() > kMostThreads / block.count()) {
    fail_launch(Hazard::kNotModelled, "more than ", kMostThreads,
                " threads: use a smaller problem");
  }
}

// Null for the host's memory.
Session::Region* check_side(Side side, std::size_t bytes, Site site) {
  Session::Region* region = program_for_call(site).session.nearest_region(side.address);
  if (region != nullptr && region->holds(side.address, bytes)) return region;
  const bool is_allocation = region != nullptr && the_program().allocations.contains(region->data);
  if (region != nullptr &&
      region->distance_to(side.address) < (is_allocation ? kGlobalMargin : kMargin)) {
    report_host_fault(
        Hazard::kOutOfBounds, site,
        text("the call reaches ", bytes, " bytes at ", region->offset_of(side.address),
             " from the start of ", region->name, ", which has ", region->bytes));
  }
  if (side.on_device) {
    report_host_fault(Hazard::kOutOfBounds, site,
                      "the call takes the host's or freed memory for the device's");
  }
  return nullptr;
}

void* check_target(Side to, std::size_t bytes, Site site) {
  Session::Region* region = check_side(to, bytes, site);
  if (region != nullptr && region->shadow) {
    region->shadow->mark_written(region->offset_of(to.address), bytes);
  }
  return const_cast<void*>(to.address);
}

}  // namespace

Builtins builtins;

void start_program(void* dynamic_shared) {
  run_launch = run_and_report;
  SharedVariable::add("the dynamic shared memory", dynamic_shared, kMaxSharedBytes, kMargin);
  the_program().dynamic_shared = SharedVariable::around(dynamic_shared);
  the_program().dynamic_shared->resize(0);
}

void run_kernel(const Launch& launch, void (*run)(const void*, void*), const void* params,
                int params_bytes) {
  Program& program = program_for_call(launch.site);
  check_launch(launch, program);
  program.dynamic_shared->resize(launch.dynamic_bytes);
  run_and_report({.name = launch.name,
                  .blocks = static_cast<int>(launch.shape.grid.count()),
                  .threads = round_up(static_cast<int>(launch.shape.block.count()), kWarpSize),
                  .params = params,
                  .run = run,
                  .params_bytes = params_bytes,
                  .instrumented = true,
                  .cuda_shape = &launch.shape},
                 program.session);
  program.dynamic_shared->resize(0);
}

void allow_dynamic_bytes(int bytes) {
  std::size_t& allowed = the_program().allowed_dynamic_bytes;
  allowed = std::max<std::size_t>(allowed, std::clamp(bytes, 0, kMaxSharedBytes));
}

void* create_stream(Site site) {
  Program& program = program_for_call(site);
  if (++program.streams > 1)
    refuse("a second stream, whose kernels could overlap the first's", site);
  return &program.streams;
}

// What the host writes is not followed, so memory that it shares counts as written.
void* allocate(std::size_t bytes, Memory memory, Site site) {
  Program& program = program_for_call(site);
  if (bytes == 0) return nullptr;
  if (bytes > kMostGlobalBytes - program.allocated_bytes) {
    refuse("more than 256 MiB of device memory: use a smaller problem", site);
  }
  void* pages = mmap(nullptr, bytes + 2 * kGlobalMargin, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) refuse("an allocation that the host has no room for", site);
  void* data = static_cast<std::byte*>(pages) + kGlobalMargin;
  program.session.declare(text("the allocation at ", site), data, bytes,
                          memory == Memory::kDevice ? Contents::kUnwritten : Contents::kWritten);
  program.allocations.insert(data);
  program.allocated_bytes += bytes;
  return data;
}

// The addresses are never used again, so a later access is out of bounds.
void deallocate(void* data, Site site) {
  Program& program = program_for_call(site);
  if (data == nullptr) return;
  if (program.allocations.erase(data) == 0) {
    report_host_fault(Hazard::kMisuse, site, "the call frees what is not, or no longer, allocated");
  }
  const std::size_t bytes = program.session.nearest_region(data)->bytes;
  madvise(data, bytes, MADV_DONTNEED);
  program.allocated_bytes -= bytes;
  program.session.forget_region(data);
}

void copy_bytes(Side to, Side from, std::size_t bytes, Site site) {
  if (bytes == 0) return;
  check_side(from, bytes, site);
  std::memmove(check_target(to, bytes, site), from.address, bytes);
}

void fill_bytes(void* to, int byte, std::size_t bytes, Site site) {
  if (bytes > 0) std::memset(check_target({to, true}, bytes, site), byte, bytes);
}

void declare_device_variable(const char* name, void* data, const volatile void* initial,
                             std::size_t bytes, bool is_constant) {
  std::memcpy(data, const_cast<const void*>(initial), bytes);
  the_program().session.declare(text('`', name, '`'), data, bytes,
                                is_constant ? Contents::kInput : Contents::kWritten);
}

void declare_shared_variable(const char* name, void* data, std::size_t bytes) {
  SharedVariable::add(text("shared `", name, '`'), data, bytes, kMargin);
}

}  // namespace tilesieve::hw::sim::cuda
