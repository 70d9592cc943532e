// Each task widens its operands one step at a time, and adds that step's scaled products into fp32
// sums. Every element is summed in the order of K, so neither blocking nor threads change a bit.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "gemm/cpu/elements.hpp"
#include "gemm/cpu/kernels.hpp"

namespace tilesieve::gemm::cpu {
namespace {

using ValueTable = std::array<float, 256>;

const ValueTable& values_of(DType dtype) {
  return *with_float8_element(dtype, []<class Format>(Format) {
    static const ValueTable table = [] {
      ValueTable values{};
      for (int bits = 0; bits < 256; ++bits) {
        values[bits] = to_float(Format{static_cast<std::uint8_t>(bits)});
      }
      return values;
    }();
    return &table;
  });
}

// One step of some rows of an operand, as fp32, in strips that are laid out [k][row in the strip].
template <int kStripRows>
class Panel {
 public:
  explicit Panel(int rows) : values_(std::size_t{kStepDepth} * rows), scales_(rows) {}

  void fill(const Operand& operand, int batch, int first_row, int rows, int step, int depth) {
    const Matrix& matrix = operand.matrix;
    const ValueTable& table = values_of(matrix.dtype);
    for (int row = 0; row < rows; ++row) {
      const auto* from = static_cast<const std::uint8_t*>(matrix.data) +
                         matrix.index(batch, first_row + row, step * kStepDepth);
      float* to = &values_[row / kStripRows * kStripRows * kStepDepth + row % kStripRows];
      for (int k = 0; k < depth; ++k) to[k * kStripRows] = table[from[k * matrix.column_stride]];
      scales_[row] = number_at(operand.factors.step_scale, batch, first_row + row, step);
    }
  }

  [[nodiscard]] const float* strip(int row) const { return &values_[row * kStepDepth]; }
  [[nodiscard]] float scale(int row) const { return scales_[row]; }

 private:
  std::vector<float> values_;
  std::vector<float> scales_;
};

using RegisterBlock = std::array<std::array<float, kRegisterChannels>, kRegisterTokens>;

// Products of FP8 numbers are exact in fp32, so fused and unfused additions give the same sums.
#ifdef __x86_64__
[[gnu::target_clones("avx512f", "fma", "default")]]
#endif
RegisterBlock multiply_strips(const float* tokens, const float* channels, int depth) {
  RegisterBlock sums{};
  for (int k = 0; k < depth; ++k, tokens += kRegisterTokens, channels += kRegisterChannels) {
#pragma GCC unroll 4
    for (int token = 0; token < kRegisterTokens; ++token) {
#pragma omp simd
      for (int i = 0; i < kRegisterChannels; ++i) sums[token][i] += tokens[token] * channels[i];
    }
  }
  return sums;
}

struct Tile {
  int batch;
  int token;
  int channel;
  int tokens;
  int channels;
};

// One thread's memory.
class Worker {
 public:
  Worker(const Problem& problem, Blocking blocking)
      : problem_(problem),
        pitch_(blocking.channels),
        tokens_(blocking.tokens),
        channels_(blocking.channels),
        y_(blocking.tokens * blocking.channels),
        up_(problem.gated ? y_.size() : 0) {}

  void run(const Tile& tile) {
    compute(problem_.b, tile, y_);
    if (problem_.gated) compute(problem_.up, tile, up_);
    const Matrix& out = problem_.out;
    const float out_scale = number_at(problem_.out_scale, 0, 0);
    for (int token = 0; token < tile.tokens; ++token) {
      for (int channel = 0; channel < tile.channels; ++channel) {
        float y = activate(problem_.activation, y_[token * pitch_ + channel]);
        if (problem_.gated) y *= up_[token * pitch_ + channel];
        store_element(out.data, out.dtype,
                      out.index(tile.batch, tile.token + token, tile.channel + channel),
                      y / out_scale);
      }
    }
  }

