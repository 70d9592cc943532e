// The judge itself: the conversions and the accuracy rule. Python's tests hold the reference's
// values against PyTorch's.
#include <cmath>

#include "core/float16.hpp"
#include "scenario.hpp"

namespace tilesieve::test {
namespace {

template <class Element>
void expect_nearest_even(std::uint16_t infinity) {
  for (std::uint16_t bits = 0; bits < infinity; ++bits) {
    const float low = to_float(Element{bits});
    const bool is_last = bits + 1 == infinity;
    const auto neighbour = static_cast<std::uint16_t>(is_last ? bits - 1 : bits + 1);
    const float middle = low + std::abs(to_float(Element{neighbour}) - low) / 2;
    ASSERT_EQ(from_float<Element>(low).bits, bits);
    ASSERT_EQ(from_float<Element>(-low).bits, bits | 0x8000);
    ASSERT_EQ(from_float<Element>(std::nextafter(middle, 0.F)).bits, bits);
    ASSERT_EQ(from_float<Element>(middle).bits, bits + bits % 2);
    ASSERT_EQ(from_float<Element>(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(to_float(from_float<Element>(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(to_float(from_float<Element>(NAN))));
}

TEST(Conversions, RoundToNearestEven) {
  expect_nearest_even<BFloat16>(0x7F80);
  expect_nearest_even<Float16>(0x7C00);
  EXPECT_EQ(to_float(BFloat16{0xC040}), -3);
  EXPECT_EQ(to_float(Float16{0x7BFF}), 65504);
  EXPECT_EQ(to_float(Float16{1}), 0x1p-24F);
}

TEST(AccuracyRule, RejectsAWindowThatIsOneKeyOff) {
  const Results wrong = Call({.window = {101, 0}}, Backend::kCpu).forward_and_backward();
  const Call right({.window = {100, 0}}, Backend::kCpu);
  const lab::AttentionCase attention = right.reference_case(true);
  const lab::Expectation expectation = lab::expect(attention, lab::Sample::everything(attention));
  ASSERT_EQ(expectation.size(), 5U);
  for (const auto& [name, expected] : expectation) {
    EXPECT_GT(largest_error(wrong.at(name), expected.values), expected.tolerance) << name;
  }
}

}  // namespace
}  // namespace tilesieve::test
