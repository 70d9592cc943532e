#include "hw/sim/banks.hpp"

#include <algorithm>

#include "hw/sim/fault.hpp"
#include "hw/sim/source_line.hpp"

namespace tilesieve::hw::sim {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

bool takes_part(const WarpAccess& access, int lane) { return (access.lanes >> lane & 1) != 0; }

// Whether every lane asks for the same address as the lane `distance` from it.
bool lanes_pair_up(const WarpAccess& access, int distance) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (takes_part(access, lane) && takes_part(access, lane ^ distance) &&
        access.addresses[lane] != access.addresses[lane ^ distance]) {
      return false;
    }
  }
  return true;
}

// A wavefront carries 128 bytes, so wide accesses go a half or a quarter of the warp at a time.
// A load whose neighbouring lanes share their addresses serves twice as many.
int lanes_served_together(const WarpAccess& access) {
  const bool paired =
      access.op == SharedOp::kLoad && (lanes_pair_up(access, 1) || lanes_pair_up(access, 2));
  return std::min(kWarpSize, kBanks * kBankBytes / access.width * (paired ? 2 : 1));
}

// A bank gives one word a wavefront, to any number of lanes.
int wavefronts_for(const WarpAccess& access, int first_lane, int lanes) {
  std::vector<std::uint32_t> words;
  for (int lane = first_lane; lane < first_lane + lanes; ++lane) {
    if (!takes_part(access, lane)) continue;
    for (int byte = 0; byte < access.width; byte += kBankBytes) {
      words.push_back((access.addresses[lane] + byte) / kBankBytes);
    }
  }
  std::ranges::sort(words);
  words.erase(std::ranges::unique(words).begin(), words.end());
  std::array<int, kBanks> demand{};
  for (const std::uint32_t word : words) ++demand[word % kBanks];
  return std::ranges::max(demand);
}

}  // namespace

BankCost cost_of(const WarpAccess& access) {
  BankCost cost{.instructions = 1};
  const int together = lanes_served_together(access);
  for (int lane = 0; lane < kWarpSize; lane += together) {
    const int wavefronts = wavefronts_for(access, lane, together);
    cost.wavefronts += wavefronts;
    cost.conflicts += std::max(wavefronts - 1, 0);
  }
  return cost;
}

std::string instruction_name(SharedOp op, int width) {
  if (op == SharedOp::kLoadMatrices) return "ldmatrix.x4";
  if (op == SharedOp::kStoreMatrices) return "stmatrix.x4";
  if (op == SharedOp::kAsyncCopy) return text("cp.async.", 8 * width);
  if (op == SharedOp::kAtomic) return text("atom.", 8 * width);
  return text(op == SharedOp::kLoad ? "ld." : "st.", 8 * width);
}

void BankRecorder::record(Site site, SharedOp op, int width, int lane, std::uint32_t address) {
  Line& line = lines_[{site.file, site.line, op, width}];
  const int index = line.counts[lane]++;
  if (index == std::ssize(line.instructions)) line.instructions.push_back({op, width});
  line.instructions[index].lanes |= 1U << lane;
  line.instructions[index].addresses[lane] = address;
}

void BankRecorder::flush(const char* kernel, BankTable& table) {
  for (const auto& [key, line] : lines_) {
    const auto& [file, number, op, width] = key;
    const Site site = located({file, number});
    BankCost& total = table[{kernel, file_of(site), site.line, instruction_name(op, width)}];
    for (const WarpAccess& access : line.instructions) {
      const BankCost cost = cost_of(access);
      total.instructions += cost.instructions;
      total.wavefronts += cost.wavefronts;
      total.conflicts += cost.conflicts;
    }
  }
  lines_.clear();
}

}  // namespace tilesieve::hw::sim
