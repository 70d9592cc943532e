// Where TMA and wgmma find an element in shared memory.
#pragma once

#include <cstdint>

#include "hw/types.hpp"

namespace tilesieve::hw::sim {

// Both units move shared memory in chunks of this size.
inline constexpr int kChunkBytes = 16;

// The length of a row that the swizzle permutes.
constexpr int span_of(Swizzle swizzle) { return kChunkBytes << static_cast<int>(swizzle); }

// Address bits 7 and up flip bits 4 and up: one, two or three of them.
constexpr std::uint32_t swizzled(std::uint32_t address, int span) {
  return address ^ (address >> 3 & (span - kChunkBytes));
}

// PTX's matrix descriptor.
class Descriptor {
 public:
  explicit constexpr Descriptor(std::uint64_t bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        span_(bits >> 62 == 0 ? kChunkBytes : 256 >> (bits >> 62)) {}

  // The bits that a descriptor may set. The base offset is not among them: it serves swizzle
  // patterns that do not start on their own alignment, and is not modelled.
  static constexpr std::uint64_t kKnownBits = 0xc000'3fff'3fff'3fff;

  // K-major: one of the two chunks that hold a row's part of the summed axis.
  [[nodiscard]] constexpr std::uint32_t along_k(int row, int chunk) const {
    const std::uint32_t next_chunk = span_ == kChunkBytes ? leading_ : kChunkBytes;
    return swizzled(start_ + row / 8 * stride_ + row % 8 * span_ + chunk * next_chunk, span_);
  }

  // MN-major: the chunk that holds rows 8 * chunk to 8 * chunk + 7 at step k of the summed axis.
  [[nodiscard]] constexpr std::uint32_t along_mn(int chunk, int k) const {
    if (span_ == kChunkBytes) return start_ + chunk * stride_ + k / 8 * leading_ + k % 8 * span_;
    const int byte = chunk * kChunkBytes;
    return swizzled(
        start_ + byte / span_ * leading_ + byte % span_ + k / 8 * stride_ + k % 8 * span_, span_);
  }

 private:
  static constexpr std::uint32_t field(std::uint64_t bits, int shift) {
    return static_cast<std::uint32_t>(bits >> shift & 0x3fff) * kChunkBytes;
  }

  std::uint32_t start_;
  std::uint32_t leading_;
  std::uint32_t stride_;
  int span_;
};

}  // namespace tilesieve::hw::sim
