#include "hw/sim/tensor_core.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "core/float16.hpp"
#include "hw/sim/accessor.hpp"
#include "hw/sim/layout.hpp"
#include "hw/sim/seam/fp8.hpp"
#include "hw/sim/seam/int8.hpp"
#include "hw/sim/vector_widths.hpp"

namespace tilesieve::hw::sim {
namespace {

constexpr int kRows = 64;
constexpr int kRowsPerWarp = kRows / kWarpsPerWarpgroup;
constexpr int kMaxColumns = 256;
constexpr int kDepthBytes = 2 * kChunkBytes;
constexpr int kMaxDepth = kDepthBytes;

struct Matrices {
  alignas(64) float a[kMaxDepth][kRows];
  alignas(64) float b[kMaxDepth][kMaxColumns];
  alignas(64) float d[kRows][kMaxColumns];
};

template <class Element>
void widen_chunk(const void* chunk, float* values) {
  std::array<Element, kChunkBytes / sizeof(Element)> elements;
  std::memcpy(elements.data(), chunk, kChunkBytes);
  for (const Element element : elements) *values++ = to_float(element);
}

// Products of 16-bit numbers are exact in fp32, so the result does not depend on the vector width.
TS_FOR_EACH_VECTOR_WIDTH void multiply_add(Matrices& m, int columns, int depth) {
  constexpr int kWide = 16;
  constexpr int kTall = 4;
  using Lanes = float __attribute__((vector_size(kWide * sizeof(float)), may_alias));
  for (int row = 0; row < kRows; row += kTall) {
    for (int column = 0; column < columns; column += kWide) {
      Lanes sums[kTall] = {};
      for (int k = 0; k < depth; ++k) {
        const Lanes b = *reinterpret_cast<const Lanes*>(&m.b[k][column]);
        for (int i = 0; i < kTall; ++i) sums[i] += m.a[k][row + i] * b;
      }
      for (int i = 0; i < kTall; ++i) *reinterpret_cast<Lanes*>(&m.d[row + i][column]) += sums[i];
    }
  }
}

int first_row_of(int thread) { return thread / kWarpSize * kRowsPerWarp + thread % kWarpSize / 4; }

// Calls visit(a register, the element of D that it holds).
template <class Visit>
void for_registers(const Thread* threads, std::size_t index, Matrices& m, Visit visit) {
  // An accumulator may hold the bits of the other type.
  using Register = std::uint32_t __attribute__((may_alias));
  for (int thread = 0; thread < kWarpgroupSize; ++thread) {
    const PendingWgmma& wgmma = threads[thread].wgmmas[index];
    auto* const registers = static_cast<Register*>(wgmma.d);
    for (int i = 0; i < wgmma.columns / 2; i += 2) {
      float* const pair = &m.d[first_row_of(thread) + i / 2 % 2 * 8][i / 4 * 8 + thread % 4 * 2];
      registers[i] = visit(registers[i], pair[0]);
      registers[i + 1] = visit(registers[i + 1], pair[1]);
    }
  }
}

// Integers are summed from zero, and only then added to what the registers hold.
void start_chain(const Thread* threads, std::size_t index, Matrices& m) {
  const PendingWgmma& wgmma = threads->wgmmas[index];
  const bool integral = wgmma.b.format->integral;
  if (!integral && wgmma.accumulate) {
    return for_registers(threads, index, m, [](std::uint32_t held, float& sum) {
      sum = std::bit_cast<float>(held);
      return held;
    });
  }
  for (auto& row : m.d) std::fill_n(row, wgmma.columns, 0.0F);
  if (integral && !wgmma.accumulate)
    for_registers(threads, index, m, [](std::uint32_t, float) { return 0U; });
}

void end_chain(const Thread* threads, std::size_t index, Matrices& m) {
  if (threads->wgmmas[index].b.format->integral) {
    for_registers(threads, index, m,
                  [](std::uint32_t held, float sum) { return held + static_cast<int>(sum); });
  } else {
    for_registers(threads, index, m,
                  [](std::uint32_t, float sum) { return std::bit_cast<std::uint32_t>(sum); });
  }
}

// Reads rows [first_row, end_row) of an operand into matrix[k][row].
template <int kPitch>
void read_shared_operand(Accessor& reader, const MatrixOperand& operand, int first_row, int end_row,
                         float (*matrix)[kPitch]) {
  const Descriptor descriptor(operand.descriptor);
  const Format& format = *operand.format;
  const int per_chunk = kChunkBytes / format.bytes;
  const auto widen = [&](std::uint32_t address, float* values) {
    format.widen(reader.shared(address, kChunkBytes, kChunkBytes), values);
  };
  if (operand.major == Major::kMN) {
    for (int k = 0; k < 2 * per_chunk; ++k) {
      for (int row = first_row; row < end_row; row += per_chunk) {
        widen(descriptor.along_mn(row / per_chunk, k), &matrix[k][row]);
      }
    }
    return;
  }
  for (int row = first_row; row < end_row; ++row) {
    float values[kMaxDepth];
    widen(descriptor.along_k(row, 0), values);
    widen(descriptor.along_k(row, 1), values + per_chunk);
    for (int k = 0; k < 2 * per_chunk; ++k) matrix[k][row] = values[k];
  }
}

void read_fragments(const Thread* threads, std::size_t index, Matrices& m) {
  for (int thread = 0; thread < kWarpgroupSize; ++thread) {
    const PendingWgmma& wgmma = threads[thread].wgmmas[index];
    const int per_word = 4 / wgmma.a.format->bytes;
    float values[kChunkBytes];
    wgmma.a.format->widen(wgmma.fragment.data(), values);
    for (int word = 0; word < 4; ++word) {
      const int row = first_row_of(thread) + word % 2 * 8;
      const int k = (word / 2 * 4 + thread % 4) * per_word;
      for (int i = 0; i < per_word; ++i) m.a[k + i][row] = values[word * per_word + i];
    }
  }
}

// Each warp reads its own rows of A, and all of B.
void read_operands(Thread* threads, std::size_t index, Epoch group, Matrices& m) {
  const PendingWgmma& wgmma = threads[0].wgmmas[index];
  const auto leader = [&](int warp) -> Thread& {
    return threads[std::ptrdiff_t{warp} * kWarpSize];
  };
  std::array<View, kWarpsPerWarpgroup> views;
  for (int warp = 0; warp < kWarpsPerWarpgroup; ++warp) {
    views[warp] = std::move(leader(warp).warp->wgmma_views[index]);
  }
  const auto reader = [&](int warp, std::uint8_t warps) {
    Thread& thread = leader(warp);
    return Accessor(thread,
                    {wgmma.site,
                     {thread.warp->tensor_core, group},
                     thread.last_wait,
                     static_cast<std::int16_t>(thread.index),
                     Path::kWgmma,
                     Effect::kRead,
                     warps},
                    std::span(views).subspan(warp, warps));
  };
  if (wgmma.a.fragment != nullptr) {
    read_fragments(threads, index, m);
  } else {
    for (int warp = 0; warp < kWarpsPerWarpgroup; ++warp) {
      Accessor own = reader(warp, 1);
      read_shared_operand(own, leader(warp).wgmmas[index].a, warp * kRowsPerWarp,
                          (warp + 1) * kRowsPerWarp, m.a);
    }
  }
  Accessor all = reader(0, kWarpsPerWarpgroup);
  read_shared_operand(all, wgmma.b, 0, wgmma.columns, m.b);
}

void check_agreement(const Thread* threads) {
  const auto same = [](const PendingWgmma& x, const PendingWgmma& y) {
    return x.columns == y.columns && x.accumulate == y.accumulate &&
           x.a.descriptor == y.a.descriptor && x.b.descriptor == y.b.descriptor;
  };
  for (const Thread& thread : std::span(threads, kWarpgroupSize)) {
    if (std::ranges::equal(thread.wgmmas, threads[0].wgmmas, same)) continue;
    fail(Hazard::kMisuse, thread, thread.warp->warpgroup->meeting.site,
         "commits other wgmmas, or other descriptors, than the first thread of its warpgroup");
  }
}

}  // namespace

template <>
const Format& format_of<BFloat16>() {
  static constexpr Format kFormat{2, widen_chunk<BFloat16>};
  return kFormat;
}

template <>
const Format& format_of<Float16>() {
  static constexpr Format kFormat{2, widen_chunk<Float16>};
  return kFormat;
}

template <>
const Format& format_of<Float8E4M3>() {
  static constexpr Format kFormat{1, widen_chunk<Float8E4M3>};
  return kFormat;
}

template <>
const Format& format_of<Float8E5M2>() {
  static constexpr Format kFormat{1, widen_chunk<Float8E5M2>};
  return kFormat;
}

template <>
const Format& format_of<std::int8_t>() {
  static constexpr Format kFormat{1,
                                  [](const void* chunk, float* values) {
                                    std::copy_n(static_cast<const std::int8_t*>(chunk), kChunkBytes,
                                                values);
                                  },
                                  true};
  return kFormat;
}

void execute_wgmmas(Thread* first, Epoch group) {
  check_agreement(first);
  thread_local const auto matrices = std::make_unique<Matrices>();
  Matrices& m = *matrices;
  const std::vector<PendingWgmma>& wgmmas = first->wgmmas;
  // D stays out of the threads' registers for as long as wgmmas add to it.
  const auto continues = [&](std::size_t i) {
    return i > 0 && i < wgmmas.size() && wgmmas[i].accumulate && wgmmas[i].d == wgmmas[i - 1].d &&
           wgmmas[i].b.format->integral == wgmmas[i - 1].b.format->integral;
  };
  for (std::size_t i = 0; i < wgmmas.size(); ++i) {
    if (!continues(i)) start_chain(first, i, m);
    read_operands(first, i, group, m);
    multiply_add(m, wgmmas[i].columns, kDepthBytes / wgmmas[i].b.format->bytes);
    if (!continues(i + 1)) end_chain(first, i, m);
  }
  for (Thread& thread : std::span(first, kWarpgroupSize)) {
    thread.wgmmas.clear();
    thread.warp->wgmma_views.clear();
  }
}

}  // namespace tilesieve::hw::sim
