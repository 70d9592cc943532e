// The cache on disk: versioned JSON, one entry a line. Nothing here throws for a bad file or
// folder: a product must still run, so each trouble becomes a warning that names the file.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "tune/key.hpp"

namespace tilesieve::tune {

struct Entry {
  std::string variant;
  double microseconds = 0;
  std::string default_variant;
  double default_microseconds = 0;
  int candidates = 0;
};

using Entries = std::map<Key, Entry>;

// A damaged file is renamed, and the entries that can still be read take its place.
Entries load_entries(const std::filesystem::path& path);

// Under a lock: reads the file again, adds the entry, and renames a new file into place. So a
// concurrent or killed run loses no entry that was finished.
void save_entry(const std::filesystem::path& path, const Key& key, const Entry& entry);

// Through the handler of `fp8::set_warning_handler`.
void warn(const std::string& message);

}  // namespace tilesieve::tune
