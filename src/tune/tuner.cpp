#include "tune/tuner.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "core/errors.hpp"
#include "tune/cache.hpp"
#include "tune/trial.hpp"

namespace tilesieve::tune {
namespace {

// Candidates predicted to be this much slower than the favourite are not timed.
constexpr double kPruningFactor = 1.3;
constexpr int kMinCandidates = 4;
constexpr int kMaxCandidates = 24;
constexpr double kFirstRoundMicroseconds = 40'000;  // the list ends early for slow products
constexpr double kMeasurementMicroseconds = 400;    // enough calls are timed together to fill this
constexpr int kMaxCalls = 64;
constexpr int kFinalists = 4;
constexpr int kFinalRounds = 5;

struct Contender {
  gemm::Choice choice;
  std::function<double()> stopwatch;
  bool is_default = false;
  double microseconds = 0;
};

int calls_per_measurement(double predicted_microseconds, int copies) {
  const double wanted = std::ceil(kMeasurementMicroseconds / predicted_microseconds);
  return round_up(static_cast<int>(std::clamp<double>(wanted, 1, kMaxCalls)), copies);
}

// In turns, since a card's clock drifts as it warms.
void time_finalists(std::vector<Contender>& finalists, int calls) {
  std::vector<std::vector<double>> times(finalists.size());
  for (int round = 0; round < kFinalRounds; ++round) {
    for (std::size_t i = 0; i < finalists.size(); ++i) times[i].push_back(finalists[i].stopwatch());
  }
  for (std::size_t i = 0; i < finalists.size(); ++i) {
    std::ranges::sort(times[i]);
    finalists[i].microseconds = times[i][kFinalRounds / 2] / calls;
  }
  std::ranges::stable_sort(finalists, {}, &Contender::microseconds);
}

double to_hundredths(double value) { return std::round(value * 100) / 100; }

}  // namespace

Entry search(const gemm::Engine& engine, const gemm::Problem& problem, Device device) {
  const std::vector<gemm::Candidate> candidates = engine.candidates(problem);
  const double predicted = candidates[0].microseconds;
  const std::unique_ptr<Bench> bench = Bench::on(device);
  const Trial trial(engine, problem, *bench);
  const int calls = calls_per_measurement(predicted, trial.copies());

  std::vector<Contender> waiting;
  double spent = 0;
  for (const auto& [choice, microseconds] : candidates) {
    const bool enough = microseconds > kPruningFactor * predicted ||
                        std::ssize(waiting) >= kMaxCandidates || spent > kFirstRoundMicroseconds;
    if (enough && std::ssize(waiting) >= kMinCandidates) break;
    auto stopwatch = bench->stopwatch([&trial, calls, choice = choice] {
      for (int call = 0; call < calls; ++call) trial.enqueue(choice, call);
    });
    const double elapsed = stopwatch();
    spent += elapsed;
    waiting.push_back({choice, std::move(stopwatch), waiting.empty(), elapsed / calls});
  }
  Entry entry{.default_variant = engine.name_of(waiting[0].choice),
              .candidates = static_cast<int>(waiting.size())};

  // The default stays first, so that it is among the first finalists.
  std::ranges::stable_sort(waiting.begin() + 1, waiting.end(), {}, &Contender::microseconds);
  for (auto next = waiting.begin(); next != waiting.end();) {
    const auto end = next + std::min<std::ptrdiff_t>(kFinalists, waiting.end() - next);
    std::vector<Contender> finalists(std::exchange(next, end), end);
    time_finalists(finalists, calls);
    for (const Contender& finalist : finalists) {
      if (finalist.is_default) entry.default_microseconds = to_hundredths(finalist.microseconds);
    }
    for (const Contender& finalist : finalists) {
      entry.variant = engine.name_of(finalist.choice);
      entry.microseconds = to_hundredths(finalist.microseconds);
      if (trial.computes_correctly(finalist.choice)) return entry;
      warn("variant " + entry.variant + " gave a wrong result while tuning, and was passed over");
    }
  }
  fail_runtime("no variant gave a right result for M=", problem.m, ", N=", problem.n,
               ", K=", problem.k, " on ", engine.device_name());
}

fp8::TuningResult tune(const gemm::Engine& engine, gemm::Problem problem, Device device,
                       bool again) {
  // Two searches at once would spoil each other's times.
  static std::recursive_mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  problem.m = static_cast<int>(bucket_of(problem.m, problem.grouped));
  const std::optional<Entry> cached = again ? std::nullopt : find_entry(engine, problem);
  const Entry entry = cached ? *cached : search(engine, problem, device);
  if (!cached) record(key_of(engine, problem), entry);
  return {problem.m,
          entry.variant,
          entry.microseconds,
          entry.default_variant,
          entry.default_microseconds,
          entry.candidates,
          cached.has_value()};
}

}  // namespace tilesieve::tune
