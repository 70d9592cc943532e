// Paged attention on the CPU. Its key tiles and its arithmetic are those of the forward pass, so a
// row has the same bits in both.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "attention/cpu/tiles.hpp"
#include "attention/serving/pieces.hpp"
#include "core/dtype.hpp"

namespace tilesieve::attn {
namespace cpu {
namespace {

// Up to 64 of the (token, query head) pairs that a request has for one KV head: a lane for each.
struct PagedItem {
  int request;
  int kv_head;
  std::int64_t first_pair;
};

// One thread's state.
class PagedPass {
 public:
  explicit PagedPass(const PagedProblem& problem)
      : math_(chosen_tile_math()),
        problem_(problem),
        forward_(problem.forward),
        requests_(problem.requests),
        scoring_(scoring_of(problem.forward)),
        queries_(forward_.size.head_dim),
        output_(forward_.size.value_dim),
        rows_(kLanes * std::max(queries_.size(), output_.size())) {}

  void attend(const PagedItem& item) {
    item_ = item;
    const Request request = requests_.at(item.request);
    const int group = forward_.size.group_size();
    lanes_ = static_cast<int>(std::min<std::int64_t>(
        std::int64_t{request.rows.size()} * group - item.first_pair, kLanes));
    for (int lane = 0; lane < lanes_; ++lane) {
      const std::int64_t pair = item.first_pair + lane;
      const int token = request.rows.begin + static_cast<int>(pair / group);
      pairs_[lane] = {token, item.kv_head * group + static_cast<int>(pair % group),
                      requests_.sight_of(request, token)};
    }
    read_queries();
    std::ranges::fill(output_, Line{});
    softmax_ = {filled_line(-FLT_MAX)};

    const Range tokens{pairs_[0].token, pairs_[lanes_ - 1].token + 1};
    const Range seen = requests_.seen_by_any(request, tokens);
    const Range whole = requests_.seen_by_all(request, tokens);
    for (int first = seen.begin / kLanes * kLanes; first < seen.end; first += kLanes) {
      const Range keys = intersection({first, first + kLanes}, seen);
      if (!keys.empty()) step(keys, keys.begin < whole.begin || keys.end > whole.end);
    }
    write_results();
  }

 private:
  struct Pair {
    int token;
    int head;
    Sight sight;
  };

  [[nodiscard]] void* row_of(const Operand& operand, const Pair& pair) const {
    return static_cast<std::byte*>(operand.data) +
           (pair.token * operand.row_stride + pair.head * operand.head_stride) *
               size_of(forward_.dtype);
  }

  void read_queries() {
    std::ranges::fill(queries_, Line{});
    const int channels = forward_.size.head_dim;
    for (int lane = 0; lane < lanes_; ++lane) {
      math_.widen(forward_.dtype, row_of(forward_.q, pairs_[lane]), 0, 1, channels, rows_.data());
      for (int c = 0; c < channels; ++c) queries_[c].lane[lane] = rows_[c];
    }
  }

  Matrix read(const Pages& cache, Range keys) {
    const Strided& tensor = cache.tensor;
    const int channels = cache.channels();
    const float scale = cache.scales.at(item_.kv_head);
    for (int key = keys.begin; key < keys.end; ++key) {
      const std::int64_t page = requests_.page_table.at(key / requests_.page_size, item_.request);
      const std::int64_t offset = page * tensor.strides[0] +
                                  key % requests_.page_size * tensor.strides[1] +
                                  item_.kv_head * tensor.strides[2];
      const void* const from =
          static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype);
      float* const to = &rows_[(key - keys.begin) * channels];
      if (cache.is_fp8()) {
        std::transform(static_cast<const Float8E4M3*>(from),
                       static_cast<const Float8E4M3*>(from) + channels, to,
                       [scale](Float8E4M3 stored) { return to_float(stored) * scale; });
      } else {
        math_.widen(tensor.dtype, from, 0, 1, channels, to);
      }
    }
    return {rows_.data(), keys.size(), channels, channels, 1};
  }

