#include "core/dynamic_library.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "core/errors.hpp"

namespace tilesieve {
namespace {

namespace fs = std::filesystem;

// Taken at load time, while a relative path to this library still holds.
const fs::path kOwnFolder = [] {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&DynamicLibrary::path_of), &self) == 0) return fs::path();
  std::error_code ignored;
  return fs::absolute(self.dli_fname, ignored).parent_path();
}();

}  // namespace

fs::path DynamicLibrary::path_of(const char* file_name) {
  const char* folder = std::getenv("TILESIEVE_LIBRARY_DIR");
  return (folder != nullptr && *folder != '\0' ? folder : kOwnFolder) / file_name;
}

DynamicLibrary::DynamicLibrary(const char* file_name, const char* contents)
    : path_(path_of(file_name)), handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail_runtime(contents, " could not be loaded: ", dlerror());
}

void* DynamicLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail_runtime(path_, " is from another build: it lacks ", name);
  return address;
}

}  // namespace tilesieve
