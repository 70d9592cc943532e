#include "mask/state.hpp"

#include <algorithm>
#include <sstream>
#include <string>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/late_errors.hpp"
#include "mask/band.hpp"
#include "mask/bitmaps/scattered.hpp"

namespace tilesieve::mask {
namespace {

constexpr std::size_t kMaxPlans = 16;

// A captured mask cannot move, so it has room for the bitmaps of one that may overwrite it.
std::size_t room_for(std::size_t bitmap_count, const Form& form) {
  constexpr std::size_t kLeast = 4096;
  return std::max(bitmap_count, std::min<std::size_t>(std::max(2 * bitmap_count, kLeast),
                                                      form.cell_count() + kUniformBitmaps));
}

std::size_t bitmaps_offset(const Form& form) { return round_up(form.bytes(), Buffer::kAlignment); }

// In an interval mask: after the values and the fill's scratch memory.
std::size_t verdict_offset(const Form& form) {
  return form.bytes() + fill_scratch_bytes(form.batch, form.kv_len);
}

int* verdict_in(const Buffer& values, const Form& form) {
  return reinterpret_cast<int*>(static_cast<std::byte*>(values.data()) + verdict_offset(form));
}

}  // namespace

// Broadcast inputs can describe more keys than any machine holds.
Form checked(const Form& form) {
  const auto slices = static_cast<double>(form.slice_count());
  if (slices * std::max(form.kv_len, 1) > 0x1p36 || slices > INT32_MAX) {
    fail_value("a mask of shape ", shape_text(form), " is too large to hold");
  }
  if (slices * form.cells_across() * form.cells_down > kMaxCells) {
    fail_value("a mask of shape ", shape_text(form),
               " is too large to hold as a pattern, which may have 2^30 cells of 64 by 64 pairs");
  }
  return form;
}

Contents cell_contents(const Form& form, std::span<const int> grid,
                       std::span<const Bitmap> bitmaps) {
  Contents contents{grid.data(), bitmaps};
  contents.scattered = is_scattered(form.cells(contents), form.slice_count(), bitmaps.size());
  return contents;
}

std::string shape_text(const Form& form) {
  std::ostringstream text;
  text << '[' << form.batch << ", " << form.heads << ", "
       << (form.q_len ? std::to_string(*form.q_len) : "any") << ", " << form.kv_len << ']';
  return text.str();
}

State::State(const Form& form, std::size_t bitmap_count, const Queue& queue)
    : form_(checked(form)), device_(queue.device), written_by_graph_(queue.capture != 0) {
  if (is_gpu(device_)) raise_late_errors();
  allocate(bitmap_count, queue);
}

void State::allocate(std::size_t bitmap_count, const Queue& queue) {
  const std::size_t room = form_.has_cells() ? room_for(bitmap_count, form_) : 0;
  values_ = Buffer::allocate(form_.has_cells() ? bitmaps_offset(form_) + room * sizeof(Bitmap)
                                               : verdict_offset(form_) + sizeof(int),
                             queue);
  bitmap_room_ = room;
}

Contents State::contents() const {
  if (!form_.has_cells()) return {values_->data()};
  const auto* bytes = static_cast<const std::byte*>(values_->data());
  return {bytes,
          {reinterpret_cast<const Bitmap*>(bytes + bitmaps_offset(form_)), bitmap_count_},
          scattered_};
}

ContentsInUse State::read(const Queue& queue) const {
  const std::scoped_lock lock(mutex_);
  in_graph_ = in_graph_ || queue.capture != 0;
  return {contents(), {values_, Access::kRead, queue}};
}

VerdictInUse State::read_verdict(const Queue& queue) const {
  return {has_verdict_ ? verdict_in(*values_, form_) : nullptr, {values_, Access::kRead, queue}};
}

VerdictInUse State::write_verdict(const Queue& queue) {
  has_verdict_ = true;
  return {verdict_in(*values_, form_), {values_, Access::kWrite, queue}};
}

Mask State::from_contents(const Form& form, const Contents& contents, Device device,
                          Stream stream) {
  routines_for(device);
  const DeviceGuard guard(device);
  const Queue queue = Queue::of(device, stream);
  auto state = std::make_shared<State>(form, contents.bitmaps.size(), queue);
  state->assign(contents, queue);
  return wrap(std::move(state));
}

Mask State::from_rule(const Form& form, const Rule& rule, Device device, Stream stream) {
  const Routines& routines = routines_for(device);
  const DeviceGuard guard(device);
  const Queue queue = Queue::of(device, stream);
  auto state = std::make_shared<State>(form, 0, queue);
  const Buffer::Use use(state->values_, Access::kWrite, queue);
  if (form.key_count() > 0) {
    auto* const keys = static_cast<HiddenRows*>(state->values_->data());
    routines.fill(rule, {keys, form.batch, form.heads, form.kv_len}, keys + form.key_count(),
                  stream);
  }
  return wrap(std::move(state));
}

Mask State::from_whole_cells(const Pattern& pattern, const Routines& routines, Device device,
                             Stream stream) {
  const Form form{.batch = pattern.batch,
                  .heads = pattern.heads,
                  .q_len = pattern.q_len,
                  .kv_len = pattern.kv_len,
                  .cells_down = pattern.down()};
  const DeviceGuard guard(device);
  const Queue queue = Queue::of(device, stream);
  auto state = std::make_shared<State>(form, kUniformBitmaps, queue);
  const Buffer::Use use(state->values_, Access::kWrite, queue);
  auto* const bytes = static_cast<std::byte*>(state->values_->data());
  routines.fill_cells(pattern, reinterpret_cast<int*>(bytes),
                      reinterpret_cast<Bitmap*>(bytes + bitmaps_offset(form)), stream);
  state->bitmap_count_ = kUniformBitmaps;
  // The host never sees the values, so it goes by the blocks' size.
  state->scattered_ =
      pattern.block_rows % (2 * kCellSide) != 0 || pattern.block_keys % (2 * kCellSide) != 0;
  state->in_graph_ = queue.capture != 0;
  return wrap(std::move(state));
}

void State::assign(const Contents& source, const Queue& queue) {
  const std::scoped_lock lock(mutex_);
  if (source.bitmaps.size() > bitmap_room_) {
    if (in_graph_) {
      fail_value("the other mask has ", source.bitmaps.size(),
                 " distinct bitmaps, and this one, "
                 "which a captured graph holds in place, has room for ",
                 bitmap_room_, "; capture the graph with the more intricate mask");
    }
    allocate(source.bitmaps.size(), queue);
  }
  const Buffer::Use use(values_, Access::kWrite, queue);
  auto* const bytes = static_cast<std::byte*>(values_->data());
  copy_bytes(bytes, source.values, form_.bytes(), queue);
  if (form_.has_cells()) {
    copy_bytes(bytes + bitmaps_offset(form_), source.bitmaps.data(), source.bitmaps.size_bytes(),
               queue);
  }
  bitmap_count_ = source.bitmaps.size();
  scattered_ = source.scattered;
  in_graph_ = in_graph_ || queue.capture != 0;
  plans_.clear();
  written_by_graph_ = written_by_graph_ || queue.capture != 0;
}

Plan State::outline(Plan call, const Contents& contents) const {
  if (form_.causal) call.band = both(call.band, causal_band(call.q_len, call.kv_len));
  call.mask_batch = form_.batch;
  call.mask_heads = form_.heads;
  if (form_.has_cells()) {
    call.cells = form_.cells(contents);
  } else {
    call.hidden = static_cast<const HiddenRows*>(contents.values);
  }
  return call;
}

// A capture never shares plans with anything outside it. So each graph holds the planner's kernels,
// and a replay plans from the values as they are then, whoever wrote them.
PlanInUse State::plan(const Plan& call, const Routines& routines, const Queue& queue) {
  const std::scoped_lock lock(mutex_);
  const Plan wanted = outline(call, contents());
  in_graph_ = in_graph_ || queue.capture != 0;
  if (written_by_graph_ && queue.capture == 0) {
    std::erase_if(plans_, [](const CachedPlan& cached) { return cached.capture == 0; });
  }
  const auto found = std::ranges::find_if(plans_, [&](const CachedPlan& cached) {
    return cached.plan.q_len == wanted.q_len && cached.plan.band == wanted.band &&
           cached.plan.tiling == wanted.tiling &&
           cached.plan.most_sequences == wanted.most_sequences &&
           cached.plan.slices_per_kv_head() == wanted.slices_per_kv_head() &&
           cached.routines == &routines && cached.capture == queue.capture;
  });
  if (found != plans_.end()) {
    std::rotate(found, found + 1, plans_.end());
  } else {
    if (plans_.size() == kMaxPlans) plans_.erase(plans_.begin());
    auto storage = Buffer::allocate(plan_bytes(wanted), queue);
    const Buffer::Use source(values_, Access::kRead, queue);
    const Buffer::Use target(storage, Access::kWrite, queue);
    const Plan made = routines.plan(wanted, storage->data(), queue.stream);
    plans_.push_back({made, &routines, queue.capture, std::move(storage)});
  }
  return {plans_.back().plan,
          {values_, Access::kRead, queue},
          {plans_.back().storage, Access::kRead, queue}};
}

}  // namespace tilesieve::mask
