#include "lab/check/checker.hpp"

#include "hw/sim/fault.hpp"
#include "lab/check/kernel_under_test.hpp"

namespace tilesieve::lab {
namespace {

using hw::sim::Fault;
using hw::sim::Session;

class SimulatedChecker final : public Checker {
 public:
  [[nodiscard]] std::vector<VariantInfo> variants() const override {
    std::vector<VariantInfo> all;
    for (const KernelUnderTest& tested : kernels_under_test()) {
      all.push_back({tested.name, tested.distinct});
      for (const CheckCase& which : tested.cases) all.back().cases.push_back(which.name);
    }
    return all;
  }

  [[nodiscard]] std::optional<Finding> check(int variant, int which_case, std::uint64_t first_seed,
                                             int seeds) const override {
    const KernelUnderTest& tested = kernels_under_test().at(variant);
    std::optional<std::uint64_t> first_digest;
    for (int i = 0; i < seeds; ++i) {
      const std::uint64_t seed = first_seed + i;
      Session session(options_for_seed(seed));
      try {
        const std::uint64_t digest = run_case(tested.cases.at(which_case), session);
        if (!first_digest) first_digest = digest;
        if (tested.repeatable && digest != *first_digest) {
          return Finding{"unrepeatable",
                         hw::sim::text("unrepeatable result: seeds ", first_seed, " and ", seed,
                                       " give different bits"),
                         seed};
        }
      } catch (const Fault& fault) {
        return Finding{name_of(fault.hazard()), fault.what(), seed};
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::vector<BankRow> banks(int variant, int which_case) const override {
    return banks_of([&] {
      run_case(kernels_under_test().at(variant).cases.at(which_case), *Session::current());
    });
  }

  [[nodiscard]] std::vector<BankRow> banks_of(const std::function<void()>& work) const override {
    Session session({.find_races = false, .count_banks = true});
    work();
    std::vector<BankRow> rows;
    for (const auto& [line, cost] : session.banks()) {
      rows.push_back({line.kernel, line.file, line.line, line.instruction, cost.instructions,
                      cost.wavefronts, cost.conflicts});
    }
    return rows;
  }
};

}  // namespace

extern "C" TILESIEVE_API const Checker* tilesieve_sim_checker() {
  static const SimulatedChecker checker;
  return &checker;
}

}  // namespace tilesieve::lab
