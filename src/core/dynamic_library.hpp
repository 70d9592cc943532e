// A library that is installed beside this one, is loaded on first use, and stays loaded.
#pragma once

#include <filesystem>

namespace tilesieve {

class DynamicLibrary {
 public:
  static std::filesystem::path path_of(const char* file_name);

  // `contents` says what the library holds, for the error if it cannot be loaded.
  DynamicLibrary(const char* file_name, const char* contents);

  // The address of one of its `extern "C"` exports. Throws if the name is missing.
  [[nodiscard]] void* symbol(const char* name) const;

 private:
  std::filesystem::path path_;
  void* handle_;
};

}  // namespace tilesieve
