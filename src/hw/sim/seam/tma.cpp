// A copy is checked when it is issued, and moves its bytes when the schedule lets it finish.
#include "hw/sim/seam/tma.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "hw/sim/accessor.hpp"
#include "hw/sim/layout.hpp"
#include "hw/sim/mbarrier.hpp"
#include "hw/sim/seam/cluster.hpp"

namespace tilesieve::hw {
namespace {

using namespace sim;

// One chunk of a copy. Only its first `bytes` lie inside the tensor.
struct Chunk {
  std::uint32_t shared;
  int bytes;
  std::byte* global;
};

using Chunks = std::vector<Chunk>;

void check_box(const Thread& thread, const TensorMapSpec& map, std::span<const int> at,
               SharedAddress address, Site site) {
  const auto require = [&](bool holds, const auto&... what) {
    if (!holds) fail(Hazard::kMisuse, thread, site, text(what...));
  };
  require(std::ssize(at) == map.rank, "gives ", at.size(), " coordinates to a map of rank ",
          map.rank);
  require(address.offset % 128 == 0, "puts a box at shared address ", address.offset,
          ", which is not a multiple of 128");
  require(at[0] * map.element_bytes % kChunkBytes == 0, "starts a box at column ", at[0],
          ", which is not on a multiple of 16 bytes");
  require(map.swizzle == Swizzle::kNone || map.box[0] * map.element_bytes == span_of(map.swizzle),
          "moves a box that is narrower than its swizzle, which is not modelled");
}

Chunks box_chunks(const Thread& thread, const TensorMapSpec& map, std::span<const int> at,
                  SharedAddress address, Site site) {
  check_box(thread, map, at, address, site);
  int rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  const std::int64_t first_byte = std::int64_t{at[0]} * map.element_bytes;
  const int row_bytes = map.box[0] * map.element_bytes;
  auto* data = static_cast<std::byte*>(const_cast<void*>(map.data));

  Chunks chunks;
  chunks.reserve(rows * row_bytes / kChunkBytes);
  for (int row = 0; row < rows; ++row) {
    bool inside = true;
    std::uint64_t row_offset = 0;  // wraps around, as on the GPU
    for (int axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const std::int64_t index = std::int64_t{at[axis]} + rest % map.box[axis];
      inside = inside && index >= 0 && index < map.extents[axis];
      if (inside) row_offset += static_cast<std::uint64_t>(index) * map.byte_strides[axis];
    }
    for (std::int64_t byte = first_byte; byte < first_byte + row_bytes; byte += kChunkBytes) {
      const std::int64_t left = inside && byte >= 0 ? map.extents[0] * map.element_bytes - byte : 0;
      const auto bytes = static_cast<int>(std::clamp<std::int64_t>(left, 0, kChunkBytes));
      chunks.push_back({swizzled(address.offset, span_of(map.swizzle)), bytes,
                        bytes > 0 ? data + row_offset + byte : nullptr});
      address = address + kChunkBytes;
    }
  }
  return chunks;
}

Chunks run_chunks(const Thread& thread, SharedAddress address, const void* global, int bytes,
                  Site site) {
  if (bytes < 0 || bytes % kChunkBytes != 0 || bytes > kMaxSharedBytes) {
    fail(Hazard::kMisuse, thread, site,
         text("copies ", bytes, " bytes; a size is a multiple of 16 that fits shared memory"));
  }
  Chunks chunks;
  for (int byte = 0; byte < bytes; byte += kChunkBytes) {
    chunks.push_back({address.offset + byte, kChunkBytes,
                      static_cast<std::byte*>(const_cast<void*>(global)) + byte});
  }
  return chunks;
}

Accessor copy_accessor(Thread& thread, Path path, Effect effect, Moment finished,
                       BarrierPhase context, Site site) {
  return {thread,
          {site, finished, context, static_cast<std::int16_t>(thread.index), path, effect},
          {&thread.view, 1}};
}

MBarrier& barrier_to_fill(Thread& thread, Block& block, Barrier& filled, Site site) {
  MBarrier& barrier = find_barrier(thread, block, filled, site);
  if (&block != thread.block) {
    if (thread.machine->finds_races() &&
        !barrier.phases.known_to_have_ended(barrier.phases.ended, thread.view)) {
      fail(Hazard::kPhase, thread, site,
           text("sends bytes that block ", block.index, " could count in an earlier phase"));
    }
    thread.view.release_into(barrier.phases.gathering);  // the bytes tell that the copy was issued
  }
  return barrier;
}

// It has finished when the barrier's phase has.
Accessor load_accessor(Thread& thread, const MBarrier& barrier, Effect effect, Site site) {
  return copy_accessor(thread, Path::kTmaLoad, effect,
                       {barrier.phases.agent, barrier.phases.ended + 1},
                       {barrier.address, barrier.phases.ended}, site);
}

void start_load(Thread& thread, Block& block, Chunks chunks, Barrier& filled, Site site) {
  MBarrier& barrier = barrier_to_fill(thread, block, filled, site);
  Accessor source = load_accessor(thread, barrier, Effect::kRead, site);
  Accessor target = load_accessor(thread, barrier, Effect::kWrite, site);
  for (const Chunk& chunk : chunks) {
    if (chunk.bytes > 0) source.global(chunk.global, chunk.bytes, kChunkBytes);
    target.shared(block, chunk.shared, kChunkBytes, kChunkBytes);
  }
  const int bytes = static_cast<int>(chunks.size()) * kChunkBytes;
  count_issued_bytes(thread, barrier, bytes, site);
  thread.machine->start(block, [&thread, &block, &barrier, bytes, chunks = std::move(chunks)] {
    for (const Chunk& chunk : chunks) {
      std::byte* to = block.shared() + chunk.shared;
      std::memset(to, 0, kChunkBytes);
      if (chunk.bytes > 0) std::memcpy(to, chunk.global, chunk.bytes);
    }
    count_landed_bytes(*thread.machine, barrier, bytes);
  });
}

StoreGroups& stores_of(Thread& thread) {
  if (!thread.stores) {
    thread.stores = std::make_unique<StoreGroups>();
    thread.stores->read = thread.block->new_agent();
    thread.stores->written = thread.block->new_agent();
    thread.stores->groups.emplace_back();
  }
  return *thread.stores;
}

using Payload = std::vector<std::array<float, kChunkBytes / sizeof(float)>>;

void deliver(const Chunks& chunks, Payload payload, bool adds) {
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    if (adds) {
      Payload::value_type earlier;
      std::memcpy(earlier.data(), chunks[i].global, kChunkBytes);
      std::ranges::transform(earlier, payload[i], payload[i].begin(), std::plus<>());
    }
    std::memcpy(chunks[i].global, payload[i].data(), chunks[i].bytes);
  }
}

// A store finishes in two steps: it reads shared memory, and later writes global memory.
void start_store(Thread& thread, Chunks chunks, bool adds, Site site) {
  std::erase_if(chunks, [](const Chunk& chunk) { return chunk.bytes == 0; });
  StoreGroups& stores = stores_of(thread);
  const auto epoch = static_cast<Epoch>(stores.groups.size());
  const bool any_order = adds && !thread.machine->session().options().ordered_sums;
  Accessor source = copy_accessor(thread, Path::kTmaStore, Effect::kRead, {stores.read, epoch},
                                  thread.last_wait, site);
  Accessor target =
      copy_accessor(thread, Path::kTmaStore, any_order ? Effect::kAtomic : Effect::kWrite,
                    {stores.written, epoch}, thread.last_wait, site);
  if (adds) target.set_accumulates();
  for (const Chunk& chunk : chunks) {
    source.shared(chunk.shared, chunk.bytes, kChunkBytes);
    target.global(chunk.global, chunk.bytes, kChunkBytes);
  }
  stores.last_used = epoch;
  stores.last_store = site;
  StoreGroups::Group& group = stores.groups.back();
  ++group.unread;
  ++group.unwritten;
  thread.machine->start(*thread.block, [&thread, &group, adds, chunks = std::move(chunks)] {
    Payload payload(chunks.size());
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      std::memcpy(payload[i].data(), thread.block->shared() + chunks[i].shared, chunks[i].bytes);
    }
    --group.unread;
    wake(thread.stores->waiting);
    thread.machine->start(*thread.block, [&thread, &group, adds, chunks, payload] {
      deliver(chunks, payload, adds);
      --group.unwritten;
      wake(thread.stores->waiting);
    });
  });
}

