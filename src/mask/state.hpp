// What a Mask holds: hidden rows for each key, and the plans made from them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/buffer.hpp"
#include "mask/routines.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve::mask {

// All that the host knows of a mask. It never changes, since captured graphs depend on it.
struct Form {
  int batch = 1;
  int heads = 1;
  std::optional<int> q_len;
  int kv_len = 0;
  bool causal = false;   // on top of the hidden rows; it joins each call's band
  bool one_run = false;  // every key's rows are laid out by visible_only_to

  [[nodiscard]] std::int64_t key_count() const { return std::int64_t{batch} * heads * kv_len; }
  [[nodiscard]] std::size_t bytes() const { return sizeof(HiddenRows) * key_count(); }
  friend bool operator==(const Form&, const Form&) = default;
};

// "[2, 1, any, 4096]".
std::string shape_text(const Form& form);

// A plan, and the right to read it on one queue while this object lives.
struct PlanInUse {
  Plan plan;
  Buffer::Use values;
  Buffer::Use storage;
};

// Queues given to it are on its device, which is the current one.
class State {
 public:
  // The values are not initialised.
  State(const Form& form, const Queue& queue);

  static Mask from_rule(const Form& form, const Rule& rule, Device device, Stream stream);
  static Mask wrap(std::shared_ptr<State> state) { return Mask(std::move(state)); }
  static State& of(const Mask& mask) { return *mask.state_; }

  [[nodiscard]] const Form& form() const { return form_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::uint64_t version() const { return version_; }
  [[nodiscard]] HiddenRows* values() const { return static_cast<HiddenRows*>(values_->data()); }

  [[nodiscard]] Buffer::Use read(const Queue& queue) const {
    return {values_, Access::kRead, queue};
  }

  // Sets the values from `source`, on the host or on this device, and drops the plans.
  void assign(const void* source, const Queue& queue);
  void count_overwrite() { ++version_; }

  // `call` has its lengths, tile and band set; this adds the mask's own part.
  [[nodiscard]] Plan outline(Plan call) const;

  // Plans `outline(call)` with `routines`, or finds that plan made already.
  PlanInUse plan(const Plan& call, const Routines& routines, const Queue& queue);

 private:
  struct CachedPlan {
    Plan plan;
    const Routines* routines;
    std::uint64_t capture;
    std::shared_ptr<Buffer> storage;
  };

  const Form form_;
  const Device device_;
  const std::shared_ptr<Buffer> values_;
  std::atomic<std::uint64_t> version_ = 0;

  std::mutex mutex_;
  std::vector<CachedPlan> plans_;  // the most recently used last
  bool written_by_graph_;          // then any replay may change the values, unseen by the host
};

}  // namespace tilesieve::mask
