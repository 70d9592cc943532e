// Predicts how long a product takes, well enough to put its candidates in order. Two times compete:
// that of the busiest SM, which each back end models, and that of memory.
#pragma once

#include <initializer_list>

#include "gemm/problem.hpp"
#include "gemm/schedule/variant.hpp"

namespace tilesieve::gemm {

struct Card {
  int multiprocessors;
  double memory_bytes_per_microsecond;  // as published; 0 if unknown
  double l2_bytes;
};

// A grouped product's routing is not known here, so these three suppose a random one.
double matrices_in_use(const Problem& problem);
double tokens_per_matrix(const Problem& problem);
double block_count(const Problem& problem, const Variant& variant, const Schedule& schedule);

// For all that must come from memory or go there, if the blocks run in so many waves.
double memory_microseconds(const Problem& problem, const Variant& variant, const Schedule& schedule,
                           const Card& card, double waves);

// Times that are alike do not overlap perfectly.
double soft_maximum(std::initializer_list<double> times);

namespace sm80 {
double predict_microseconds(const Problem& problem, const Variant& variant,
                            const Schedule& schedule, const Card& card);
}  // namespace sm80

namespace sm90 {
double predict_microseconds(const Problem& problem, const Variant& variant,
                            const Schedule& schedule, const Card& card);
}  // namespace sm90

}  // namespace tilesieve::gemm
