#include "hw/sim/cuda/results.hpp"

#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace tilesieve::hw::sim::cuda {
namespace {

std::ofstream& results_file() {
  static std::ofstream file([] {
    const char* path = std::getenv("TILESIEVE_SIM_RESULTS");
    return path != nullptr ? path : "/dev/stderr";
  }());
  return file;
}

template <class... Fields>
void write_record(const Fields&... fields) {
  std::ofstream& file = results_file();
  ((file << fields << '\0'), ...);
  if (!(file << '\x1e' << std::flush)) {
    std::perror("the simulator cannot write its results");
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace

void report_launch(const char* kernel, const BankTable& banks) {
  write_record("launch", kernel);
  for (const auto& [line, cost] : banks) {
    write_record("banks", line.kernel, line.file, line.line, line.instruction, cost.instructions,
                 cost.wavefronts, cost.conflicts);
  }
}

void report_fault(const Fault& fault) {
  write_record("fault", name_of(fault.hazard()), fault.what());
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

void report_host_fault(Hazard hazard, Site site, const std::string& what) {
  report_fault({hazard, text(name_of(hazard), ": ", site, ": ", what)});
}

}  // namespace tilesieve::hw::sim::cuda
