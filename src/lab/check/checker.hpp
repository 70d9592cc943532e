// `tilesieve check` and `tilesieve banks`, as the simulator's library offers them to the main one.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tilesieve::lab {

struct VariantInfo {
  std::string name;
  bool distinct;  // no earlier variant synchronises in the same way
  std::vector<std::string> cases;
};

struct Finding {
  std::string hazard;
  std::string report;
  std::uint64_t seed;
};

struct BankRow {
  std::string kernel;
  std::string file;
  int line;
  std::string instruction;
  std::int64_t instructions;
  std::int64_t wavefronts;
  std::int64_t conflicts;
};

// Variants and cases are indices into variants(). Calls are safe from several threads.
class Checker {
 public:
  virtual ~Checker() = default;

  [[nodiscard]] virtual std::vector<VariantInfo> variants() const = 0;

  // Runs one case under consecutive seeds, up to its first fault.
  [[nodiscard]] virtual std::optional<Finding> check(int variant, int which_case,
                                                     std::uint64_t first_seed, int seeds) const = 0;

  [[nodiscard]] virtual std::vector<BankRow> banks(int variant, int which_case) const = 0;

  // Counts whatever `work` runs on the simulator, from the calling thread.
  [[nodiscard]] virtual std::vector<BankRow> banks_of(const std::function<void()>& work) const = 0;
};

// The simulator's library exports a function of this name that returns its `const Checker*`.
inline constexpr const char* kCheckerSymbol = "tilesieve_sim_checker";

}  // namespace tilesieve::lab
