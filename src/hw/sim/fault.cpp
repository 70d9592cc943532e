#include "hw/sim/fault.hpp"

#include <array>
#include <filesystem>

#include "hw/sim/source_line.hpp"

namespace tilesieve::hw::sim {

const char* name_of(Hazard hazard) {
  constexpr std::array kNames = {"race",           "missing fence", "registers in flight",
                                 "byte count",     "phase",         "deadlock",
                                 "unwritten read", "out of bounds", "unfinished work",
                                 "misuse",         "not modelled"};
  return kNames.at(static_cast<std::size_t>(hazard));
}

std::string file_of(Site site) {
  std::string path = std::filesystem::path(located(site).file).lexically_normal().generic_string();
  std::size_t start = 0;
  for (const char* folder : {"/src/", "/tests/", "/examples/"}) {
    const std::size_t found = path.rfind(folder);
    if (found != std::string::npos) start = std::max(start, found + 1);
  }
  return path.substr(start);
}

std::ostream& operator<<(std::ostream& out, Site site) {
  if (site.file == nullptr) return out << "an assignment";
  return out << file_of(site) << ':' << located(site).line;
}

}  // namespace tilesieve::hw::sim
