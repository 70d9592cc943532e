// What the simulator throws when a kernel is wrong.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>

#include "hw/types.hpp"
#include "tilesieve/error.hpp"

namespace tilesieve::hw::sim {

enum class Hazard : std::uint8_t {
  kRace,
  kMissingFence,
  kRegistersInFlight,
  kByteCount,
  kPhase,
  kDeadlock,
  kUnwritten,
  kOutOfBounds,
  kUnfinished,
  kMisuse,
  kNotModelled,  // a refusal: the kernel may be right, but the simulator cannot tell
};

const char* name_of(Hazard hazard);

class Fault : public Error {
 public:
  Fault(Hazard hazard, const std::string& report)
      : Error(Kind::kRuntime, report), hazard_(hazard) {}

  [[nodiscard]] Hazard hazard() const { return hazard_; }

 private:
  Hazard hazard_;
};

// The file from the project's root, if it lies in the project, and the line.
std::string file_of(Site site);
std::ostream& operator<<(std::ostream& out, Site site);

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace tilesieve::hw::sim
