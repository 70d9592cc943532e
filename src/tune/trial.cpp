#include "tune/trial.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>
#include <random>

#include "gemm/axes.hpp"
#include "gemm/cpu/elements.hpp"
#include "gemm/schedule/cost_model.hpp"

namespace tilesieve::tune {
namespace {

using gemm::kStepDepth;
using gemm::Numbers;
using gemm::Operand;

constexpr int kPatternLength = 131'071;
constexpr int kMaxCopies = 64;
constexpr int kSampledRows = 48;
constexpr int kSamplesPerRow = 12;
constexpr float kSpread = 64;  // of the operands: a card draws less power on tamer data

using ValueTable = std::array<double, 256>;

const ValueTable& values_of(DType dtype) {
  return *with_float8_element(dtype, []<class Format>(Format) {
    static const ValueTable kValues = [] {
      ValueTable values;
      for (int bits = 0; bits < std::ssize(values); ++bits) {
        values[bits] = to_float(Format{static_cast<std::uint8_t>(bits)});
      }
      return values;
    }();
    return &kValues;
  });
}

// Drawing and rounding a number costs far more than picking one of these.
auto gaussian_bytes(DType dtype, unsigned seed) {
  std::minstd_rand random(seed);
  std::normal_distribution<float> gaussian(0, kSpread);
  std::array<std::uint8_t, 4096> pool{};
  for (std::uint8_t& bits : pool) gemm::cpu::store_element(&bits, dtype, 0, gaussian(random));
  return [pool, random]() mutable { return pool[random() % pool.size()]; };
}

auto numbers_near_one(unsigned seed) {
  return [random = std::minstd_rand(seed)]() mutable {
    return std::uniform_real_distribution<float>(0.5, 1.5)(random);
  };
}

// The relative L2 error that rounding explains. A misplaced tile or scale is far above it.
double tolerance_for(const gemm::Problem& problem) {
  if (gemm::is_float8(problem.out.dtype)) return 0.1;
  // The tensor cores' own sums lose more the longer they run.
  return 0.01 + (problem.summation == gemm::Summation::kFast ? problem.k * 1e-6 : 0);
}

}  // namespace

template <class T>
void Trial::Patterned<T>::fill(Bench& bench, const std::function<T()>& draw, std::int64_t count) {
  std::int64_t filled = std::min<std::int64_t>(count, kPatternLength);
  period = filled;
  pattern.resize(period + kStepDepth);
  std::generate_n(pattern.begin(), period, draw);
  for (int i = 0; i < kStepDepth; ++i) pattern[period + i] = pattern[i];
  data = reinterpret_cast<T*>(bench.allocate(count * sizeof(T)));
  bench.copy(data, pattern.data(), filled * sizeof(T));
  for (; filled < count; filled *= 2) {
    bench.copy(data + filled, data, std::min(filled, count - filled) * sizeof(T));
  }
}

Trial::Trial(const gemm::Engine& engine, const gemm::Problem& model, Bench& bench)
    : engine_(engine), bench_(bench), problem_(model) {
  gemm::Problem& p = problem_;
  const std::int64_t pitch = round_up(std::max(p.k, 1), 16);
  const std::int64_t weight_bytes = pitch * p.n * p.batch;
  bytes_per_copy_ = weight_bytes * (p.gated ? 2 : 1);
  const auto copies_of = [&](double bytes) {
    return static_cast<int>(
        std::clamp<double>(std::ceil(bench.rotation_bytes() / bytes), 1, kMaxCopies));
  };
  weight_copies_ = copies_of(bytes_per_copy_);
  copies_ = copies_of(bytes_per_copy_ * (gemm::matrices_in_use(p) / p.batch));
  const std::int64_t rows = std::int64_t{p.m} * (p.grouped ? 1 : p.batch);
  const std::int64_t batch_rows = p.grouped ? 0 : p.m;
  tokens_.fill(bench, gaussian_bytes(p.a.matrix.dtype, 1), pitch * rows);
  weights_.fill(bench, gaussian_bytes(p.b.matrix.dtype, 2), bytes_per_copy_ * weight_copies_);
  p.a.matrix = {tokens_.data, p.a.matrix.dtype, pitch * batch_rows, pitch};
  p.b.matrix = {weights_.data, p.b.matrix.dtype, pitch * p.n, pitch};
  p.up.matrix = gemm::advanced(p.b.matrix, p.gated ? weight_bytes : 0);
  p.out = {bench.allocate(rows * p.n * size_of(p.out.dtype)), p.out.dtype, batch_rows * p.n, p.n};
  make_factors();
  if (p.grouped) make_routings();
  if (const std::size_t bytes = engine.workspace_bytes(p)) workspace_ = bench.allocate(bytes);
}

// Tokens go to experts at random, and some experts are a few times as popular as others.
void Trial::make_routings() {
  const gemm::Problem& p = problem_;
  std::minstd_rand random(4);
  std::lognormal_distribution<double> draw_popularity(0, 0.5);
  for (int copy = 0; copy < copies_; ++copy) {
    std::vector<double> popularity(p.batch);
    std::ranges::generate(popularity, [&] { return draw_popularity(random); });
    std::discrete_distribution<int> draw_expert(popularity.begin(), popularity.end());
    std::vector<std::int32_t> counts(p.batch);
    for (int token = 0; token < p.m; ++token) ++counts[draw_expert(random)];
    std::partial_sum(counts.begin(), counts.end(), std::back_inserter(ends_));
  }
  const std::size_t bytes = ends_.size() * sizeof(std::int32_t);
  std::byte* ends = bench_.allocate(bytes);
  bench_.copy(ends, ends_.data(), bytes);
  problem_.routing = {reinterpret_cast<const std::int32_t*>(ends)};
}

// The outputs come out near 1, where neither an activation nor FP8 saturates.
void Trial::make_factors() {
  gemm::Problem& p = problem_;
  const bool has_bias = p.has_bias();
  factors_.fill(bench_, numbers_near_one(3), std::int64_t{p.m + p.n + 4} * std::max(p.steps(), 1));
  const auto numbers = [&](int offset, int row_shift, int steps) {
    return Numbers{.data = factors_.data + offset,
                   .row_shift = row_shift,
                   .row_stride = steps,
                   .step_stride = steps > 1 ? 1 : 0};
  };
  const float normaliser = 1 / (kSpread * kSpread * std::sqrt(std::max<float>(p.k, 1)));
  p.a.factors = {.row_scale = {.constant = normaliser}};
  if (p.summation == gemm::Summation::kScaled) p.a.factors.step_scale = numbers(0, 0, p.steps());
  for (const int offset : {1, 2}) {
    gemm::Factors& factors = (offset == 1 ? p.b : p.up).factors = {};
    if (p.summation == gemm::Summation::kScaled) {
      factors.step_scale = numbers(offset, 7, p.steps());
    } else {
      factors.row_scale = numbers(offset, 0, 1);
    }
    if (has_bias) factors.bias = numbers(offset + 2, 0, 1);
  }
  p.out_scale = gemm::kOnes;
}

void Trial::enqueue(const gemm::Choice& choice, int call) const {
  gemm::Problem problem = problem_;
  for (Operand* weights : {&problem.b, &problem.up}) {
    weights->matrix = gemm::advanced(weights->matrix, call % weight_copies_ * bytes_per_copy_);
  }
  if (problem.grouped) problem.routing.ends += call % copies_ * problem.batch;
  engine_.multiply(problem, choice, workspace_, bench_.stream());
}

double Trial::number_at(const Numbers& numbers, int batch, int row, int step) const {
  if (numbers.data == nullptr) return numbers.constant;
  return *factors_.at(numbers.data, numbers.index(batch, row, step));
}

double Trial::product_at(const Operand& weights, int batch, int m, int n) const {
  const Operand& a = problem_.a;
  const ValueTable& token_values = values_of(a.matrix.dtype);
  const ValueTable& weight_values = values_of(weights.matrix.dtype);
  double sum = 0;
  for (int step = 0; step < problem_.steps(); ++step) {
    const int first = step * kStepDepth;
    const std::uint8_t* x = tokens_.at(a.matrix.data, a.matrix.index(batch, m, first));
    const std::uint8_t* w = weights_.at(weights.matrix.data, weights.matrix.index(batch, n, first));
    const double part = std::transform_reduce(
        x, x + std::min(kStepDepth, problem_.k - first), w, 0.0, std::plus(),
        [&](std::uint8_t i, std::uint8_t j) { return token_values[i] * weight_values[j]; });
    sum += part * number_at(a.factors.step_scale, batch, m, step) *
           number_at(weights.factors.step_scale, batch, n, step);
  }
  return sum * number_at(a.factors.row_scale, batch, m, 0) *
             number_at(weights.factors.row_scale, batch, n, 0) +
         number_at(weights.factors.bias, batch, n, 0);
}

bool Trial::computes_correctly(const gemm::Choice& choice) const {
  const gemm::Problem& p = problem_;
  const std::int64_t rows = std::int64_t{p.m} * (p.grouped ? 1 : p.batch);
  std::vector<std::byte> row_bytes(static_cast<std::size_t>(p.n) * size_of(p.out.dtype));
  constexpr int kNanInEveryFormat = 0xFF;
  bench_.fill(p.out.data, kNanInEveryFormat, rows * row_bytes.size());
  enqueue(choice, 0);

  std::mt19937 random(p.n);
  double squared_error = 0;
  double squared_size = 0;
  const std::int64_t sampled = std::min<std::int64_t>(kSampledRows, rows);
  for (std::int64_t sample = 0; sample < sampled; ++sample) {
    const std::int64_t row = sample * (rows - 1) / std::max<std::int64_t>(sampled - 1, 1);
    const auto batch = static_cast<int>(
        p.grouped ? std::upper_bound(ends_.begin(), ends_.begin() + p.batch, row) - ends_.begin()
                  : row / p.m);
    const auto m = static_cast<int>(row % p.m);
    bench_.copy(row_bytes.data(), gemm::advanced(p.out, row * p.n).data, row_bytes.size());
    const auto got = [&](int n) {
      return gemm::cpu::load_element(row_bytes.data(), p.out.dtype, n);
    };
    for (int n = 0; n < p.n; ++n) {
      if (std::isnan(got(n))) return false;
    }
    for (int i = 0; i < kSamplesPerRow; ++i) {
      const int n = i == 0 ? p.n - 1 : static_cast<int>(random() % p.n);
      double expected = gemm::cpu::activate(p.activation, product_at(p.b, batch, m, n));
      if (p.gated) expected *= product_at(p.up, batch, m, n);
      squared_error += std::pow(got(n) - expected, 2);
      squared_size += expected * expected;
    }
  }
  return std::sqrt(squared_error) <= tolerance_for(p) * std::sqrt(squared_size);
}

}  // namespace tilesieve::tune
