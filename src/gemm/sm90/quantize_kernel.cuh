// The quantiser. A team of threads takes a region that has one scale: a row, a group, a block, or a
// piece of a tensor. It keeps what it loads in registers while it agrees on the largest magnitude,
// so memory is read once; only regions too large for that are read again, from L2.
#pragma once

#include <cstdint>

#include "core/float16.hpp"
#include "gemm/numbers.cuh"
#include "gemm/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::gemm::sm90 {

inline constexpr int kOctet = 8;       // neighbours in a row, which a thread moves together
inline constexpr int kHeldOctets = 8;  // by each thread
inline constexpr int kQuantizeThreads = 256;

struct QuantizeParams {
  Quantization work;
  std::int64_t regions;
  unsigned regions_across;  // in one matrix
  unsigned regions_down;
  int team_shift;  // 2^team_shift threads share a region
  bool aligned;    // a whole octet is one access
};

// Correctly rounded like `/`, in fewer instructions.
class Divisor {
 public:
  TS_DEVICE explicit Divisor(float divisor) : divisor_(divisor), inverse_(1 / divisor) {}

  [[nodiscard]] TS_DEVICE bool is_moderate() const {
    return divisor_ > 0x1p-60F && divisor_ < 0x1p60F;
  }

  // For a moderate divisor. The estimate's own remainder corrects it, unless it has overflowed.
  [[nodiscard]] TS_DEVICE float divide(float x) const {
    const float estimate = x * inverse_;
    const float excess = hw::fma(estimate, divisor_, -x);
    return __builtin_fabsf(estimate) < 0x1p20F ? hw::fma(-excess, inverse_, estimate) : estimate;
  }

 private:
  float divisor_;
  float inverse_;
};

template <class Element>
struct QuantizeKernel {
  using Params = QuantizeParams;
  static constexpr const char* kName = "fp8 quantize";
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = sizeof(Element) == 2 ? 3 : 2;

  struct SharedMemory {
    hw::Shared<float> largest[kThreads / hw::kWarpSize];
  };

  static constexpr int kWords = kOctet * sizeof(Element) / 4;
  using Octet = hw::Array<std::uint32_t, kWords, 16>;
  using Held = hw::Array<Octet, kHeldOctets>;

  struct Region {
    const Element* x;
    std::uint8_t* out;
    std::int64_t scale_index;
    int rows;  // none for a team past the last region
    int columns;
  };

  // Where a thread's next octet lies. The team's threads take neighbouring ones.
  class Cursor {
   public:
    TS_DEVICE Cursor(int columns, int member, int team)
        : width_(round_up(max_of(columns, 1), kOctet)),
          rows_per_step_(team * kOctet / width_),
          columns_per_step_(team * kOctet % width_),
          row_(member * kOctet / width_),
          column_(member * kOctet % width_) {}

    [[nodiscard]] TS_DEVICE int row() const { return row_; }
    [[nodiscard]] TS_DEVICE int column() const { return column_; }

    TS_DEVICE void advance() {
      column_ += columns_per_step_;
      row_ += rows_per_step_ + (column_ >= width_ ? 1 : 0);
      if (column_ >= width_) column_ -= width_;
    }

   private:
    int width_;
    int rows_per_step_;
    int columns_per_step_;
    int row_;
    int column_;
  };

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const Quantization& work = params.work;
    const int team = 1 << params.team_shift;
    const int member = hw::thread_index() & (team - 1);
    const Region region = own_region(params);
    const Cursor start(region.columns, member, team);
    hw::wait_for_previous_kernel();
    hw::let_next_kernel_start();

