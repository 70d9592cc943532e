#include "hw/sim/seam/memory.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include "hw/sim/accessor.hpp"
#include "hw/sim/plain.hpp"

namespace tilesieve::hw {
namespace {

using namespace sim;

constexpr int kMatrixRowBytes = 16;

std::byte* reach_shared(Thread& thread, SharedAddress address, Shape shape, SharedOp op,
                        Site site) {
  if (thread.machine->session().options().count_banks) {
    for (int byte = 0; byte < shape.bytes; byte += shape.width) {
      thread.warp->banks.record(site, op, shape.width, thread.lane(), address.offset + byte);
    }
  }
  const bool reads = op == SharedOp::kLoad || op == SharedOp::kLoadMatrices;
  return Accessor(thread, reads ? Effect::kRead : Effect::kWrite, site)
      .shared(address.offset, shape.bytes, shape.width);
}

// The host may read a plan with the kernels' own code.
void reach_global(const void* address, Shape shape, Effect effect, Site site) {
  if (Thread* thread = running_thread()) {
    Accessor(*thread, effect, site).global(address, shape.bytes, shape.width);
  }
}

// A value that is passed by reference may itself lie in shared or global memory.
void read_argument(const void* value, int bytes, Site site) {
  Thread* thread = running_thread();
  if (thread != nullptr && thread->machine->grid().instrumented) {
    check_plain(*thread, {value, bytes, Effect::kRead, site});
  }
}

// Each row counts as an access by the lane that names it.
void move_matrices(SharedAddress row, Array<std::uint32_t, 4>& words, SharedOp op, Site site) {
  struct Lane {
    SharedAddress row;
    Array<std::uint32_t, 4>& words;
  } mine{row, words};
  Thread& thread = this_thread();
  const bool loads = op == SharedOp::kLoadMatrices;
  const char* call = loads ? "load_matrices" : "store_matrices";
  meet(thread, thread.warp->meeting, call, site, mine, [&](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      std::byte* bytes = reach_shared(thread.warp->lanes[lane], of(lane).row,
                                      {kMatrixRowBytes, kMatrixRowBytes}, op, site);
      for (int pair = 0; pair < 4; ++pair, bytes += sizeof(std::uint32_t)) {
        std::uint32_t& word = of(lane % 8 * 4 + pair).words[lane / 8];
        if (loads) {
          std::memcpy(&word, bytes, sizeof(word));
        } else {
          std::memcpy(bytes, &word, sizeof(word));
        }
      }
    }
  });
}

}  // namespace

SharedAddress sim::shared_address(const void* object) {
  const std::ptrdiff_t offset =
      static_cast<const std::byte*>(object) - this_thread().block->shared();
  if (offset < 0 || offset > this_thread().block->shared_bytes) {
    throw Fault(Hazard::kOutOfBounds, this_thread().machine->reporter().who(this_thread()) +
                                          " takes the shared address of something outside it");
  }
  return {static_cast<std::uint32_t>(offset)};
}

void sim::read_shared(void* value, SharedAddress address, Shape shape, Site site) {
  std::memcpy(value, reach_shared(this_thread(), address, shape, SharedOp::kLoad, site),
              shape.bytes);
}

void sim::write_shared(SharedAddress address, const void* value, Shape shape, Site site) {
  read_argument(value, shape.bytes, site);
  std::memcpy(reach_shared(this_thread(), address, shape, SharedOp::kStore, site), value,
              shape.bytes);
}

void sim::read_global(void* value, const void* address, Shape shape, Site site) {
  reach_global(address, shape, Effect::kRead, site);
  std::memcpy(value, address, shape.bytes);
}

void sim::write_global(void* address, const void* value, Shape shape, Site site) {
  read_argument(value, shape.bytes, site);
  reach_global(address, shape, Effect::kWrite, site);
  std::memcpy(address, value, shape.bytes);
}

Array<std::uint32_t, 4> load_matrices(SharedAddress row, Site site) {
  Array<std::uint32_t, 4> words{};
  move_matrices(row, words, SharedOp::kLoadMatrices, site);
  return words;
}

Array<std::uint32_t, 4> load_transposed_matrices(SharedAddress row, Site site) {
  struct Lane {
    SharedAddress row;
    Array<std::uint16_t, 8> halves;
  } mine{row, {}};
  Thread& thread = this_thread();
  meet(thread, thread.warp->meeting, "load_transposed_matrices", site, mine, [&](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      std::array<std::uint16_t, 8> elements{};
      std::memcpy(elements.data(),
                  reach_shared(thread.warp->lanes[lane], of(lane).row,
                               {kMatrixRowBytes, kMatrixRowBytes}, SharedOp::kLoadMatrices, site),
                  kMatrixRowBytes);
      for (int column = 0; column < 8; ++column) {
        of(column * 4 + lane % 8 / 2).halves[lane / 8 * 2 + lane % 2] = elements[column];
      }
    }
  });
  return std::bit_cast<Array<std::uint32_t, 4>>(mine.halves);
}

void store_matrices(SharedAddress row, const Array<std::uint32_t, 4>& words, Site site) {
  read_argument(&words, sizeof(words), site);
  Array<std::uint32_t, 4> copy = words;
  move_matrices(row, copy, SharedOp::kStoreMatrices, site);
}

int atomic_add(int* counter, int amount, Site site) {
  Thread& thread = this_thread();
  thread.machine->yield(thread);  // lets another block get there first
  reach_global(counter, kShapeOf<int>, Effect::kAtomic, site);
  const int earlier = *counter;
  *counter = static_cast<int>(static_cast<unsigned>(earlier) + static_cast<unsigned>(amount));
  wake(thread.machine->flag(counter).waiting);
  return earlier;
}

void add_global(float* sum, float amount, Site site) {
  Thread& thread = this_thread();
  const bool any_order = !thread.machine->session().options().ordered_sums;
  Accessor accessor(thread, any_order ? Effect::kAtomic : Effect::kWrite, site);
  accessor.set_accumulates();
  accessor.global(sum, sizeof(float), sizeof(float));
  const auto flushed = [](float x) {
    return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
  };
  *sum = flushed(flushed(*sum) + flushed(amount));
}

void store_release(int* flag, int value, Site site) {
  Thread& thread = this_thread();
  thread.machine->yield(thread);
  reach_global(flag, kShapeOf<int>, Effect::kAtomic, site);
  *flag = value;
  thread.block->has_released = true;
  Flag& state = thread.machine->flag(flag);
  state.released = {};
  if (!suffers(thread, Damage::kRelaxRelease, site)) {
    thread.machine->reporter().note(
        {Signal::Kind::kFlag, value, 0, site, thread.view.now, thread.view.known});
    thread.view.release_into(state.released);
  }
  wake(state.waiting);
}

bool is_equal(const int* flag, int value, Site site) {
  Thread& thread = this_thread();
  reach_global(flag, kShapeOf<int>, Effect::kAtomic, site);
  if (*flag != value) return false;
  thread.view.known.join(thread.machine->flag(flag).released);
  return true;
}

void wait_until_equal(const int* flag, int value, Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipFlagWait, site)) return;
  reach_global(flag, kShapeOf<int>, Effect::kAtomic, site);
  Flag& state = thread.machine->flag(flag);
  while (*flag != value) {
    thread.machine->sleep(thread, state.waiting,
                          {.call = "wait_until_equal", .site = site, .flag = flag, .value = value});
  }
  thread.view.known.join(state.released);
}

}  // namespace tilesieve::hw
