#include "lab/inputs.hpp"

#include "core/float16.hpp"

namespace tilesieve::lab {
namespace {

// Output `index` of the SplitMix64 generator (Steele, Lea and Flood) that starts from `state`.
std::uint64_t split_mix(std::uint64_t state, std::uint64_t index) {
  std::uint64_t bits = state + (index + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
  return bits ^ bits >> 31;
}

int sum_of_quarters(std::uint64_t bits) {
  constexpr std::uint64_t kEven = 0x0000FFFF0000FFFFU;
  const std::uint64_t pairs = (bits & kEven) + (bits >> 16 & kEven);
  return static_cast<int>((pairs & 0xFFFFFFFFU) + (pairs >> 32));
}

// Integer arithmetic and one multiplication: no math library has a say.
float gaussian(std::uint64_t state, std::uint64_t index) {
  constexpr int kMean = 4 * 0xFFFF;
  constexpr float kInverseDeviation = 1.22474487F / 65536;  // sqrt(12 / 8) over the range
  const int sum = sum_of_quarters(split_mix(state, 2 * index)) +
                  sum_of_quarters(split_mix(state, 2 * index + 1));
  return static_cast<float>(sum - kMean) * kInverseDeviation;
}

}  // namespace

void fill_gaussian(void* data, DType dtype, std::int64_t count, std::uint64_t seed) {
  const std::uint64_t state = split_mix(seed, 0);
  with_float_element(dtype, [&]<class Element>(Element) {
    auto* const values = static_cast<Element*>(data);
#pragma omp parallel for if (count > 1 << 16)
    for (std::int64_t index = 0; index < count; ++index) {
      values[index] = from_float<Element>(gaussian(state, index));
    }
  });
}

}  // namespace tilesieve::lab
