#include "hw/sim/seam/launch.hpp"

#include <cstring>
#include <optional>

#include "hw/environment.hpp"
#include "hw/sim/machine.hpp"

namespace tilesieve::hw {
namespace {

using namespace sim;

Options default_options() {
  return {.seed = static_cast<std::uint64_t>(integer_setting("TILESIEVE_SIM_SEED", 0, 0)),
          .multiprocessors = usable_multiprocessors(Options{}.multiprocessors),
          .find_races = integer_setting("TILESIEVE_SIM_CHECKS", 0, 1) != 0};
}

}  // namespace

sim::LaunchRunner sim::run_launch = [](const Grid& grid, Session& session) {
  Machine(grid, session).run();
};

void sim::run_grid(const Grid& grid) {
  if (grid.blocks < 1) {
    throw Error(Error::Kind::kRuntime, text(grid.name, ": a launch of ", grid.blocks, " blocks"));
  }
  const int cluster = grid.options.cluster_blocks;
  if (cluster < 1 || cluster > 8 || grid.blocks % cluster != 0) {
    throw Error(Error::Kind::kRuntime,
                text(grid.name, ": a launch of ", grid.blocks, " blocks in clusters of ", cluster));
  }
  std::optional<Session> own;
  Session* session = Session::current();
  if (session == nullptr) session = &own.emplace(default_options());
  run_launch(grid, *session);
}

int multiprocessor_count() {
  const Session* session = Session::current();
  return session != nullptr ? session->options().multiprocessors
                            : default_options().multiprocessors;
}

void zero_async(void* data, std::size_t bytes, Stream /*stream*/) {
  Session* session = Session::current();
  if (session != nullptr && session->has_regions() && bytes > 0) {
    Session::Region* region = session->nearest_region(data);
    if (!region->shadow || !region->holds(data, bytes)) {
      throw Fault(Hazard::kOutOfBounds, "zero_async reaches outside every tensor that is written");
    }
    region->shadow->mark_written(region->offset_of(data), bytes);
  }
  std::memset(data, 0, bytes);
}

}  // namespace tilesieve::hw
