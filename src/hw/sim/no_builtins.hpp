// Comes first in instrumented code. The standard library names these builtins, which the compiler
// would expand in place, out of the simulator's sight.
#pragma once

#include <string.h>  // NOLINT(*-deprecated-headers)

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming)
#define __builtin_memcpy(...) ::memcpy(__VA_ARGS__)
#define __builtin_memmove(...) ::memmove(__VA_ARGS__)
#define __builtin_memset(...) ::memset(__VA_ARGS__)
// NOLINTEND(*-reserved-identifier, *-identifier-naming)