template <class Value>
void start_remote_store(int rank, SharedAddress address, Value value, Barrier& filled, Site site) {
  constexpr int kBytes = sizeof(Value);
  Thread& thread = this_thread();
  Block& block = block_at(thread, rank, site);
  MBarrier& barrier = barrier_to_fill(thread, block, filled, site);
  std::byte* const to = load_accessor(thread, barrier, Effect::kWrite, site)
                            .shared(block, address.offset, kBytes, kBytes);
  count_issued_bytes(thread, barrier, kBytes, site);
  thread.machine->start(block, [&thread, &barrier, to, value] {
    std::memcpy(to, &value, kBytes);
    count_landed_bytes(*thread.machine, barrier, kBytes);
  });
}

}  // namespace

// The rules are those of cuTensorMapEncodeTiled.
TensorMap make_tensor_map(const TensorMapSpec& spec) {
  const auto require = [](bool holds, const auto&... rule) {
    if (!holds) throw Error(Error::Kind::kRuntime, text("TMA cannot address a tensor: ", rule...));
  };
  require(spec.rank >= 1 && spec.rank <= TensorMapSpec::kMaxRank, "its rank is ", spec.rank,
          ", not 1 to 5");
  require(spec.element_bytes == 1 || spec.element_bytes == 2 || spec.element_bytes == 4,
          "its elements have ", spec.element_bytes, " bytes, not 1, 2 or 4");
  require(reinterpret_cast<std::uintptr_t>(spec.data) % kChunkBytes == 0,
          "its address is not a multiple of 16");
  for (int axis = 0; axis < spec.rank; ++axis) {
    const std::int64_t extent = spec.extents[axis];
    const std::int64_t stride = spec.byte_strides[axis];
    require(extent >= 1 && extent <= std::int64_t{1} << 32, "axis ", axis, " has ", extent,
            " elements, not 1 to 2^32");
    require(axis == 0 || extent == 1 ||
                (stride >= 0 && stride < std::int64_t{1} << 40 && stride % kChunkBytes == 0),
            "axis ", axis, " has a stride of ", stride, " bytes, not a multiple of 16 under 2^40");
    require(spec.box[axis] >= 1 && spec.box[axis] <= 256, "its box has ", spec.box[axis],
            " elements on axis ", axis, ", not 1 to 256");
  }
  const int row_bytes = spec.box[0] * spec.element_bytes;
  require(row_bytes % kChunkBytes == 0, "its box has rows of ", row_bytes,
          " bytes, not a multiple of 16");
  require(spec.swizzle == Swizzle::kNone || row_bytes <= span_of(spec.swizzle),
          "its box has rows of ", row_bytes, " bytes, more than its swizzle's ",
          span_of(spec.swizzle));
  return {spec};
}

