// How shared memory's 32 banks serve one instruction of a warp.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "hw/types.hpp"

namespace tilesieve::hw::sim {

enum class SharedOp : std::uint8_t {
  kLoad,
  kStore,
  kLoadMatrices,
  kStoreMatrices,
  kAsyncCopy,
  kAtomic
};

struct WarpAccess {
  SharedOp op;
  int width;                // bytes for each lane
  std::uint32_t lanes = 0;  // a bit for each that takes part
  std::array<std::uint32_t, kWarpSize> addresses{};
};

struct BankCost {
  std::int64_t instructions = 0;
  std::int64_t wavefronts = 0;
  std::int64_t conflicts = 0;  // wavefronts beyond the fewest that the instruction can take
};

BankCost cost_of(const WarpAccess& access);

// "ld.128", "stmatrix.x4" and so on.
std::string instruction_name(SharedOp op, int width);

struct BankLine {
  std::string kernel;
  std::string file;
  int line;
  std::string instruction;
  friend auto operator<=>(const BankLine&, const BankLine&) = default;
};

using BankTable = std::map<BankLine, BankCost>;

// Lanes run one after another, so a warp's instructions have to be put together again: between two
// points where the warp meets, the lanes' n-th accesses from one line are one instruction.
class BankRecorder {
 public:
  void record(Site site, SharedOp op, int width, int lane, std::uint32_t address);
  void flush(const char* kernel, BankTable& table);

 private:
  struct Line {
    std::array<int, kWarpSize> counts{};
    std::vector<WarpAccess> instructions;
  };

  std::map<std::tuple<const char*, int, SharedOp, int>, Line> lines_;
};

}  // namespace tilesieve::hw::sim
