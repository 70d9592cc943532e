#include "attention/api/staging.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/dtype.hpp"
#include "core/views.hpp"

namespace tilesieve::attn {
namespace {

constexpr std::size_t kWorkspaceAlignment = 256;

}  // namespace

Strided strided(const TensorView& view) {
  Strided tensor{view.data, view.dtype, {1, 1, 1, 1}};
  for (int axis = 0; axis < view.rank; ++axis) {
    tensor.shape[axis + 4 - view.rank] = view.shape[axis];
    tensor.strides[axis + 4 - view.rank] = view.strides[axis];
  }
  return tensor;
}

Staging::Staging(void* workspace, int alignment)
    // Null means that a tensor is absent, so not even a count hands it out.
    : base_(round_up(std::max<std::uintptr_t>(reinterpret_cast<std::uintptr_t>(workspace), 1),
                     kWorkspaceAlignment)),
      alignment_(alignment) {}

void* Staging::reserve(std::size_t bytes) {
  const std::uintptr_t address = base_ + used_;
  used_ += round_up(bytes, kWorkspaceAlignment);
  return reinterpret_cast<void*>(address);
}

std::size_t Staging::bytes() const { return used_ == 0 ? 0 : used_ + kWorkspaceAlignment; }

Operand Staging::operand(const TensorView& view, Role role, int rows, int channels) {
  Strided tensor = strided(view);
  const bool unchanged = role == Role::kInput || role == Role::kOutput;
  if (!unchanged || tensor.shape[1] != rows || tensor.shape[3] != channels ||
      !engine_can_read(tensor)) {
    tensor = stand_in(tensor, role, view.dtype, {tensor.shape[0], rows, tensor.shape[2], channels});
  }
  return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

float* Staging::floats(const std::optional<TensorView>& view, Role role) {
  if (!view) return nullptr;
  if (view->dtype == DType::kFloat32 && is_contiguous(*view))
    return static_cast<float*>(view->data);
  const Strided tensor = strided(*view);
  return static_cast<float*>(stand_in(tensor, role, DType::kFloat32, tensor.shape).data);
}

Strided Staging::bias(const TensorView& view) {
  Strided tensor = strided(view);
  Strided::Index stored = tensor.shape;
  for (int axis = 0; axis < 4; ++axis) {
    if (tensor.strides[axis] == 0) stored[axis] = 1;
  }
  if ((stored[3] > 1 && tensor.strides[3] != 1) ||
      (stored[2] > 1 && std::abs(tensor.strides[2]) >= ScoreModifiers::kMostBiasStride)) {
    tensor = stand_in(tensor, Role::kInput, tensor.dtype, stored);
  }
  for (int axis = 0; axis < 4; ++axis) {
    if (stored[axis] == 1) tensor.strides[axis] = 0;
  }
  return tensor;
}

void Staging::fill(const TensorView& view, float value) {
  if (element_count(view) > 0) copies_out_.push_back({.to = strided(view), .filler = value});
}

bool Staging::engine_can_read(const Strided& tensor) const {
  if (tensor.shape[3] > 1 && tensor.strides[3] != 1) return false;
  if (alignment_ == 1) return true;
  const int element_bytes = size_of(tensor.dtype);
  if (!RowSteps::can_address(tensor, element_bytes)) return false;
  for (int axis = 0; axis < 3; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] * element_bytes % alignment_ != 0)
      return false;
  }
  return reinterpret_cast<std::uintptr_t>(tensor.data) % alignment_ == 0;
}

Strided Staging::stand_in(const Strided& tensor, Role role, DType dtype,
                          const Strided::Index& shape) {
  const Strided::Index strides{shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
  const Strided copy{reserve(shape[0] * strides[0] * size_of(dtype)), dtype, shape, strides};
  if (role != Role::kOutput) {
    copies_in_.push_back(
        {copy, role == Role::kZeroedInput ? Strided{} : tensor, role == Role::kNegatedInput});
  } else if (const Transfer back{tensor, copy}; back.piece_count() > 0) {
    copies_out_.push_back(back);
  }
  return copy;
}

}  // namespace tilesieve::attn
