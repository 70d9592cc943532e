// The settings that both sides of the seam take from the environment.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "core/errors.hpp"

namespace tilesieve::hw {

// `otherwise`, if the variable is unset or empty.
inline std::int64_t integer_setting(const char* name, std::int64_t least, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return otherwise;
  const char* end = text + std::strlen(text);
  std::int64_t value = 0;
  const auto [stop, error] = std::from_chars(text, end, value);
  if (error != std::errc() || stop != end || value < least) {
    fail_value(name, " must be an integer of at least ", least, ", got '", text, "'");
  }
  return value;
}

// `count`, or TILESIEVE_SMS if that is lower.
inline int usable_multiprocessors(int count) {
  return static_cast<int>(
      std::min<std::int64_t>(integer_setting("TILESIEVE_SMS", 1, count), count));
}

}  // namespace tilesieve::hw
