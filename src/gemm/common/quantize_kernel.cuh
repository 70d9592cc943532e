// The quantizer. A team of threads takes a region that has one scale: a row, a group, a block, or a
// piece of a tensor. It keeps what it loads in registers while it agrees on the largest magnitude,
// so memory is read once; only regions that are too large or unaligned are read again, from L2.
#pragma once

#include <cfloat>
#include <cstdint>

#include "gemm/common/numbers.cuh"
#include "gemm/common/octets.cuh"
#include "gemm/problem.hpp"
#include "hw/early_loads.cuh"
#include "hw/hw.cuh"

namespace tilesieve::gemm {

inline constexpr int kHeldOctets = 4;  // by each thread
inline constexpr int kQuantizeThreads = 512;

struct QuantizeParams {
  Quantization work;
  unsigned regions;
  unsigned regions_across;  // in one matrix
  unsigned regions_down;
  int team_shift;    // 2^team_shift threads share a region
  int across_shift;  // and 2^across_shift of those a row
  bool aligned;      // a whole octet is one access
};

// kPlain is the usual case: it is aligned, and a team holds its region.
template <class Element, bool kPlain, bool kStartsEarly>
struct QuantizeKernel {
  using Params = QuantizeParams;
  static constexpr const char* kName = "fp8 quantize";
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = (sizeof(Element) == 2 ? 2 : 1) + (kPlain ? 1 : 0);

  struct SharedMemory {
    hw::Shared<int> largest[kThreads / hw::kWarpSize];
  };

  using Octet = gemm::Octet<Element>;
  using Held = hw::Array<Octet, kHeldOctets>;

  // Unsigned numbers make for shorter address arithmetic.
  struct Region {
    unsigned batch;
    unsigned down;  // counted in regions
    unsigned across;
    int rows;  // none for a team past the last region
    int columns;
  };

  // What a thread holds at one time: octets of one row, a team's width apart.
  struct Piece {
    const Element* x;
    std::uint8_t* out;
    int columns;  // from its first to the region's end
    int stride;
  };

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    // First, so that the product which follows can prefetch while the kernel before this one ends.
    if constexpr (kStartsEarly) hw::let_next_kernel_start();
    const Quantization& work = params.work;
    const int team = 1 << params.team_shift;
    const int member = hw::thread_index() & (team - 1);
    const Region region = own_region(params);
    const int first_row = member >> params.across_shift;
    const int first_column = (member - (first_row << params.across_shift)) * kOctet;
    const Piece first = piece_at(params, region, first_row, first_column);
    const Numbers& scales = work.scale;
    const std::int64_t scale_index = region.batch * scales.batch_stride +
                                     region.down * scales.row_stride +
                                     region.across * scales.step_stride;
    if constexpr (kStartsEarly) {
      const bool tells =
          work.all_clear.word != nullptr && hw::block_index() + hw::thread_index() == 0;
      hw::wait_for_previous_kernel();
      if (tells) hw::set_word(work.all_clear.word, work.all_clear.value);
    }

    Held held;
    if constexpr (kPlain) load(params, first, held);
    // Calls visit(piece, its largest magnitude) with each of this thread's pieces held.
    const auto for_each_piece = [&](auto visit) {
      if constexpr (kPlain) {
        visit(first, largest_in<Element>(held));
      } else {
        for (int row = first_row; row < region.rows; row += team >> params.across_shift) {
          TS_NO_UNROLL
          for (int column = first_column; column < region.columns;
               column += kHeldOctets * first.stride) {
            const Piece piece = piece_at(params, region, row, column);
            load(params, piece, held);
            visit(piece, largest_in<Element>(held));
          }
        }
      }
    };

    float scale = 1;
    if (work.scale_is_given) {
      if (region.rows > 0) scale = load_number(scales, scale_index);
    } else {
      float finite = 0;
      for_each_piece([&](const Piece& piece, float largest) {
        finite = hw::max(finite, largest <= FLT_MAX ? largest : largest_finite(work, piece));
      });
      scale = scale_for(largest_in_team(shared, finite, team), work.limit);
      if (member == 0 && region.rows > 0) {
        hw::store_global(static_cast<float*>(const_cast<void*>(scales.data)) + scale_index, scale);
      }
    }
    if (work.out.data == nullptr) return;
    const Divisor divisor(scale);
    for_each_piece([&](const Piece& piece, float largest) {
      with_format(work.out.dtype, [&]<class Format>(Format) {
        if (divisor.serves(largest)) return store<Format>(params, piece, held, divisor);
        store_extremes<Format>(work, piece, scale);
      });
    });
  }

  template <class Visit>
  static TS_DEVICE void with_format(DType dtype, Visit visit) {
    return dtype == DType::kFloat8E4M3 ? visit(Float8E4M3{}) : visit(Float8E5M2{});
  }