void sim::load_box(SharedAddress to, const TensorMap& map, std::span<const int> at, Barrier& filled,
                   Site site) {
  Thread& thread = this_thread();
  start_load(thread, *thread.block, box_chunks(thread, map.spec, at, to, site), filled, site);
}

void tma_multicast(SharedAddress to, const TensorMap& map, Coordinates<3> at, Barrier& filled,
                   std::uint16_t blocks, Eviction /*eviction*/, Site site) {
  Thread& thread = this_thread();
  const Chunks chunks = box_chunks(thread, map.spec, at.values, to, site);
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) == 0) continue;
    start_load(thread, block_at(thread, rank, site), chunks, filled, site);
  }
}

void store_shared_at(int rank, SharedAddress address, int word, Barrier& filled, Site site) {
  start_remote_store(rank, address, word, filled, site);
}

void store_shared_at(int rank, SharedAddress address, const Vector<float, 4>& values,
                     Barrier& filled, Site site) {
  start_remote_store(rank, address, values, filled, site);
}

void sim::store_box(const TensorMap& map, std::span<const int> at, SharedAddress from, Site site) {
  Thread& thread = this_thread();
  if (std::ranges::min(at) < 0) {
    fail(Hazard::kMisuse, thread, site, "stores a box at a negative coordinate");
  }
  start_store(thread, box_chunks(thread, map.spec, at, from, site), false, site);
}

void bulk_load(SharedAddress to, const void* from, int bytes, Barrier& filled, Site site) {
  Thread& thread = this_thread();
  start_load(thread, *thread.block, run_chunks(thread, to, from, bytes, site), filled, site);
}

void bulk_store(void* to, SharedAddress from, int bytes, Site site) {
  Thread& thread = this_thread();
  start_store(thread, run_chunks(thread, from, to, bytes, site), false, site);
}

void bulk_add(float* to, SharedAddress from, int bytes, Site site) {
  Thread& thread = this_thread();
  start_store(thread, run_chunks(thread, from, to, bytes, site), true, site);
}

void commit_stores(Site site) {
  Thread& thread = this_thread();
  if (!suffers(thread, Damage::kSkipStoreCommit, site)) stores_of(thread).groups.emplace_back();
}

void sim::wait_stores(int pending, bool until_done, Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kLeaveStorePending, site)) ++pending;
  if (until_done && suffers(thread, Damage::kWaitOnlyForReads, site)) until_done = false;
  if (!thread.stores) return;
  StoreGroups& stores = *thread.stores;
  const Agent agent = until_done ? stores.written : stores.read;
  const Epoch wanted = static_cast<Epoch>(stores.groups.size()) - 1 - pending;
  for (Epoch index = thread.view.seen(agent); index < wanted; ++index) {
    const StoreGroups::Group& group = stores.groups[index];
    while ((until_done ? group.unwritten : group.unread) > 0) {
      thread.machine->sleep(thread, stores.waiting, {"wait_stores", site});
    }
  }
  thread.view.known.raise({stores.read, wanted});
  thread.view.known.raise({agent, wanted});
}

}  // namespace tilesieve::hw
