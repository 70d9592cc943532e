#include "core/sim_library.hpp"

#include <filesystem>
#include <iomanip>

#include "core/dynamic_library.hpp"
#include "core/errors.hpp"

namespace tilesieve {
namespace {

constexpr const char* kFileName = "libtilesieve_sim.so";

}  // namespace

bool has_sim_library() {
  std::error_code ignored;
  return std::filesystem::exists(DynamicLibrary::path_of(kFileName), ignored);
}

void require_simulable(double tiles, std::string_view problem) {
  constexpr int kMaxTiles = 16384;
  if (tiles <= kMaxTiles) return;
  fail_value("backend 'sim' takes at most ", kMaxTiles, " tiles of 128 x 128, but ", problem,
             " makes ", std::fixed, std::setprecision(0), tiles,
             ": use a smaller problem, or backend 'cpu'");
}

void* sim_symbol(const char* name) {
  static const DynamicLibrary library(kFileName, "the simulator");
  return library.symbol(name);
}

}  // namespace tilesieve
