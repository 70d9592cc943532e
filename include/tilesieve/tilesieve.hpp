// The whole public API.
#pragma once

#include "tilesieve/allocator.hpp"
#include "tilesieve/attention.hpp"
#include "tilesieve/error.hpp"
#include "tilesieve/fp8.hpp"
#include "tilesieve/fp8_tuning.hpp"
#include "tilesieve/mask.hpp"
#include "tilesieve/prefixes.hpp"
#include "tilesieve/runtime.hpp"
#include "tilesieve/serving.hpp"
#include "tilesieve/tensor.hpp"
