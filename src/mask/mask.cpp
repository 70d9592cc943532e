// What can be done with a Mask once it exists.
#include "tilesieve/mask.hpp"

#include <algorithm>
#include <utility>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/state.hpp"

namespace tilesieve {
namespace {

using mask::Form;
using mask::State;

void require_same_device(const State& mine, const State& other) {
  if (mine.device() != other.device()) {
    fail_value("this mask is on ", mine.device(), " but the other is on ", other.device(),
               "; move one with mask.to(device)");
  }
}

Form intersection_form(const Form& a, const Form& b) {
  if (!a.one_run || !b.one_run) {
    fail_value("masks can be intersected only if each shows every key to one run of rows, and the ",
               a.one_run ? "second" : "first",
               " may not: it comes from blockwise, global_window, or from_row_indices with two "
               "bounds when causal or four otherwise");
  }
  const auto [fewer_heads, heads] = std::minmax(a.heads, b.heads);
  if (a.kv_len != b.kv_len || (a.q_len && b.q_len && a.q_len != b.q_len) ||
      (a.batch != b.batch && a.batch != 1 && b.batch != 1) ||
      (fewer_heads != heads && (fewer_heads == 0 || heads % fewer_heads != 0))) {
    fail_value("masks of shapes ", shape_text(a), " and ", shape_text(b),
               " cannot be intersected: lengths must be equal, batches equal or 1, and one count "
               "of heads a multiple of the other");
  }
  return {a.batch == 1 ? b.batch : a.batch,
          heads,
          a.q_len ? a.q_len : b.q_len,
          a.kv_len,
          a.causal || b.causal,
          true};
}

mask::rule::Intersection::Side side_of(const State& state, const Form& result) {
  const Form& form = state.form();
  return {state.values(), form.batch == 1 ? 0 : std::int64_t{form.heads} * form.kv_len, form.kv_len,
          form.heads == 0 ? 1 : result.heads / form.heads};
}

std::string form_text(const Form& form) {
  return shape_text(form) + (form.causal ? " (causal, " : " (not causal, ") +
         (form.one_run ? "one run of rows for each key)" : "two runs of rows for each key)");
}

// Between the CPU and a GPU, in either direction.
Mask transferred(const State& source, Device device, Stream stream) {
  const Device gpu = is_gpu(device) ? device : source.device();
  mask::routines_for(gpu);
  const DeviceGuard guard(gpu);
  const Queue on_gpu = Queue::of(gpu, stream);
  if (on_gpu.capture != 0) {
    fail_value("mask.to(", device, ") cannot be captured in a graph; move the mask beforehand");
  }
  auto copy = std::make_shared<State>(source.form(), is_gpu(device) ? on_gpu : Queue{});
  const Buffer::Use use = source.read(on_gpu);
  copy->assign(source.values(), on_gpu);
  return State::wrap(std::move(copy));
}

}  // namespace

Mask::Mask(std::shared_ptr<State> state) : state_(std::move(state)) {}

std::int64_t Mask::batch() const { return state_->form().batch; }
std::int64_t Mask::heads() const { return state_->form().heads; }
std::optional<std::int64_t> Mask::q_len() const { return state_->form().q_len; }
std::int64_t Mask::kv_len() const { return state_->form().kv_len; }
Device Mask::device() const { return state_->device(); }
std::uint64_t Mask::version() const { return state_->version(); }

Mask Mask::intersect(const Mask& other, Stream stream) const {
  require_same_device(*state_, *other.state_);
  const Form form = intersection_form(state_->form(), other.state_->form());
  const DeviceGuard guard(device());
  const Queue queue = Queue::of(device(), stream);
  const Buffer::Use mine = state_->read(queue);
  const Buffer::Use theirs = other.state_->read(queue);
  return State::from_rule(
      form, mask::rule::Intersection{side_of(*state_, form), side_of(*other.state_, form)},
      device(), stream);
}

Mask Mask::to(Device device, Stream stream) const {
  if (device == state_->device()) return *this;
  if (is_gpu(device) && is_gpu(state_->device())) return to(Device::cpu(), stream).to(device);
  return transferred(*state_, device, stream);
}

void Mask::copy_from(const Mask& other, Stream stream) {
  if (state_ == other.state_) return;
  require_same_device(*state_, *other.state_);
  if (state_->form() != other.state_->form()) {
    fail_value("a mask can only be overwritten by one of the same shape and form: this one is ",
               form_text(state_->form()), " and the other is ", form_text(other.state_->form()));
  }
  const DeviceGuard guard(device());
  const Queue queue = Queue::of(device(), stream);
  const Buffer::Use source = other.state_->read(queue);
  state_->assign(other.state_->values(), queue);
  state_->count_overwrite();
}

void Mask::to_dense(const TensorView& visible, Stream stream) const {
  const Form& form = state_->form();
  require_well_formed(visible, "visible");
  require_dtype(visible, "visible", DType::kBool);
  require_device(visible, "visible", device(), "the mask");
  const int rows = form.q_len.value_or(mask::checked_length(visible.shape[2], "q_len"));
  require_shape(visible, "visible", {form.batch, form.heads, rows, form.kv_len});
  require_writable(visible, "visible");
  if (!is_contiguous(visible)) fail_value("visible must be contiguous");
  if (element_count(visible) == 0) return;
  const DeviceGuard guard(device());
  const Buffer::Use use = state_->read(Queue::of(device(), stream));
  mask::routines_for(device()).expand(state_->outline({.q_len = rows, .kv_len = form.kv_len}),
                                      static_cast<bool*>(visible.data), stream);
}

}  // namespace tilesieve
