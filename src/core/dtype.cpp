#include "core/dtype.hpp"

#include <array>
#include <ostream>

namespace tilesieve {

std::string_view name_of(DType dtype) {
  static constexpr std::array<std::string_view, 12> kNames{
      "bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2",
      "bool",     "uint8",   "int8",    "int16",   "int32",         "int64"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "an unknown dtype";
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

}  // namespace tilesieve
