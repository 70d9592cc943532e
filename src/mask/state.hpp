// What a Mask holds: hidden rows for each key or a grid of cells, and the plans made from them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/buffer.hpp"
#include "mask/routines.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve::mask {

// Where a mask's data lies, on the host or on a device.
struct Contents {
  const void* values = nullptr;  // HiddenRows for each key, or the grid of cells
  std::span<const Bitmap> bitmaps{};
  bool scattered = false;  // see is_scattered; it only chooses a tile
};

// All that the host knows of a mask. It never changes, since captured graphs depend on it.
struct Form {
  int batch = 1;
  int heads = 1;
  std::optional<int> q_len;
  int kv_len = 0;
  bool causal = false;   // on top of the hidden rows; it joins each call's band
  bool one_run = false;  // every key's rows are laid out by visible_only_to
  int cells_down = 0;    // none in an interval mask

  [[nodiscard]] bool has_cells() const { return cells_down > 0; }
  [[nodiscard]] int cells_across() const { return ceil_div(kv_len, kCellSide); }
  [[nodiscard]] std::int64_t slice_count() const { return std::int64_t{batch} * heads; }
  [[nodiscard]] std::int64_t key_count() const { return slice_count() * kv_len; }
  [[nodiscard]] std::int64_t cell_count() const {
    return slice_count() * cells_across() * cells_down;
  }
  // Of Contents::values.
  [[nodiscard]] std::size_t bytes() const {
    return has_cells() ? sizeof(int) * cell_count() : sizeof(HiddenRows) * key_count();
  }
  [[nodiscard]] Cells cells(const Contents& contents) const {
    return {static_cast<const int*>(contents.values), contents.bitmaps.data(), cells_across(),
            cells_down};
  }
  friend bool operator==(const Form&, const Form&) = default;
};

// "[2, 1, any, 4096]".
std::string shape_text(const Form& form);

// For cells on the host.
Contents cell_contents(const Form& form, std::span<const int> grid,
                       std::span<const Bitmap> bitmaps);

// Throws for a mask too large to hold.
Form checked(const Form& form);

// A mask's data, and the right to read it on one queue while this object lives.
struct ContentsInUse {
  Contents contents;
  Buffer::Use use;
};

// A plan, and the right to read it on one queue while this object lives.
struct PlanInUse {
  Plan plan;
  Buffer::Use values;
  Buffer::Use storage;
};

// See verdict.hpp. The address is null in a mask without one.
struct VerdictInUse {
  int* address;
  Buffer::Use use;
};

// Queues given to it are on its device, which is the current one.
class State {
 public:
  // The contents are not initialised.
  State(const Form& form, std::size_t bitmap_count, const Queue& queue);

  // `contents` lie on the host or on `device`.
  static Mask from_contents(const Form& form, const Contents& contents, Device device,
                            Stream stream);
  static Mask from_rule(const Form& form, const Rule& rule, Device device, Stream stream);
  // Cells, even if intervals could hold them: finding that out would wait for the GPU.
  static Mask from_whole_cells(const Pattern& pattern, const Routines& routines, Device device,
                               Stream stream);
  static Mask wrap(std::shared_ptr<State> state) { return Mask(std::move(state)); }
  static State& of(const Mask& mask) { return *mask.state_; }

  [[nodiscard]] const Form& form() const { return form_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::uint64_t version() const { return version_; }
  [[nodiscard]] bool is_scattered() const { return scattered_; }

  [[nodiscard]] ContentsInUse read(const Queue& queue) const;

  // Only interval masks can have a verdict. One that was given one keeps it.
  [[nodiscard]] bool has_verdict() const { return has_verdict_; }
  [[nodiscard]] VerdictInUse read_verdict(const Queue& queue) const;
  [[nodiscard]] VerdictInUse write_verdict(const Queue& queue);

  // Copies `source`, on the host or on this device, and drops the plans.
  void assign(const Contents& source, const Queue& queue);
  void count_overwrite() { ++version_; }

  // `call` has its lengths, tile and band set; this adds the mask's own part.
  [[nodiscard]] Plan outline(Plan call, const Contents& contents) const;

  // Plans `call`'s outline with `routines`, or finds that plan made already.
  PlanInUse plan(const Plan& call, const Routines& routines, const Queue& queue);

 private:
  struct CachedPlan {
    Plan plan;
    const Routines* routines;
    std::uint64_t capture;
    std::shared_ptr<Buffer> storage;
  };

  // These two need the lock, or a state that is not yet shared.
  void allocate(std::size_t bitmap_count, const Queue& queue);
  [[nodiscard]] Contents contents() const;

  const Form form_;
  const Device device_;
  std::atomic<std::uint64_t> version_ = 0;
  std::atomic<bool> has_verdict_ = false;
  std::atomic<bool> scattered_ = false;

  mutable std::mutex mutex_;
  std::shared_ptr<Buffer> values_;  // followed by the bitmaps, or by the fill's scratch memory
  std::size_t bitmap_count_ = 0;
  std::size_t bitmap_room_ = 0;
  mutable bool in_graph_ = false;  // then the values must stay where they are
  std::vector<CachedPlan> plans_;  // the most recently used last
  bool written_by_graph_;          // then any replay may change the values, unseen by the host
};

}  // namespace tilesieve::mask