    Held held;
    float scale = 1;
    int loads = 0;
    if (work.scale_is_given) {
      if (region.rows > 0) scale = load_number(work.scale, region.scale_index);
    } else {
      float largest = 0;
      for (Cursor cursor = start; cursor.row() < region.rows; ++loads) {
        load(params, region, cursor, held);
        largest = hw::max(largest, largest_in(held));
      }
      scale = work.scale_for(largest_in_team(shared, largest, team));
      if (member == 0 && region.rows > 0) {
        auto* scales = static_cast<float*>(const_cast<void*>(work.scale.data));
        hw::store_global(scales + region.scale_index, scale);
      }
    }
    if (work.out.data == nullptr) return;
    for (Cursor cursor = start; cursor.row() < region.rows;) {
      if (Cursor again = cursor; loads != 1) load(params, region, again, held);
      store(params, region, cursor, held, scale);
    }
  }

  // With given scales, the last regions come first: an earlier pass left those in L2.
  static TS_DEVICE Region own_region(const Params& params) {
    const Quantization& work = params.work;
    const int block =
        work.scale_is_given ? hw::block_count() - 1 - hw::block_index() : hw::block_index();
    const std::int64_t index =
        (std::int64_t{block} * kThreads + hw::thread_index()) >> params.team_shift;
    if (index >= params.regions) return {};
    const std::int64_t band = index / params.regions_across;
    const auto batch = static_cast<int>(band / params.regions_down);
    const auto down = static_cast<int>(band - std::int64_t{batch} * params.regions_down);
    const auto across = static_cast<int>(index - band * params.regions_across);
    const int row = down * work.region_rows;
    const int column = across * work.region_columns;
    return {static_cast<const Element*>(work.x.data) + work.x.index(batch, row, column),
            static_cast<std::uint8_t*>(work.out.data) + work.out.index(batch, row, column),
            work.scale.index(batch, down, across), min_of(work.region_rows, work.rows - row),
            min_of(work.region_columns, work.k - column)};
  }

  // What lies outside the region becomes zero.
  static TS_DEVICE void load(const Params& params, const Region& region, Cursor& cursor,
                             Held& held) {
    const Matrix& x = params.work.x;
    TS_UNROLL
    for (int i = 0; i < kHeldOctets; ++i, cursor.advance()) {
      const Element* row = region.x + cursor.row() * x.row_stride;
      held[i] = {};
      if (cursor.row() >= region.rows) continue;
      if (params.aligned) {
        held[i] = hw::load_global(reinterpret_cast<const Octet*>(row + cursor.column()));
        continue;
      }
      hw::Array<Element, kOctet> elements{};
      TS_UNROLL
      for (int j = 0; j < kOctet; ++j) {
        const int column = cursor.column() + j;
        if (column < region.columns) elements[j] = hw::load_global(row + column * x.column_stride);
      }
      held[i] = same_bits<Octet>(elements);
    }
  }

  static TS_DEVICE hw::Array<float, kOctet> widen(const Octet& octet) {
    hw::Array<float, kOctet> values;
    TS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if constexpr (sizeof(Element) == 2) {
        values[i] = hw::unpack<Element>(octet[i / 2])[i % 2];
      } else {
        values[i] = same_bits<float>(octet[i]);
      }
    }
    return values;
  }

  // Of the finite values.
  static TS_DEVICE float largest_in(const Held& held) {
    float largest = 0;
    TS_UNROLL
    for (int i = 0; i < kHeldOctets; ++i) {
      const auto values = widen(held[i]);
      TS_UNROLL
      for (int j = 0; j < kOctet; ++j) {
        // An infinity becomes NaN, which max passes over.
        largest = hw::max(largest, hw::fma(values[j], 0, __builtin_fabsf(values[j])));
      }
    }
    return largest;
  }

  static TS_DEVICE float largest_in_team(SharedMemory& shared, float largest, int team) {
    for (int distance = 1; distance < min_of(team, hw::kWarpSize); distance *= 2) {
      largest = hw::max(largest, hw::shuffle_xor(largest, distance));
    }
    const int warps = team / hw::kWarpSize;
    if (warps <= 1) return largest;
    const int warp = hw::thread_index() / hw::kWarpSize;
    if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.largest[warp]), largest);
    hw::sync_block();
    for (int i = 1; i < warps; ++i) {
      largest = hw::max(largest, hw::load_shared<float>(hw::address_of(shared.largest[warp ^ i])));
    }
    return largest;
  }

  template <class Format>
  static TS_DEVICE hw::Vector<std::uint32_t, 2> narrow(const hw::Array<float, kOctet>& y) {
    const auto pair = [&](int i) -> std::uint32_t { return hw::pack_fp8<Format>(y[i], y[i + 1]); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  static TS_DEVICE void store(const Params& params, const Region& region, Cursor& cursor,
                              const Held& held, float scale) {
    const Matrix& out = params.work.out;
    const Divisor divisor(scale);
    TS_UNROLL
    for (int i = 0; i < kHeldOctets; ++i, cursor.advance()) {
      if (cursor.row() >= region.rows) continue;
      auto y = widen(held[i]);
      if (divisor.is_moderate()) {
        TS_UNROLL
        for (int j = 0; j < kOctet; ++j) y[j] = divisor.divide(y[j]);
      } else {
        TS_UNROLL
        for (int j = 0; j < kOctet; ++j) y[j] /= scale;
      }
      const auto bytes =
          out.dtype == DType::kFloat8E4M3 ? narrow<Float8E4M3>(y) : narrow<Float8E5M2>(y);
      std::uint8_t* row = region.out + cursor.row() * out.row_stride;
      if (params.aligned) {
        hw::store_global(reinterpret_cast<hw::Vector<std::uint32_t, 2>*>(row + cursor.column()),
                         bytes);
        continue;
      }
      const auto word = same_bits<std::uint64_t>(bytes);
      TS_NO_UNROLL
      for (int j = 0; j < min_of(kOctet, region.columns - cursor.column()); ++j) {
        hw::store_global(row + (cursor.column() + j) * out.column_stride,
                         static_cast<std::uint8_t>(word >> (8 * j)));
      }
    }
  }
};

}  // namespace tilesieve::gemm::sm90
