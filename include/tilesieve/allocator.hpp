#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "tilesieve/error.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve {

/// A device has no room for memory that the library owns. Its kind is `kRuntime`.
class TILESIEVE_API OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const std::string& message) : Error(Kind::kRuntime, message) {}
};

/// Gives `bytes` on a GPU, 256-byte aligned, for use in the order of `stream`; or null, to leave
/// them to the library's own pool. The library drops the pointer, from any of the caller's threads,
/// once only work already on `stream` may still use the memory. Exceptions reach the caller.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes, Device, Stream stream)>;

/// Has later masks and plans on any GPU take their memory from `allocator`; an empty one undoes
/// that. It is not asked during a graph capture, whose allocations must outlive the graph's runs.
TILESIEVE_API void set_allocator(Allocator allocator);

}  // namespace tilesieve
