// Throws an Error whose message is its arguments, streamed one after another.
#pragma once

#include <sstream>

#include "tilesieve/error.hpp"

namespace tilesieve {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, const Parts&... parts) {
  std::ostringstream message;
  message.imbue(std::locale::classic());
  (message << ... << parts);
  throw Error(kind, message.str());
}

template <class... Parts>
[[noreturn]] void fail_value(const Parts&... parts) {
  fail(Error::Kind::kValue, parts...);
}

template <class... Parts>
[[noreturn]] void fail_type(const Parts&... parts) {
  fail(Error::Kind::kType, parts...);
}

template <class... Parts>
[[noreturn]] void fail_runtime(const Parts&... parts) {
  fail(Error::Kind::kRuntime, parts...);
}

}  // namespace tilesieve
