#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "attention/cpu/tile_math.hpp"
#include "tilesieve/error.hpp"

namespace tilesieve::attn::cpu {
namespace {

// The widest comes last.
std::vector<const TileMath*> runnable_tile_maths() {
  std::vector<const TileMath*> runnable{&kPortableMath};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    runnable.push_back(&kAvx2Math);
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    runnable.push_back(&kAvx512Math);
  }
#endif
  return runnable;
}

}  // namespace

const TileMath& chosen_tile_math() {
  static const std::vector<const TileMath*> runnable = runnable_tile_maths();
  const char* const wanted = std::getenv("TILESIEVE_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return *runnable.back();

  std::string names;
  for (const TileMath* math : runnable) {
    if (std::string_view(wanted) == math->name) return *math;
    names += (names.empty() ? "" : ", ") + std::string(math->name);
  }
  throw Error(Error::Kind::kValue, "TILESIEVE_CPU_ISA is '" + std::string(wanted) +
                                       "'; this processor accepts " + names);
}

}  // namespace tilesieve::attn::cpu