  void step(Range keys, bool partial) {
    TileMask mask{.lines = keys.size(), .lanes = lanes_, .partial = partial};
    for (int line = 0; partial && line < mask.lines; ++line) {
      for (int lane = 0; lane < lanes_; ++lane) {
        if (!pairs_[lane].sight.sees(keys.begin + line)) mask.hidden[line] |= 1ULL << lane;
      }
    }
    math_.multiply(read(problem_.keys, keys), queries_.data(), lanes_, nullptr, weights_.data());
    math_.softmax_step(mask, scoring_, weights_.data(), softmax_);
    math_.multiply(read(problem_.values, keys).transposed(), weights_.data(), lanes_,
                   &softmax_.rescale, output_.data());
  }

  void write_results() {
    const Extents& size = forward_.size;
    for (int lane = 0; lane < lanes_; ++lane) {
      const Pair& pair = pairs_[lane];
      const auto [factor, lse] =
          finish_row(double{softmax_.max.lane[lane]} * scoring_.unit, softmax_.sum.lane[lane],
                     forward_.sinks ? forward_.sinks[pair.head] : -INFINITY);
      if (forward_.lse) forward_.lse[std::int64_t{pair.head} * size.q_len + pair.token] = lse;
      for (int c = 0; c < size.value_dim; ++c) rows_[c] = output_[c].lane[lane] * factor;
      math_.narrow(forward_.dtype, rows_.data(), 0, 1, size.value_dim, row_of(forward_.out, pair));
    }
  }

  std::array<Line, kLanes> weights_{};
  Softmax softmax_{};
  std::array<Pair, kLanes> pairs_{};
  const TileMath& math_;
  const PagedProblem& problem_;
  const ForwardProblem& forward_;
  const Requests& requests_;
  PagedItem item_{};
  Scoring scoring_;
  int lanes_ = 0;
  std::vector<Line> queries_;
  std::vector<Line> output_;
  std::vector<float> rows_;
};

void attend(const PagedProblem& problem, void* /*workspace*/, Stream /*stream*/) {
  const Extents& size = problem.forward.size;
  std::vector<PagedItem> items;
  for (int request = 0; request <= problem.requests.count; ++request) {
    const std::int64_t pairs =
        std::int64_t{problem.requests.at(request).rows.size()} * size.group_size();
    for (int head = 0; head < size.kv_heads; ++head) {
      for (std::int64_t first = 0; first < pairs; first += kLanes)
        items.push_back({request, head, first});
    }
  }
  // Allocated here, since an exception cannot leave a parallel region.
  std::vector<PagedPass> passes(omp_get_max_threads(), PagedPass(problem));
#pragma omp parallel for schedule(dynamic) if (items.size() > 1)
  for (const PagedItem& item : items) passes[omp_get_thread_num()].attend(item);
}

constexpr int kFewPieces = 4096;

void append(const AppendProblem& problem, Stream /*stream*/) {
  const std::int64_t pieces = piece_count(problem);
#pragma omp parallel for if (pieces > kFewPieces)
  for (std::int64_t index = 0; index < pieces; ++index)
    append_piece<hw::OneThread>(problem, index, false);
}

void merge(const MergeProblem& problem, Stream /*stream*/) {
  const std::int64_t pieces = piece_count(problem);
#pragma omp parallel for if (pieces > kFewPieces)
  for (std::int64_t index = 0; index < pieces; ++index) merge_piece<hw::OneThread>(problem, index);
}

}  // namespace
}  // namespace cpu

const ServingOps& cpu_serving() {
  static constexpr ServingOps kOps{[](const PagedProblem&) { return std::size_t{0}; }, cpu::attend,
                                   cpu::append, cpu::merge};
  return kOps;
}

}  // namespace tilesieve::attn
