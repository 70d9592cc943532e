// What can be done with a Mask once it exists.
#include "tilesieve/mask.hpp"

#include <algorithm>
#include <utility>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/combine.hpp"
#include "mask/state.hpp"
#include "mask/verdict.hpp"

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
          a.one_run && b.one_run};
}

mask::rule::Intersection::Side side_of(const Form& form, const mask::Contents& contents,
                                       const Form& result) {
  return {static_cast<const mask::HiddenRows*>(contents.values),
          form.batch == 1 ? 0 : std::int64_t{form.heads} * form.kv_len, form.kv_len,
          form.heads == 0 ? 1 : result.heads / form.heads};
}

std::string form_text(const Form& form) {
  const std::string start = shape_text(form) + (form.causal ? " (causal, " : " (not causal, ");
  if (!form.has_cells()) {
    return start + (form.one_run ? "one run" : "two runs") + " of rows for each key)";
  }
  if (form.q_len) return start + "bitmaps)";
  return start + "bitmaps for " + std::to_string(form.cells_down * mask::kCellSide) + " rows)";
}

// A more general form can hold a simpler one, so that patterns need not fall alike by chance.
bool can_hold(const Form& target, Form source) {
  if (!target.one_run) source.one_run = false;
  if (!source.has_cells() && source.q_len) source.cells_down = target.cells_down;
  return source == target;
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
  mask::require_good_verdict(source, on_gpu);
  const mask::ContentsInUse from = source.read(on_gpu);
  auto copy = std::make_shared<State>(source.form(), from.contents.bitmaps.size(),
                                      is_gpu(device) ? on_gpu : Queue{});
  copy->assign(from.contents, on_gpu);
  return State::wrap(std::move(copy));
}

}  // namespace

Mask::Mask(std::shared_ptr<State> state) : state_(std::move(state)) {}

std::int64_t Mask::batch() const { return state_->form().batch; }
std::int64_t Mask::heads() const { return state_->form().heads; }
std::optional<std::int64_t> Mask::q_len() const { return state_->form().q_len; }
std::int64_t Mask::kv_len() const { return state_->form().kv_len; }
Device Mask::device() const { return state_->device(); }
bool Mask::has_bitmaps() const { return state_->form().has_cells(); }
std::uint64_t Mask::version() const { return state_->version(); }

Mask Mask::intersect(const Mask& other, Stream stream) const {
  require_same_device(*state_, *other.state_);
  const Form form = intersection_form(state_->form(), other.state_->form());
  const DeviceGuard guard(device());
  const Queue queue = Queue::of(device(), stream);
  if (!form.one_run) {
    mask::refuse_capture(queue, "intersecting masks that may show a key to several runs of rows");
    return mask::intersect_on_host(*to(Device::cpu(), stream).state_,
                                   *other.to(Device::cpu(), stream).state_, checked(form), device(),
                                   stream);
  }
  const mask::ContentsInUse mine = state_->read(queue);
  const mask::ContentsInUse theirs = other.state_->read(queue);
  Mask both = State::from_rule(
      form,
      mask::rule::Intersection{side_of(state_->form(), mine.contents, form),
                               side_of(other.state_->form(), theirs.contents, form)},
      device(), stream);
  mask::inherit_verdict(*state_, *other.state_, *both.state_, queue);
  return both;
}

Mask Mask::to(Device device, Stream stream) const {
  if (device == state_->device()) return *this;
  if (is_gpu(device) && is_gpu(state_->device())) return to(Device::cpu(), stream).to(device);
  return transferred(*state_, device, stream);
}

void Mask::copy_from(const Mask& other, Stream stream) {
  if (state_ == other.state_) return;
  require_same_device(*state_, *other.state_);
  if (!can_hold(state_->form(), other.state_->form())) {
    fail_value("a mask can only be overwritten by one of the same shape and form: this one is ",
               form_text(state_->form()), " and the other is ", form_text(other.state_->form()));
  }
  const DeviceGuard guard(device());
  const Queue queue = Queue::of(device(), stream);
  if (is_gpu(device())) raise_late_errors();
  if (has_bitmaps() == other.has_bitmaps()) {
    state_->assign(other.state_->read(queue).contents, queue);
    mask::inherit_verdict(*other.state_, *other.state_, *state_, queue);
  } else {
    mask::refuse_capture(queue, "overwriting bitmaps with intervals");
    state_->assign(
        mask::to_cells(*other.to(Device::cpu(), stream).state_, state_->form()).contents(), queue);
  }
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
  if (is_gpu(device())) raise_late_errors();
  if (element_count(visible) == 0) return;
  const DeviceGuard guard(device());
  const mask::ContentsInUse held = state_->read(Queue::of(device(), stream));
  mask::routines_for(device()).expand(
      state_->outline({.q_len = rows, .kv_len = form.kv_len}, held.contents),
      static_cast<bool*>(visible.data), stream);
}

}  // namespace tilesieve