  // With given scales, the last regions come first: an earlier pass left those in L2.
  static TS_DEVICE Region own_region(const Params& params) {
    const Quantization& work = params.work;
    const unsigned block =
        work.scale_is_given ? hw::block_count() - 1 - hw::block_index() : hw::block_index();
    const unsigned index =
        block * (kThreads >> params.team_shift) + (hw::thread_index() >> params.team_shift);
    // A thread has so few elements that a division counts.
    const unsigned band = params.regions_across == 1 ? index : index / params.regions_across;
    const unsigned batch = work.batch == 1 ? 0 : band / params.regions_down;
    const unsigned down = band - batch * params.regions_down;
    const unsigned across = index - band * params.regions_across;
    const int rows =
        min_of(work.region_rows, static_cast<int>(work.rows - down * work.region_rows));
    return {batch, down, across, index < params.regions ? rows : 0,
            min_of(work.region_columns, static_cast<int>(work.k - across * work.region_columns))};
  }

  static TS_DEVICE Piece piece_at(const Params& params, const Region& region, int row, int column) {
    const Quantization& work = params.work;
    const auto offset = [&](const Matrix& matrix) {
      return region.batch * matrix.batch_stride +
             (region.down * work.region_rows + row) * matrix.row_stride +
             (region.across * work.region_columns + column) * column_stride(matrix);
    };
    return {static_cast<const Element*>(work.x.data) + offset(work.x),
            static_cast<std::uint8_t*>(work.out.data) + offset(work.out),
            row < region.rows ? region.columns - column : 0, kOctet << params.across_shift};
  }

  static TS_DEVICE std::int64_t column_stride(const Matrix& matrix) {
    return kPlain ? 1 : matrix.column_stride;
  }

  // What lies outside the region becomes zero.
  static TS_DEVICE void load(const Params& params, const Piece& piece, Held& held) {
    const std::int64_t step = column_stride(params.work.x);
    const Element* first = piece.x;
    TS_UNROLL
    for (int i = 0; i < kHeldOctets; ++i, first += piece.stride * step) {
      const int count = piece.columns - i * piece.stride;
      if (kPlain || params.aligned) {
        held[i] = count > 0 ? hw::load_global(reinterpret_cast<const Octet*>(first)) : Octet{};
        continue;
      }
      hw::Array<Element, kOctet> elements{};
      TS_UNROLL
      for (int j = 0; j < kOctet; ++j) {
        if (j < count) elements[j] = hw::load_global(first + j * step);
      }
      held[i] = same_bits<Octet>(elements);
    }
  }

  static TS_DEVICE float largest_in_team(SharedMemory& shared, float largest, int team) {
    if (team < hw::kWarpSize) {
      TS_NO_UNROLL
      for (int distance = 1; distance < team; distance *= 2) {
        largest = hw::max(largest, hw::shuffle_xor(largest, distance));
      }
      return largest;
    }
    // Magnitudes are in the same order as their bits.
    int bits = hw::warp_max(same_bits<int>(largest));
    if (team > hw::kWarpSize) {
      const int warp = hw::thread_index() / hw::kWarpSize;
      const int mate = warp ^ (hw::lane_index() & (team / hw::kWarpSize - 1));
      if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.largest[warp]), bits);
      hw::sync_block();
      bits = hw::warp_max(hw::load_shared<int>(hw::address_of(shared.largest[mate])));
    }
    return same_bits<float>(bits);
  }

  template <class Format>
  static TS_DEVICE void store(const Params& params, const Piece& piece, const Held& held,
                              const Divisor& divisor) {
    const std::int64_t step = column_stride(params.work.out);
    std::uint8_t* first = piece.out;
    TS_UNROLL
    for (int i = 0; i < kHeldOctets; ++i, first += piece.stride * step) {
      const int count = piece.columns - i * piece.stride;
      if (count <= 0) break;
      const auto bytes = narrow<Format>(divisor.divide(widen<Element>(held[i])));
      if (kPlain || params.aligned) {
        hw::store_global(reinterpret_cast<hw::Vector<std::uint32_t, 2>*>(first), bytes);
        continue;
      }
      const auto word = same_bits<std::uint64_t>(bytes);
      TS_NO_UNROLL
      for (int j = 0; j < min_of(kOctet, count); ++j) {
        hw::store_global(first + j * step, static_cast<std::uint8_t>(word >> (8 * j)));
      }
    }
  }

  // Calls visit(column, value). Pieces with extreme numbers are rare, so they are read again and
  // cost the usual ones no registers.
  template <class Visit>
  static TS_DEVICE void read_again(const Quantization& work, const Piece& piece, Visit visit) {
    TS_NO_UNROLL
    for (int i = 0; i < kHeldOctets * kOctet; ++i) {
      const int column = i / kOctet * piece.stride + i % kOctet;
      if (column >= piece.columns) break;
      const hw::Array<Element, kOctet> alone{
          hw::load_global(piece.x + column * column_stride(work.x))};
      visit(column, widen<Element>(same_bits<Octet>(alone))[0]);
    }
  }

  static TS_DEVICE float largest_finite(const Quantization& work, const Piece& piece) {
    float largest = 0;
    read_again(work, piece, [&](int /*column*/, float value) {
      if (__builtin_fabsf(value) <= FLT_MAX) largest = hw::max(largest, __builtin_fabsf(value));
    });
    return largest;
  }

  template <class Format>
  static TS_DEVICE void store_extremes(const Quantization& work, const Piece& piece, float scale) {
    read_again(work, piece, [&](int column, float value) {
      hw::store_global(piece.out + column * column_stride(work.out),
                       static_cast<std::uint8_t>(hw::pack_fp8<Format>(value / scale, 0)));
    });
  }
};

}  // namespace tilesieve::gemm
