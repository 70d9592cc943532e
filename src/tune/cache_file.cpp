#include "tune/cache_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>
#include <system_error>
#include <thread>
#include <utility>

#include "tilesieve/fp8_tuning.hpp"

namespace tilesieve::tune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Entry, variant, microseconds, default_variant,
                                   default_microseconds, candidates)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Key, m, n, k, batch, a, b, out, scaling, epilogue, accumulate,
                                   batch_invariant, device, kernels)

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kFormatVersion = 1;
constexpr std::uintmax_t kLargestFile = 256 << 20;
constexpr auto kLockPatience = std::chrono::seconds(30);

struct Warnings {
  std::mutex mutex;
  std::function<void(const std::string&)> handler;
} warnings;

[[noreturn]] void fail_with_errno() { throw std::system_error(errno, std::generic_category()); }

fs::path with_suffix(fs::path path, const std::string& suffix) { return path += suffix; }

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags)
      : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (number_ < 0) fail_with_errno();
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  // The system releases the lock when its holder ends, however that happens.
  void lock() const {
    const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
    while (flock(number_, LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK && errno != EINTR) fail_with_errno();
      if (std::chrono::steady_clock::now() > deadline) {
        throw std::runtime_error("another process has held its lock for 30 seconds");
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  void write_durably(std::string_view text) const {
    while (!text.empty()) {
      const ssize_t written = write(number_, text.data(), text.size());
      if (written < 0 && errno != EINTR) fail_with_errno();
      if (written > 0) text.remove_prefix(written);
    }
    if (fsync(number_) != 0) fail_with_errno();
  }

 private:
  int number_;
};

struct Contents {
  Entries entries;
  bool damaged = false;
};

bool add_entry(const Json& object, Entries& entries) {
  try {
    entries.insert_or_assign(object.get<Key>(), object.get<Entry>());
    return true;
  } catch (const Json::exception&) {
    return false;
  }
}

// Throws for a file that is not this code's to replace.
Contents read(const fs::path& path) {
  if (!fs::exists(path)) return {};
  if (!fs::is_regular_file(path)) throw std::runtime_error("it is not a regular file");
  if (fs::file_size(path) > kLargestFile) throw std::runtime_error("it is larger than 256 MB");
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_with_errno();
  const std::string text(std::istreambuf_iterator<char>(file), {});

  Contents contents;
  const Json root = Json::parse(text, nullptr, false);
  const bool has_version = root.contains("version") && root["version"].is_number_integer();
  if (has_version && root["version"] != kFormatVersion) {
    throw std::runtime_error("it has format version " + root["version"].dump() +
                             ", and this tilesieve reads version " +
                             std::to_string(kFormatVersion));
  }
  if (has_version && root.contains("entries") && root["entries"].is_array()) {
    for (const Json& object : root["entries"]) {
      if (!add_entry(object, contents.entries)) contents.damaged = true;
    }
    return contents;
  }
  contents.damaged = true;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    add_entry(Json::parse(line.substr(0, line.rfind('}') + 1), nullptr, false), contents.entries);
  }
  return contents;
}

std::string text_of(const Entries& entries) {
  std::string text = "{\"version\": " + std::to_string(kFormatVersion) + ", \"entries\": [";
  const char* separator = "\n  ";
  for (const auto& [key, entry] : entries) {
    Json object = key;
    object.update(Json(entry));
    text += std::exchange(separator, ",\n  ");
    text += object.dump(-1, ' ', false, Json::error_handler_t::replace);
  }
  return text + "\n]}\n";
}

fs::path unused_name_beside(const fs::path& path) {
  fs::path aside = with_suffix(path, ".damaged");
  for (int n = 2; fs::exists(aside); ++n) aside = with_suffix(path, ".damaged" + std::to_string(n));
  return aside;
}

// Returns the name under which a damaged file was kept, if there was one.
std::optional<fs::path> merge_into(const fs::path& given, const Entries& additions) {
  const fs::path path = fs::weakly_canonical(fs::absolute(given));  // a link stays a link
  fs::create_directories(path.parent_path());
  const bool exists = fs::exists(path);
  if (exists && !fs::is_regular_file(path)) throw std::runtime_error("it is not a regular file");
  // A rename would replace even a file that its owner has protected.
  if (exists && (fs::status(path).permissions() & fs::perms::owner_write) == fs::perms::none) {
    throw std::runtime_error("it is read-only");
  }
  const Descriptor lock(with_suffix(path, ".lock"), O_RDWR | O_CREAT);
  lock.lock();
  Contents contents = read(path);
  if (!contents.damaged && additions.empty()) return {};
  for (const auto& [key, entry] : additions) contents.entries.insert_or_assign(key, entry);

  const fs::path draft = with_suffix(path, ".new");
  fs::remove(draft);
  Descriptor(draft, O_WRONLY | O_CREAT | O_EXCL).write_durably(text_of(contents.entries));
  if (exists) fs::permissions(draft, fs::status(path).permissions());
  std::optional<fs::path> aside;
  if (contents.damaged) fs::copy_file(path, aside.emplace(unused_name_beside(path)));
  fs::rename(draft, path);
  return aside;
}

// `failure` ends the sentence that begins with the file's name.
void update(const fs::path& path, const Entries& additions, const std::string& failure) {
  std::string message;
  try {
    const auto aside = merge_into(path, additions);
    if (!aside) return;
    message = "was damaged. It is kept as " + aside->string() +
              ", and the entries that could be read are still in use";
  } catch (const std::exception& error) {
    message = failure + ": " + error.what();
  }
  warn("the tuning cache " + path.string() + " " + message);
}

}  // namespace

Entries load_entries(const fs::path& path) {
  Contents contents;
  try {
    contents = read(path);
  } catch (const std::exception& error) {
    warn("the tuning cache " + path.string() + " is ignored: " + error.what());
  }
  if (contents.damaged) update(path, {}, "is damaged, and could not be repaired");
  return contents.entries;
}

void save_entry(const fs::path& path, const Key& key, const Entry& entry) {
  update(path, {{key, entry}}, "could not be saved, so this result ends with the process");
}

void warn(const std::string& message) {
  std::unique_lock lock(warnings.mutex);
  const auto handler = warnings.handler;
  lock.unlock();
  if (handler) return handler(message);
  std::fprintf(stderr, "tilesieve: warning: %s\n", message.c_str());
}

}  // namespace tilesieve::tune

void tilesieve::fp8::set_warning_handler(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(tune::warnings.mutex);
  tune::warnings.handler = std::move(handler);
}
