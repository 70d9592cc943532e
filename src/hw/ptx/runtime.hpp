// What a kernel's host code may ask of the current device.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "hw/types.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::hw {

// How many blocks a persistent kernel starts: the SM count, or TILESIEVE_SMS if that is lower.
int multiprocessor_count();

void zero_async(void* data, std::size_t bytes, Stream stream);

namespace detail {

void allow_shared_bytes(const void* kernel, int bytes, std::atomic<std::uint64_t>& devices_done);

struct Entry {
  const void* function;
  const char* name;
  int threads;
  int shared_bytes;
};

void launch_entry(const Entry& entry, int blocks, const void** arguments, Stream stream,
                  LaunchOptions options);
int fitting_clusters(const Entry& entry, int cluster_blocks);

}  // namespace detail
}  // namespace tilesieve::hw
