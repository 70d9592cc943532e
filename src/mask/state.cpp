#include "mask/state.hpp"

#include <algorithm>
#include <sstream>
#include <string>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "mask/band.hpp"

namespace tilesieve::mask {
namespace {

constexpr std::size_t kMaxPlans = 16;

// Broadcast inputs can describe more keys than any machine holds.
Form checked(const Form& form) {
  if (static_cast<double>(form.batch) * form.heads * std::max(form.kv_len, 1) > 0x1p36 ||
      std::int64_t{form.batch} * form.heads > INT32_MAX) {
    fail_value("a mask of shape ", shape_text(form), " is too large to hold");
  }
  return form;
}

}  // namespace

std::string shape_text(const Form& form) {
  std::ostringstream text;
  text << '[' << form.batch << ", " << form.heads << ", "
       << (form.q_len ? std::to_string(*form.q_len) : "any") << ", " << form.kv_len << ']';
  return text.str();
}

// The fill's scratch memory follows the values, which saves an allocation.
State::State(const Form& form, const Queue& queue)
    : form_(checked(form)),
      device_(queue.device),
      values_(Buffer::allocate(form.bytes() + fill_scratch_bytes(form.batch, form.kv_len), queue)),
      written_by_graph_(queue.capture != 0) {}

Mask State::from_rule(const Form& form, const Rule& rule, Device device, Stream stream) {
  const Routines& routines = routines_for(device);
  const DeviceGuard guard(device);
  const Queue queue = Queue::of(device, stream);
  auto state = std::make_shared<State>(form, queue);
  const Buffer::Use use(state->values_, Access::kWrite, queue);
  if (form.key_count() > 0) {
    routines.fill(rule, {state->values(), form.batch, form.heads, form.kv_len},
                  state->values() + form.key_count(), stream);
  }
  return wrap(std::move(state));
}

void State::assign(const void* source, const Queue& queue) {
  const std::scoped_lock lock(mutex_);
  const Buffer::Use use(values_, Access::kWrite, queue);
  copy_bytes(values(), source, form_.bytes(), queue);
  plans_.clear();
  written_by_graph_ = written_by_graph_ || queue.capture != 0;
}

Plan State::outline(Plan call) const {
  if (form_.causal) call.band = both(call.band, causal_band(call.q_len, call.kv_len));
  call.mask_batch = form_.batch;
  call.mask_heads = form_.heads;
  call.hidden = values();
  return call;
}

// A capture never shares plans with anything outside it. So each graph holds the planner's kernels,
// and a replay plans from the values as they are then, whoever wrote them.
PlanInUse State::plan(const Plan& call, const Routines& routines, const Queue& queue) {
  const Plan wanted = outline(call);
  const std::scoped_lock lock(mutex_);
  if (written_by_graph_ && queue.capture == 0) {
    std::erase_if(plans_, [](const CachedPlan& cached) { return cached.capture == 0; });
  }
  const auto found = std::ranges::find_if(plans_, [&](const CachedPlan& cached) {
    return cached.plan.q_len == wanted.q_len && cached.plan.band == wanted.band &&
           cached.plan.tile == wanted.tile && cached.routines == &routines &&
           cached.capture == queue.capture;
  });
  if (found != plans_.end()) {
    std::rotate(found, found + 1, plans_.end());
  } else {
    if (plans_.size() == kMaxPlans) plans_.erase(plans_.begin());
    auto storage = Buffer::allocate(plan_bytes(wanted), queue);
    const Buffer::Use source = read(queue);
    const Buffer::Use target(storage, Access::kWrite, queue);
    const Plan made = routines.plan(wanted, storage->data(), queue.stream);
    plans_.push_back({made, &routines, queue.capture, std::move(storage)});
  }
  return {plans_.back().plan, read(queue), {plans_.back().storage, Access::kRead, queue}};
}

}  // namespace tilesieve::mask
