// What a kernel's host code may ask of the current device.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "tilesieve/tensor.hpp"

namespace tilesieve::hw {

// How many blocks a persistent kernel starts: the SM count, or TILESIEVE_SMS if that is lower.
int multiprocessor_count();

void zero_async(void* data, std::size_t bytes, Stream stream);

namespace detail {

void allow_shared_bytes(const void* kernel, int bytes, std::atomic<std::uint64_t>& devices_done);
void check_launch(const char* kernel_name);

}  // namespace detail
}  // namespace tilesieve::hw
