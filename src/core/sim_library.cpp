#include "core/sim_library.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <iomanip>

#include "core/errors.hpp"

namespace tilesieve {
namespace {

namespace fs = std::filesystem;

// Taken at load time, while a relative path to this library still holds.
const fs::path kOwnFolder = [] {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&has_sim_library), &self) == 0) return fs::path();
  std::error_code ignored;
  return fs::absolute(self.dli_fname, ignored).parent_path();
}();

fs::path library_path() {
  const char* folder = std::getenv("TILESIEVE_LIBRARY_DIR");
  return (folder != nullptr && *folder != '\0' ? folder : kOwnFolder) / "libtilesieve_sim.so";
}

}  // namespace

bool has_sim_library() {
  std::error_code ignored;
  return fs::exists(library_path(), ignored);
}

void require_simulable(double tiles, std::string_view problem) {
  constexpr int kMaxTiles = 16384;
  if (tiles <= kMaxTiles) return;
  fail_value("backend 'sim' takes at most ", kMaxTiles, " tiles of 128 x 128, but ", problem,
             " makes ", std::fixed, std::setprecision(0), tiles,
             ": use a smaller problem, or backend 'cpu'");
}

void* sim_symbol(const char* name) {
  static void* const library = [] {
    void* opened = dlopen(library_path().c_str(), RTLD_NOW | RTLD_LOCAL);
    if (opened == nullptr) fail_runtime("the simulator could not be loaded: ", dlerror());
    return opened;
  }();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail_runtime(library_path(), " is from another build: it lacks ", name);
  return symbol;
}

}  // namespace tilesieve
