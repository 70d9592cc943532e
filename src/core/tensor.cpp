#include "tilesieve/tensor.hpp"

#include <algorithm>
#include <string>

namespace tilesieve {

TensorView TensorView::contiguous(const void* data, DType dtype, Device device,
                                  std::initializer_list<std::int64_t> shape) {
  if (shape.size() > kMaxRank) {
    throw Error(Error::Kind::kValue, "shape has " + std::to_string(shape.size()) +
                                         " axes; at most " + std::to_string(kMaxRank) +
                                         " are accepted");
  }
  TensorView view{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

}  // namespace tilesieve
