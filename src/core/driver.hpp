#pragma once

#include <string>

namespace tilesieve {

// Why `gpus()` is empty, and the cure if there is one. Nothing if there are GPUs.
const std::string& why_no_gpu();

}  // namespace tilesieve