 private:
  // sums = a weights^T + bias
  void compute(const Operand& weights, const Tile& tile, std::vector<float>& sums) {
    std::ranges::fill(sums, 0.0F);
    for (int step = 0; step < problem_.steps(); ++step) {
      const int depth = std::min(kStepDepth, problem_.k - step * kStepDepth);
      tokens_.fill(problem_.a, tile.batch, tile.token, tile.tokens, step, depth);
      channels_.fill(weights, tile.batch, tile.channel, tile.channels, step, depth);
      add_step(tile, depth, sums);
    }
    for (int token = 0; token < tile.tokens; ++token) {
      const float scale = number_at(problem_.a.factors.row_scale, tile.batch, tile.token + token);
      for (int channel = 0; channel < tile.channels; ++channel) {
        const int row = tile.channel + channel;
        float& sum = sums[token * pitch_ + channel];
        sum = sum * scale * number_at(weights.factors.row_scale, tile.batch, row) +
              number_at(weights.factors.bias, tile.batch, row);
      }
    }
  }

  // Past the tile's edges the panels hold old values, whose sums are never stored.
  void add_step(const Tile& tile, int depth, std::vector<float>& sums) const {
    for (int channel = 0; channel < tile.channels; channel += kRegisterChannels) {
      for (int token = 0; token < tile.tokens; token += kRegisterTokens) {
        const RegisterBlock products =
            multiply_strips(tokens_.strip(token), channels_.strip(channel), depth);
        for (int t = 0; t < kRegisterTokens; ++t) {
          float* row = &sums[(token + t) * pitch_ + channel];
          const float token_scale = tokens_.scale(token + t);
          for (int c = 0; c < kRegisterChannels; ++c) {
            row[c] += products[t][c] * (token_scale * channels_.scale(channel + c));
          }
        }
      }
    }
  }

  const Problem& problem_;
  int pitch_;
  Panel<kRegisterTokens> tokens_;
  Panel<kRegisterChannels> channels_;
  std::vector<float> y_;
  std::vector<float> up_;
};

// The first tile of each row of tiles, and the first token that none covers.
std::pair<std::vector<Tile>, int> list_rows(const Problem& problem, Blocking blocking) {
  std::vector<Tile> rows;
  int end = 0;
  for (int batch = 0; batch < problem.batch; ++batch) {
    const int first = problem.grouped ? end : 0;
    end = problem.grouped ? problem.routing.ends[batch * problem.routing.stride] : problem.m;
    for (int token = first; token < end; token += blocking.tokens) {
      rows.push_back({batch, token, 0, std::min(blocking.tokens, end - token), 0});
    }
  }
  return {std::move(rows), end};
}

void clear_rows_from(const Problem& problem, int first) {
  const Matrix& out = problem.out;
  for (int token = first; token < problem.m; ++token) {
    for (int channel = 0; channel < problem.n; ++channel) {
      store_element(out.data, out.dtype, out.index(0, token, channel), 0);
    }
  }
}

}  // namespace

void multiply(const Problem& problem, Blocking blocking) {
  const auto listed = list_rows(problem, blocking);
  const std::vector<Tile>& rows = listed.first;
  clear_rows_from(problem, listed.second);
  const std::int64_t tasks = std::ssize(rows) * ceil_div(problem.n, blocking.channels);
  if (tasks == 0) return;
  const auto threads = static_cast<int>(std::min<std::int64_t>(omp_get_max_threads(), tasks));
  // Made here, since an exception must not leave a parallel region.
  std::vector<Worker> workers(threads, Worker(problem, blocking));
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (std::int64_t task = 0; task < tasks; ++task) {
    Tile tile = rows[task % std::ssize(rows)];
    tile.channel = static_cast<int>(task / std::ssize(rows)) * blocking.channels;
    tile.channels = std::min(blocking.channels, problem.n - tile.channel);
    workers[omp_get_thread_num()].run(tile);
  }
}

}  // namespace tilesieve::gemm::cpu
