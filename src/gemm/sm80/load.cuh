// What each thread brings into shared memory for a step: chunks of the operands, and a scale.
#pragma once

#include <cstdint>

#include "gemm/common/kernels.hpp"
#include "gemm/common/operands.cuh"
#include "gemm/common/tile_factors.cuh"
#include "gemm/sm80/config.hpp"

namespace tilesieve::gemm::sm80 {

// Eight neighbouring threads copy a row's step. What lies outside a matrix becomes zeros.
template <class Config>
class OperandLoader {
 public:
  TS_DEVICE OperandLoader(const Problem& problem, const Work& work)
      : row_(hw::thread_index() / kRowChunks),
        column_(hw::thread_index() % kRowChunks * kChunkBytes),
        k_(problem.k),
        tokens_(source(problem.a.matrix, work.batch, work.token, work.token_end)) {
    TS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Channel first = channel_at<Config::kChannels>(problem, work, half * Config::kHalf);
      halves_[half] = source(first.weights.matrix, work.batch, first.row, problem.n);
    }
  }

  // Makes a group of copies, which is empty past the last step.
  TS_DEVICE void start(const Operands<Config>& stage, int step) const {
    const int depth = step * kStepDepth;
    if (depth < k_) {
      copy<Config::kTokens>(stage.tokens.at(row_, column_), tokens_, depth);
      TS_UNROLL
      for (int half = 0; half < 2; ++half) {
        copy<Config::kHalf>(stage.channels.at(row_, column_) + half * Config::kHalf * kStepDepth,
                            halves_[half], depth);
      }
    }
    hw::commit_copies();
  }

 private:
  static constexpr int kRowChunks = kStepDepth / kChunkBytes;
  static constexpr int kRowsAtOnce = Config::kThreads / kRowChunks;
  static_assert(Config::kTokens % kRowsAtOnce == 0 && Config::kHalf % kRowsAtOnce == 0);

  struct Source {
    const std::uint8_t* chunk;  // this thread's first
    std::int64_t stride;        // to its next
    int rows;                   // from that chunk's row to the matrix's end
  };

  [[nodiscard]] TS_DEVICE Source source(const Matrix& matrix, int batch, int first_row,
                                        int rows) const {
    const int row = first_row + row_;
    return {static_cast<const std::uint8_t*>(matrix.data) + matrix.index(batch, row, column_),
            kRowsAtOnce * matrix.row_stride, rows - row};
  }

  template <int kRows>
  TS_DEVICE void copy(hw::SharedAddress to, const Source& from, int depth) const {
    const int rows = depth + column_ < k_ ? from.rows : 0;
    const std::uint8_t* chunk = from.chunk + depth;
    TS_UNROLL
    for (int row = 0; row < kRows; row += kRowsAtOnce, chunk += from.stride) {
      hw::copy_async(to + row * kStepDepth, chunk, row < rows);
    }
  }

  int row_;
  int column_;
  int k_;
  Source tokens_;
  Source halves_[2];
};

// A step's scales: one for each token, then one for each half of the channels.
template <class Config>
using StepScales = Floats<Config::kTokens + 2>;

// A scale waits in a register while the step before its own is multiplied.
template <class Config>
class ScaleLoader {
 public:
  TS_DEVICE ScaleLoader(const Problem& problem, const Work& work) {
    static_assert(Config::kTokens + 2 <= Config::kThreads);
    const int thread = hw::thread_index();
    if (!Config::kScaled || thread >= Config::kTokens + 2) return;
    const Channel channel =
        channel_at<Config::kChannels>(problem, work, thread % 2 * Config::kHalf);
    const bool is_token = thread < Config::kTokens;
    numbers_ = &(is_token ? problem.a : channel.weights).factors.step_scale;
    first_ = numbers_->index(work.batch, is_token ? min_of(work.token + thread, work.token_end - 1)
                                                  : min_of(channel.row, problem.n - 1));
  }

  TS_DEVICE void fetch(int step) {
    if (numbers_ != nullptr) bits_ = fetch_bits(*numbers_, first_ + step * numbers_->step_stride);
  }

  TS_DEVICE void store(const StepScales<Config>& scales) const {
    if (numbers_ == nullptr) return;
    hw::store_shared(scales.at(hw::thread_index()), decode(*numbers_, bits_));
  }

 private:
  const Numbers* numbers_ = nullptr;  // unless this thread has a scale to bring
  std::int64_t first_ = 0;
  std::uint32_t bits_ = 0;
};

}  // namespace tilesieve::gemm::sm80
