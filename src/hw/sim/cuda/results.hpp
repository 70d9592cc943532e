// What a CUDA program tells `tilesieve check` and `tilesieve banks`: records in the file that
// TILESIEVE_SIM_RESULTS names, or else on standard error. Each field ends in a zero byte, and each
// record in a further 0x1e.
#pragma once

#include <string>

#include "hw/sim/banks.hpp"
#include "hw/sim/fault.hpp"

namespace tilesieve::hw::sim::cuda {

void report_launch(const char* kernel, const BankTable& banks);

// Both end the program.
[[noreturn]] void report_fault(const Fault& fault);
[[noreturn]] void report_host_fault(Hazard hazard, Site site, const std::string& what);

}  // namespace tilesieve::hw::sim::cuda
