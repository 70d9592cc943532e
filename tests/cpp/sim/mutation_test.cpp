// Proof that the checks can fail: each synchronisation point of the real kernels is removed or
// weakened in turn, and the simulator must report it. A mutant may survive only if the comment at
// its line says why:
//
//   // Survives "skip sync_warp": the reason.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "hw/sim/fault.hpp"
#include "lab/check/kernel_under_test.hpp"

namespace tilesieve::lab {
namespace {

using hw::sim::Mutation;
using hw::sim::text;

struct Mutant {
  Mutation mutation;
  std::vector<const CheckCase*> cases;  // those that reach its line, the quickest first
  bool explained = false;
  std::string caught_as;
};

template <class Work>
void in_parallel(std::size_t count, Work work) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> workers(std::clamp(std::thread::hardware_concurrency(), 1U, 8U));
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      for (std::size_t index = next++; index < count; index = next++) work(index);
    });
  }
}

// The mutation's line, and the comment lines right above it.
bool is_explained(const Mutation& mutation) {
  std::ifstream source(TILESIEVE_SOURCE_DIR "/" + mutation.file);
  std::string context;
  std::string line;
  for (int number = 1; number <= mutation.line && std::getline(source, line); ++number) {
    const std::size_t start = line.find_first_not_of(' ');
    const bool is_comment = start != std::string::npos && line.compare(start, 2, "//") == 0;
    context += line;
    if (!is_comment && number != mutation.line) context.clear();
  }
  const std::size_t marker = context.find("Survives ");
  return marker != std::string::npos &&
         context.find(text('"', name_of(mutation.damage), '"'), marker) != std::string::npos;
}

std::vector<const CheckCase*> cases_of(const std::string& kernel) {
  std::multimap<std::size_t, const CheckCase*> by_cost;
  for (const KernelUnderTest& tested : kernels_under_test()) {
    if (!tested.distinct || tested.kernel() != kernel) continue;
    for (std::size_t i = 0; i < tested.cases.size(); ++i) by_cost.emplace(i, &tested.cases[i]);
  }
  std::vector<const CheckCase*> cases;
  for (const auto& [cost, which] : by_cost) cases.push_back(which);
  return cases;
}

std::vector<Mutant> mutants_of(const std::string& kernel) {
  const std::vector<const CheckCase*> cases = cases_of(kernel);
  std::vector<std::set<Mutation>> reached(cases.size());
  in_parallel(cases.size(), [&](std::size_t i) {
    hw::sim::Session session(options_for_seed(0));
    EXPECT_NO_THROW(run_case(*cases[i], session)) << "unmutated, on " << cases[i]->name;
    reached[i] = session.possible_mutations();
  });
  std::map<Mutation, std::vector<const CheckCase*>> reaching;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    for (const Mutation& mutation : reached[i]) reaching[mutation].push_back(cases[i]);
  }
  std::vector<Mutant> mutants;
  mutants.reserve(reaching.size());
  for (const auto& [mutation, its] : reaching) {
    mutants.push_back({mutation, its, is_explained(mutation)});
  }
  return mutants;
}

// Happens-before needs no lucky schedule, so each case gets just one. An explained mutant runs on a
// sample of its cases, to catch explanations that no longer hold.
void hunt(Mutant& mutant) {
  const std::size_t stride = mutant.explained ? 5 : 1;
  for (std::size_t i = 0; i < mutant.cases.size(); i += stride) {
    hw::sim::Options options = options_for_seed(i);
    options.mutation = mutant.mutation;
    hw::sim::Session session(options);
    try {
      run_case(*mutant.cases[i], session);
    } catch (const hw::sim::Fault& fault) {
      mutant.caught_as = name_of(fault.hazard());
      if (std::getenv("TILESIEVE_SHOW_MUTANTS") != nullptr) {
        std::cout << text(mutant.mutation, '\n', fault.what(), "\n\n");
      }
      return;
    }
  }
}

class Mutants : public testing::TestWithParam<std::string> {};

TEST_P(Mutants, AreReportedOrExplained) {
  std::vector<Mutant> mutants = mutants_of(GetParam());
  ASSERT_FALSE(HasFailure());
  // The planner's threads share nothing.
  ASSERT_TRUE(!mutants.empty() || GetParam() == "planner");
  in_parallel(mutants.size(), [&](std::size_t i) { hunt(mutants[i]); });

  std::map<std::string, int> tally;
  for (const Mutant& mutant : mutants) {
    const bool survived = mutant.caught_as.empty();
    ++tally[survived ? "survived" : mutant.caught_as];
    if (survived && !mutant.explained) {
      ADD_FAILURE() << mutant.mutation
                    << " survives. Remove the call, or say above it why it stays:"
                    << "\n  // Survives \"" << name_of(mutant.mutation.damage) << "\": ...";
    } else if (!survived && mutant.explained) {
      ADD_FAILURE() << mutant.mutation << " is said to survive, but is caught as "
                    << mutant.caught_as;
    }
  }
  std::cout << GetParam() << ": " << mutants.size() << " mutants";
  for (const auto& [outcome, count] : tally) std::cout << "; " << count << ' ' << outcome;
  std::cout << '\n';
}

std::set<std::string> kernels() {
  std::set<std::string> names;
  for (const KernelUnderTest& tested : kernels_under_test()) names.insert(tested.kernel());
  return names;
}

INSTANTIATE_TEST_SUITE_P(Kernels, Mutants, testing::ValuesIn(kernels()),
                         [](const auto& kernel) { return kernel.param; });

}  // namespace
}  // namespace tilesieve::lab
