// How the launches of one host thread are simulated, and what was learnt from them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "hw/sim/banks.hpp"
#include "hw/sim/mutation.hpp"
#include "hw/sim/shadow.hpp"

namespace tilesieve::hw::sim {

struct Options {
  std::uint64_t seed = 0;
  int multiprocessors = 2;  // what multiprocessor_count returns
  int resident_blocks = 2;  // further blocks start as these finish
  bool find_races = true;
  bool ordered_sums = true;  // whether bulk_add in an order that may vary counts as a race
  bool count_banks = false;
  std::optional<Mutation> mutation;
};

enum class Contents : std::uint8_t { kInput, kUnwritten, kWritten };

// While one exists, it governs its thread's launches. Without one they take the default options.
class Session {
 public:
  struct Region {
    const std::byte* data;
    std::size_t bytes;
    std::optional<Shadow> shadow;  // none for an input, which nothing may write
    std::string name;

    // Negative before the region.
    [[nodiscard]] std::ptrdiff_t offset_of(const void* address) const {
      return static_cast<const std::byte*>(address) - data;
    }
    [[nodiscard]] std::size_t distance_to(const void* address) const;
    [[nodiscard]] bool holds(const void* address, std::size_t size) const {
      const auto offset = static_cast<std::size_t>(offset_of(address));
      return offset <= bytes && size <= bytes - offset;
    }
  };

  explicit Session(Options options = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // Null if the thread has none.
  static Session* current();

  // Kernels may reach no global memory but declared tensors, and may not write an input. Unwritten
  // memory is filled with NaN. Only the library's own kernels may run with none declared, and then
  // their global accesses are not checked.
  void declare(const std::string& name, const void* data, std::size_t bytes, Contents contents);

  // Throws a Fault unless kernels have written all of the tensor declared at `data`.
  void require_written(const void* data);

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const BankTable& banks() const { return banks_; }

  // Every mutation that the launches so far could have suffered.
  [[nodiscard]] std::set<Mutation> possible_mutations() const;

  // The rest is for the simulator.
  bool suffers(Damage damage, Site site);
  [[nodiscard]] bool has_regions() const { return !regions_.empty(); }
  Region* nearest_region(const void* address);  // null if there is none
  void forget_region(const void* data) { regions_.erase(static_cast<const std::byte*>(data)); }
  void start_counting_banks() { options_.count_banks = true; }
  void forget_accesses();
  BankTable& banks() { return banks_; }

 private:
  Options options_;
  Session* outer_;
  std::map<const std::byte*, Region> regions_;
  std::map<std::tuple<const char*, int, Damage>, bool> mutated_;
  BankTable banks_;
};

// What memory holds before it is written: NaN in every floating-point format.
inline constexpr int kPoison = 0xff;

}  // namespace tilesieve::hw::sim
