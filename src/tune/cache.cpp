#include "tune/cache.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "tilesieve/fp8_tuning.hpp"

namespace tilesieve::tune {
namespace {

// Another M's choice is taken while it is predicted to be within this factor of the default.
constexpr double kBorrowingLimit = 1.1;
constexpr std::size_t kMaxRememberedDecisions = 1 << 16;

// All that a decision depends on, without the strings of a Key: every call builds one.
using Signature = std::array<std::int64_t, 15>;

Signature signature_of(const gemm::Engine& engine, const gemm::Problem& p) {
  const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
  return {p.m,
          p.n,
          p.k,
          p.batch,
          reinterpret_cast<std::intptr_t>(&engine),
          number(p.a.matrix.dtype),
          number(p.b.matrix.dtype),
          number(p.out.dtype),
          number(p.scaling),
          number(p.summation),
          number(p.activation),
          number(p.gated),
          number(p.grouped),
          number(p.has_bias()),
          number(p.batch_invariant)};
}

// Older files tell apart tiles that pair their steps, as now all do that can.
std::string current_name(std::string variant) {
  constexpr std::string_view kPaired = "_paired";
  if (const std::size_t at = variant.find(kPaired); at != std::string::npos)
    variant.erase(at, kPaired.size());
  return variant;
}

using FileStamp = std::array<std::int64_t, 4>;

FileStamp stamp_of(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return {static_cast<std::int64_t>(status.st_ino), status.st_size, status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec};
}

class Cache {
 public:
  // Recursive, since a warning handler may call the library.
  using Lock = std::unique_lock<std::recursive_mutex>;

  // The cache at today's path, for as long as `lock` is held.
  static Cache& current(Lock& lock) {
    static std::recursive_mutex mutex;
    static std::map<std::string, Cache> caches;
    const std::string path = fp8::tuning_cache_path();
    lock = Lock(mutex);
    return caches.try_emplace(path, path).first->second;
  }

  explicit Cache(std::string path) : path_(std::move(path)) {}

  Decision decide(const gemm::Engine& engine, const gemm::Problem& problem) {
    const Signature signature = signature_of(engine, problem);
    if (const auto found = decisions_.find(signature); found != decisions_.end()) {
      return found->second;
    }
    refresh();
    if (decisions_.size() >= kMaxRememberedDecisions) decisions_.clear();
    return decisions_[signature] = decide_afresh(engine, problem);
  }

  std::optional<Entry> find(const gemm::Engine& engine, const gemm::Problem& problem) {
    refresh();
    if (decide(engine, problem).source != Source::kEntry) return {};
    return entries_.at(key_of(engine, problem));
  }

  void record(const Key& key, const Entry& entry) {
    entries_.insert_or_assign(key, entry);
    decisions_.clear();
    const FileStamp before = stamp_of(path_);
    save_entry(path_, key, entry);
    if (stamp_of(path_) == before) unsaved_.insert_or_assign(key, entry);
  }

 private:
  void refresh() {
    const FileStamp stamp = stamp_of(path_);
    if (stamp == stamp_) return;
    stamp_ = stamp;
    entries_ = load_entries(path_);
    for (const auto& [key, entry] : unsaved_) entries_.insert_or_assign(key, entry);
    decisions_.clear();
  }

  [[nodiscard]] Decision decide_afresh(const gemm::Engine& engine,
                                       const gemm::Problem& problem) const {
    const std::vector<gemm::Candidate> candidates = engine.candidates(problem);
    Key key = key_of(engine, problem);
    const std::int64_t bucket = std::exchange(key.m, 1);
    const auto first = entries_.lower_bound(key);
    key.m = gemm::kMaxLength;
    std::vector<Entries::const_iterator> tuned;
    for (auto entry = first, end = entries_.upper_bound(key); entry != end; ++entry) {
      tuned.push_back(entry);
    }
    std::ranges::stable_sort(tuned, {}, [&](const auto& entry) {
      return std::abs(std::log(static_cast<double>(entry->first.m) / bucket));
    });

    for (const auto& entry : tuned) {
      const std::string name = current_name(entry->second.variant);
      const auto named = std::ranges::find_if(candidates, [&](const gemm::Candidate& candidate) {
        return engine.name_of(candidate.choice) == name;
      });
      if (named == candidates.end()) continue;
      if (entry->first.m == bucket) return {named->choice, Source::kEntry};
      if (named->microseconds > kBorrowingLimit * candidates[0].microseconds) break;
      return {named->choice, Source::kNearestEntry};
    }
    return {candidates[0].choice};
  }

  std::string path_;
  FileStamp stamp_{};
  Entries entries_;
  Entries unsaved_;
  std::map<Signature, Decision> decisions_;
};

const char* variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

}  // namespace

Decision decide(const gemm::Engine& engine, const gemm::Problem& problem) {
  Cache::Lock lock;
  return Cache::current(lock).decide(engine, problem);
}

std::optional<Entry> find_entry(const gemm::Engine& engine, const gemm::Problem& problem) {
  Cache::Lock lock;
  return Cache::current(lock).find(engine, problem);
}

void record(const Key& key, const Entry& entry) {
  Cache::Lock lock;
  Cache::current(lock).record(key, entry);
}

}  // namespace tilesieve::tune

std::string tilesieve::fp8::tuning_cache_path() {
  if (const char* path = tune::variable("TILESIEVE_CACHE")) return path;
  const char* folder = tune::variable("XDG_CACHE_HOME");
  if (folder != nullptr && *folder == '/') return std::string(folder) + "/tilesieve/gemm.json";
  const char* home = tune::variable("HOME");
  return std::string(home != nullptr ? home : ".") + "/.cache/tilesieve/gemm.json";
}
