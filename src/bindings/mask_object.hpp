// A Mask as an object that Python can hold.
#pragma once

#include <tvm/ffi/memory.h>
#include <tvm/ffi/object.h>

#include <utility>

#include "bindings/ffi.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve::bindings {

struct MaskObject : ffi::Object {
  explicit MaskObject(Mask mask) : mask(std::move(mask)) {}

  Mask mask;

  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tilesieve.Mask", MaskObject, ffi::Object);
};

struct MaskRef : ffi::ObjectRef {
  MaskRef(Mask mask)  // NOLINT(google-explicit-constructor): exports return masks as they are
      : ffi::ObjectRef(ffi::make_object<MaskObject>(std::move(mask))) {}

  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(MaskRef, ffi::ObjectRef, MaskObject);
};

using OptionalInteger = ffi::Optional<std::int64_t>;

template <class T>
std::optional<T> plain(const ffi::Optional<T>& value) {
  return value.has_value() ? std::optional<T>(*value) : std::nullopt;
}

inline Window window_of(const OptionalInteger& left, const OptionalInteger& right) {
  return {plain(left), plain(right)};
}

}  // namespace tilesieve::bindings
