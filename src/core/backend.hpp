// Which back end serves a call.
#pragma once

#include <string_view>

#include "tilesieve/tensor.hpp"

namespace tilesieve {

// Resolves kAuto for tensors on `device`. A back end that cannot serve them is an error, which
// lists those that can. `cpu_only`, unless empty, says why no other will do: "q is float32".
Backend choose_backend(Backend wanted, Device device, std::string_view cpu_only = {});

}  // namespace tilesieve
