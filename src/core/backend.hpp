// Which back end serves a call.
#pragma once

#include <limits>
#include <string_view>

#include "tilesieve/runtime.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve {

// What a call asks of a back end.
struct Needs {
  static constexpr int kNoCard = std::numeric_limits<int>::max();

  // Unless empty, why only the CPU will do: "q is float32".
  std::string_view cpu_only;
  // The least compute capability on which sm80 serves the call, and the rule in words.
  int sm80_from = 80;
  std::string_view sm80_rule = "it needs a GPU of compute capability 8.0 or later";
};

// Resolves kAuto for tensors on `device`. A back end that cannot serve them is an error, which
// lists those that can.
Backend choose_backend(Backend wanted, Device device, const Needs& needs = {});

// The same for tensors on `gpu`, or on the CPU if that is null.
Backend choose_backend_for(Backend wanted, const GpuInfo* gpu, const Needs& needs);

// Whose source kSim runs: kSm90, unless TILESIEVE_SIM_KERNELS names kSm80.
Backend simulated_backend();

}  // namespace tilesieve
