#include "core/views.hpp"

#include <algorithm>
#include <ostream>

#include "core/dtype.hpp"
#include "core/errors.hpp"

namespace tilesieve {
namespace {

std::span<const std::int64_t> shape_of(const TensorView& view) {
  return std::span(view.shape).first(std::clamp(view.rank, 0, TensorView::kMaxRank));
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.kind == Device::Kind::kCpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text = "[";
  for (const std::int64_t extent : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(extent);
  }
  return text + "]";
}

std::string shape_text(const TensorView& view) { return shape_text(shape_of(view)); }

std::int64_t element_count(const TensorView& view) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape_of(view)) count *= extent;
  return count;
}

bool is_contiguous(const TensorView& view) {
  if (element_count(view) == 0) return true;
  std::int64_t expected = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != expected) return false;
    expected *= view.shape[axis];
  }
  return true;
}

TensorView with_new_axis(const TensorView& view, int axis) {
  TensorView wider = view;
  for (int moved = view.rank; moved > axis; --moved) {
    wider.shape.at(moved) = view.shape[moved - 1];
    wider.strides.at(moved) = view.strides[moved - 1];
  }
  wider.shape[axis] = 1;
  wider.strides[axis] = 0;
  ++wider.rank;
  return wider;
}

void require_well_formed(const TensorView& view, std::string_view name) {
  if (view.rank < 0 || view.rank > TensorView::kMaxRank) {
    fail_value(name, " has ", view.rank, " axes; at most ", TensorView::kMaxRank, " are accepted");
  }
  double count = 1;
  for (const std::int64_t extent : shape_of(view)) {
    if (extent < 0) fail_value(name, " has a negative extent: ", shape_text(view));
    count *= static_cast<double>(std::max<std::int64_t>(extent, 1));
  }
  if (count > 0x1p56) fail_value(name, " has shape ", shape_text(view), ", which no memory holds");
}

void require_readable(const TensorView& view, std::string_view name) {
  if (element_count(view) == 0) return;
  if (view.data == nullptr) fail_value(name, " has shape ", shape_text(view), " but no memory");
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    fail_value(name, " holds ", view.dtype, ", so its address must be a multiple of ",
               size_of(view.dtype));
  }
}

void require_writable(const TensorView& view, std::string_view name) {
  require_readable(view, name);
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] == 0 && element_count(view) > 0) {
      fail_value(name, " is written, so its axis ", axis, " cannot have a stride of 0");
    }
  }
}

void require_shape(const TensorView& view, std::string_view name,
                   std::initializer_list<std::int64_t> shape) {
  if (!std::ranges::equal(shape_of(view), shape)) {
    fail_value(name, " must have shape ", shape_text(shape), ", got ", shape_text(view));
  }
}

void require_dtype(const TensorView& view, std::string_view name, DType dtype) {
  if (view.dtype != dtype) fail_type(name, " must be ", dtype, ", got ", view.dtype);
}

void require_device(const TensorView& view, std::string_view name, Device device,
                    std::string_view other) {
  if (view.device != device) {
    fail_value(name, " is on ", view.device, " but ", other, " is on ", device,
               "; they must be on one device");
  }
}

}  // namespace tilesieve
