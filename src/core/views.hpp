// Questions about tensor views, and the checks that every operation makes of them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string>
#include <string_view>

#include "tilesieve/tensor.hpp"

namespace tilesieve {

// "cpu" or "cuda:0".
std::ostream& operator<<(std::ostream& stream, Device device);

// "[2, 128, 8]".
std::string shape_text(std::span<const std::int64_t> shape);
std::string shape_text(const TensorView& view);

std::int64_t element_count(const TensorView& view);
bool is_contiguous(const TensorView& view);

// `view` with a new axis of one element before `axis`.
TensorView with_new_axis(const TensorView& view, int axis);

// Each of these throws an Error that names the argument.

// A rank within bounds, no negative extent, and a count of elements that fits in 2^56.
void require_well_formed(const TensorView& view, std::string_view name);
// Unless it is empty, the view has an address, which is a multiple of the element size.
void require_readable(const TensorView& view, std::string_view name);
// Readable, and no stride of zero repeats an element.
void require_writable(const TensorView& view, std::string_view name);
void require_shape(const TensorView& view, std::string_view name,
                   std::initializer_list<std::int64_t> shape);
void require_dtype(const TensorView& view, std::string_view name, DType dtype);
// `device` is that of the argument called `other`.
void require_device(const TensorView& view, std::string_view name, Device device,
                    std::string_view other);

}  // namespace tilesieve
