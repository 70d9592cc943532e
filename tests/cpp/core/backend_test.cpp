// Which back end serves which card, on made-up cards.
#include "core/backend.hpp"

#include <gtest/gtest.h>

#include <string>

#include "tilesieve/error.hpp"

namespace tilesieve {
namespace {

// The back end's name, or the error's message.
std::string outcome(Backend wanted, int capability, const Needs& needs = {}) {
  const GpuInfo gpu{Device::cuda(1), "Some Card", capability};
  try {
    return std::string(backend_name(choose_backend_for(wanted, &gpu, needs)));
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(Backends, KeepTheirNumbers) {
  int number = 0;
  for (const char* name : {"auto", "sm90", "cpu", "sim", "sm80"}) {
    EXPECT_EQ(static_cast<int>(backend_from_name(name)), number++);
  }
}

TEST(Backends, AutoTakesSm80WhereverSm90CannotRun) {
  EXPECT_EQ(outcome(Backend::kAuto, 90), "sm90");
  EXPECT_EQ(outcome(Backend::kSm80, 90), "sm80");
  for (const int capability : {80, 86, 89, 100, 120}) {
    EXPECT_EQ(outcome(Backend::kAuto, capability), "sm80") << capability;
  }
}

TEST(Backends, ARefusalNamesTheCardAndWhatItCanRun) {
  EXPECT_EQ(outcome(Backend::kSm90, 120),
            "backend 'sm90' cannot serve these tensors on cuda:1: it needs a Hopper GPU, and this "
            "one is Some Card (compute capability 12.0). Back ends that can: 'sm80'");
  EXPECT_EQ(outcome(Backend::kAuto, 75),
            "backend 'sm80' cannot serve these tensors on cuda:1: it needs a GPU of compute "
            "capability 8.0 or later, and this one is Some Card (compute capability 7.5). Back "
            "ends that can: none");
}

TEST(Backends, ACallMayAskForALaterCard) {
  const Needs needs{.sm80_from = 89, .sm80_rule = "FP8 needs 8.9"};
  EXPECT_EQ(outcome(Backend::kAuto, 89, needs), "sm80");
  EXPECT_NE(outcome(Backend::kAuto, 86, needs).find("FP8 needs 8.9, and this one is Some Card"),
            std::string::npos);
}

}  // namespace
}  // namespace tilesieve
