#include "lab/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <utility>

#include "attention/score/dropout.hpp"
#include "core/float16.hpp"
#include "core/views.hpp"
#include "lab/visible_tiles.hpp"

namespace tilesieve::lab {
namespace {

using Index = std::int64_t;

constexpr double kInfinity = INFINITY;
constexpr Index kTile = VisibleTiles::kSide;

float element_at(const TensorView& tensor, Index offset) {
  return with_float_element(tensor.dtype, [&]<class Element>(Element) {
    return to_float(static_cast<const Element*>(tensor.data)[offset]);
  });
}

bool has_every_row(const AttentionCase& attention, const Sample& sample) {
  return std::ssize(sample.batches) == attention.q.shape[0] &&
         std::ssize(sample.rows) == attention.q.shape[1];
}

bool has_d_bias(const AttentionCase& attention, const Sample& sample) {
  return attention.bias && attention.d_out && has_every_row(attention, sample) &&
         std::ssize(sample.kv_heads) == attention.k.shape[2];
}

// Some rows of one batch entry and head.
class Rows {
 public:
  Rows() = default;
  Rows(const TensorView& tensor, Index batch, Index head, std::span<const Index> rows)
      : channels_(tensor.shape[3]) {
    values_.reserve(rows.size() * channels_);
    for (const Index row : rows) {
      const Index first =
          batch * tensor.strides[0] + row * tensor.strides[1] + head * tensor.strides[2];
      for (Index c = 0; c < channels_; ++c) {
        values_.push_back(element_at(tensor, first + c * tensor.strides[3]));
      }
    }
  }

  std::span<const float> operator[](Index index) const {
    return std::span(values_).subspan(index * channels_, channels_);
  }

 private:
  Index channels_ = 0;
  std::vector<float> values_;
};

std::vector<Index> all_below(Index count) {
  std::vector<Index> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

// The definition rounds nothing.
struct Exact {
  using Real = double;
  double operator()(double value) const { return value; }
};

// A plain implementation sums in fp32 and stores the result of each step in the input dtype.
struct Plain {
  using Real = float;
  DType dtype;

  float operator()(double value) const {
    return with_float_element(dtype, [&]<class Element>(Element) {
      return to_float(from_float<Element>(static_cast<float>(value)));
    });
  }
};

// A result, and for each of its values the size of the terms that were summed into it.
template <class Real>
struct Sums {
  std::vector<Real> values;
  std::vector<Real> sizes;

  void resize(Index count) {
    values.resize(count);
    sizes.resize(count);
  }

  void add(Index vector, Real weight, Real weight_size, std::span<const float> terms) {
    Real* const value = values.data() + vector * terms.size();
    Real* const size = sizes.data() + vector * terms.size();
    for (std::size_t c = 0; c < terms.size(); ++c) {
      value[c] += weight * terms[c];
      size[c] += weight_size * std::abs(terms[c]);
    }
  }
};

template <class Rounding>
class Evaluation {
 public:
  using Real = typename Rounding::Real;

  Evaluation(const AttentionCase& attention, const Sample& sample, Rounding rounding)
      : case_(attention), sample_(sample), round_(rounding) {
    const Index batches = std::ssize(sample.batches);
    const Index row_count = batches * std::ssize(sample.rows) * sampled_heads_;
    const Index key_count = batches * std::ssize(sample.keys) * std::ssize(sample.kv_heads);
    out.resize(row_count * case_.v.shape[3]);
    lse.resize(row_count);
    max_logit.resize(sampled_heads_, -kInfinity);
    if (has_d_bias(case_, sample)) d_bias.resize(element_count(*case_.bias));
    if (case_.d_out) {
      d_q.resize(row_count * case_.q.shape[3]);
      d_k.resize(key_count * case_.k.shape[3]);
      d_v.resize(key_count * case_.v.shape[3]);
      d_sinks.resize(sampled_heads_);
      squared_sink_terms.resize(sampled_heads_);
    }
    for (Index batch = 0; batch < batches; ++batch) {
      for (Index kv_head = 0; kv_head < std::ssize(sample.kv_heads); ++kv_head) {
        evaluate_group(batch, kv_head);
      }
    }
  }

  Sums<Real> out, d_q, d_k, d_v, d_sinks, d_bias;
  std::vector<double> lse, max_logit, squared_sink_terms;

 private:
  struct Row {
    Index index;
    std::span<const float> query;
    std::span<const float> d_out;
    Real d_lse = 0;
    Real largest = 0;   // of the pairs' logits
    Real top = 0;       // of those and the sink
    Real total = 0;     // the sum of exp(logit - top), the sink's included
    Real mean_d_p = 0;  // the gradient of the probabilities, averaged under them
  };

  using RowsByTile = std::vector<std::vector<const Row*>>;

  struct Pair {
    Index key;
    Real logit;
    Real slope;  // of the soft cap
    Real gain;   // of dropout
    Real d_p;
  };

  // The positions of `batch` and `kv_head` are those in the sample.
  void evaluate_group(Index batch_position, Index kv_position) {
    batch_ = sample_.batches[batch_position];
    const Index kv_head = sample_.kv_heads[kv_position];
    const std::vector<Index> all_keys = all_below(case_.k.shape[1]);
    keys_ = Rows(case_.k, batch_, kv_head, all_keys);
    values_ = Rows(case_.v, batch_, kv_head, all_keys);
    for (Index member = 0; member < group_size_; ++member) {
      head_ = kv_head * group_size_ + member;
      evaluate_head(batch_position, kv_position, kv_position * group_size_ + member);
    }
  }

  void evaluate_head(Index batch_position, Index kv_position, Index head_position) {
    tiles_ = VisibleTiles::of(case_, batch_, head_);
    stream_ = attn::Dropout{.seed = case_.seed}.stream(batch_, head_);
    const std::vector<Index> indices = needed_rows();
    const Rows queries(case_.q, batch_, head_, indices);
    const Rows d_outs = case_.d_out ? Rows(*case_.d_out, batch_, head_, indices) : Rows();
    const Index sampled_rows = std::ssize(sample_.rows);
    std::vector<Row> rows(indices.size());

#pragma omp parallel for schedule(dynamic, 4) if (rows.size() > 32)
    for (Index i = 0; i < std::ssize(rows); ++i) {
      Row& row = rows[i] = {indices[i], queries[i], d_outs[i], d_lse_of(indices[i])};
      const std::vector<Pair> pairs = normalise(row);
      if (i >= sampled_rows) continue;
      lse[(batch_position * sampled_heads_ + head_position) * sampled_rows + i] =
          row.top + std::log(row.total);
      sum_over_keys(row, pairs,
                    (batch_position * sampled_rows + i) * sampled_heads_ + head_position);
    }
    for (const Row& row : rows) {
      max_logit[head_position] = std::max<double>(max_logit[head_position], row.largest);
    }
    if (!case_.d_out) return;
    if (has_d_bias(case_, sample_)) {
      for (const Row& row : rows) add_bias_gradient(row);
    }

    RowsByTile rows_by_tile(tiles_.key_tiles.size());
    for (const Row& row : rows) rows_by_tile[row.index / kTile].push_back(&row);
    const Index sampled_keys = std::ssize(sample_.keys);
#pragma omp parallel for schedule(dynamic, 4) if (rows.size() > 32)
    for (Index j = 0; j < sampled_keys; ++j) {
      sum_over_rows(
          rows_by_tile, sample_.keys[j],
          (batch_position * sampled_keys + j) * std::ssize(sample_.kv_heads) + kv_position);
    }
    if (sink() == -kInfinity) return;
    for (const Row& row : rows) {
      const Real p = probability(row, sink());
      const Real term = round_(p * (row.d_lse - row.mean_d_p));
      d_sinks.values[head_position] += term;
      squared_sink_terms[head_position] += term * term;
      d_sinks.sizes[head_position] += p * (std::abs(row.d_lse) + std::abs(row.mean_d_p));
    }
  }

  // The sampled rows, then the others that add to a sampled key's gradients.
  [[nodiscard]] std::vector<Index> needed_rows() const {
    std::vector<Index> rows = sample_.rows;
    if (!case_.d_out) return rows;
    std::vector<bool> sampled(case_.q.shape[1]);
    for (const Index row : rows) sampled[row] = true;
    for (Index row = 0; row < std::ssize(sampled); ++row) {
      if (!sampled[row] && has_gradient(row) &&
          std::ranges::any_of(sample_.keys, [&](Index key) { return sees(row, key); })) {
        rows.push_back(row);
      }
    }
    return rows;
  }

  [[nodiscard]] bool has_gradient(Index row) const {
    const Rows d_out(*case_.d_out, batch_, head_, {&row, 1});
    return d_lse_of(row) != 0 || std::ranges::any_of(d_out[0], [](float x) { return x != 0; });
  }

  // Sets the row's statistics, and returns its visible pairs.
  std::vector<Pair> normalise(Row& row) const {
    std::vector<Pair> pairs;
    row.largest = -kInfinity;
    for (const Index tile : tiles_.key_tiles[row.index / kTile]) {
      for (Index key = tile * kTile; key < std::min((tile + 1) * kTile, case_.k.shape[1]); ++key) {
        if (!sees(row.index, key)) continue;
        pairs.push_back(pair_of(row, key));
        row.largest = std::max(row.largest, pairs.back().logit);
      }
    }
    row.top = std::max(row.largest, sink());
    if (sink() != -kInfinity) row.total = std::exp(sink() - row.top);
    for (const Pair& pair : pairs) row.total += std::exp(pair.logit - row.top);
    if (case_.d_out) {
      for (const Pair& pair : pairs) row.mean_d_p += probability(row, pair.logit) * pair.d_p;
    }
    return pairs;
  }

  void sum_over_keys(const Row& row, const std::vector<Pair>& pairs, Index slot) {
    for (const Pair& pair : pairs) {
      const Real p = probability(row, pair.logit);
      const Real weight = round_(p * pair.gain);
      out.add(slot, weight, weight, values_[pair.key]);
      if (case_.d_out) add_gradient(row, pair, p, keys_[pair.key], d_q, slot);
    }
  }

  void sum_over_rows(const RowsByTile& rows, Index key, Index slot) {
    for (const int tile : tiles_.row_tiles[key / kTile]) {
      for (const Row* const row : rows[tile]) {
        if (!sees(row->index, key)) continue;
        const Pair pair = pair_of(*row, key);
        const Real p = probability(*row, pair.logit);
        const Real weight = round_(p * pair.gain);
        d_v.add(slot, weight, weight, row->d_out);
        add_gradient(*row, pair, p, row->query, d_k, slot);
      }
    }
  }

  // Adds the gradient of the pair's product, times the product's other factor.
  void add_gradient(const Row& row, const Pair& pair, Real p, std::span<const float> factor,
                    Sums<Real>& sums, Index slot) const {
    const auto [d_logit, size] = logit_gradient(row, pair, p);
    sums.add(slot, round_(round_(d_logit * pair.slope) * scale_), size * std::abs(scale_), factor);
  }

  void add_bias_gradient(const Row& row) {
    const auto& shape = case_.bias->shape;
    for (Index key = 0; key < case_.k.shape[1]; ++key) {
      if (!sees(row.index, key)) continue;
      const Pair pair = pair_of(row, key);
      const auto [d_logit, size] = logit_gradient(row, pair, probability(row, pair.logit));
      const Index head = batch_ % shape[0] * shape[1] + head_ % shape[1];
      const Index slot = (head * shape[2] + row.index % shape[2]) * shape[3] + key % shape[3];
      d_bias.values[slot] += d_logit;
      d_bias.sizes[slot] += size;
    }
  }

  // And the size of its terms.
  [[nodiscard]] std::pair<Real, Real> logit_gradient(const Row& row, const Pair& pair,
                                                     Real p) const {
    return {round_(p * (pair.d_p - row.mean_d_p + row.d_lse)),
            p * (std::abs(pair.d_p) + std::abs(row.mean_d_p) + std::abs(row.d_lse))};
  }

  [[nodiscard]] Pair pair_of(const Row& row, Index key) const {
    Pair pair{key, round_(dot(row.query, keys_[key]) * scale_), 1, gain_of(row.index, key), 0};
    if (case_.d_out) pair.d_p = round_(dot(row.d_out, values_[key]) * pair.gain);
    if (case_.softcap) {
      const Real squashed = round_(std::tanh(round_(pair.logit / *case_.softcap)));
      pair.logit = round_(*case_.softcap * squashed);
      pair.slope = 1 - squashed * squashed;
    }
    if (case_.bias || case_.alibi_slopes) {
      pair.logit = round_(double{pair.logit} + bias_of(row.index, key) + alibi_of(row.index, key));
    }
    return pair;
  }

  [[nodiscard]] double bias_of(Index row, Index key) const {
    if (!case_.bias) return 0;
    const auto& shape = case_.bias->shape;
    const auto& strides = case_.bias->strides;
    return element_at(*case_.bias, batch_ % shape[0] * strides[0] + head_ % shape[1] * strides[1] +
                                       row % shape[2] * strides[2] + key % shape[3] * strides[3]);
  }

  [[nodiscard]] double alibi_of(Index row, Index key) const {
    if (!case_.alibi_slopes) return 0;
    const TensorView& slopes = *case_.alibi_slopes;
    const double slope = element_at(
        slopes, batch_ % slopes.shape[0] * slopes.strides[0] + head_ * slopes.strides[1]);
    return -slope * std::abs(row + case_.k.shape[1] - case_.q.shape[1] - key);
  }

  [[nodiscard]] Real gain_of(Index row, Index key) const {
    if (case_.dropout == 0) return 1;
    const bool drops = stream_.word(stream_.counter(row, key)) < std::floor(case_.dropout * 0x1p32);
    return drops ? 0 : 1 / (1 - case_.dropout);
  }

  [[nodiscard]] Real dot(std::span<const float> a, std::span<const float> b) const {
    Real sum = 0;
    const std::size_t count = a.size();
#pragma omp simd reduction(+ : sum)
    for (std::size_t c = 0; c < count; ++c) sum += Real{a[c]} * b[c];
    return round_(sum);
  }

  [[nodiscard]] Real probability(const Row& row, Real logit) const {
    return round_(std::exp(logit - row.top) / row.total);
  }

  [[nodiscard]] bool sees(Index row, Index key) const {
    return is_visible(case_, batch_, head_, row, key) && bias_of(row, key) != -kInfinity;
  }

  [[nodiscard]] Real sink() const {
    return case_.sinks ? element_at(*case_.sinks, head_ * case_.sinks->strides[0]) : -INFINITY;
  }

  [[nodiscard]] Real d_lse_of(Index row) const {
    if (!case_.d_lse) return 0;
    const auto& strides = case_.d_lse->strides;
    return element_at(*case_.d_lse, batch_ * strides[0] + head_ * strides[1] + row * strides[2]);
  }

  const AttentionCase& case_;
  const Sample& sample_;
  Rounding round_;
  double scale_ = case_.scale.value_or(1 / std::sqrt(case_.q.shape[3]));
  Index group_size_ = case_.q.shape[2] / std::max<Index>(case_.k.shape[2], 1);
  Index sampled_heads_ = std::ssize(sample_.kv_heads) * group_size_;

  Index batch_ = 0;
  Index head_ = 0;
  VisibleTiles tiles_;
  attn::DropoutStream stream_{};
  Rows keys_;
  Rows values_;
};

// The most that rounding to `dtype` moves a value of at most this size.
double one_rounding(DType dtype, double size) {
  if (dtype == DType::kFloat16) return std::max(size * 0x1p-11, 0x1p-25);
  return size * (dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-24);
}

Expected with_tolerance(Sums<double>& exact, const Sums<float>& plain, DType dtype,
                        double least_plain_error = 0) {
  double plain_error = least_plain_error;
  double largest = 0;
  double terms = 0;
  for (std::size_t i = 0; i < exact.values.size(); ++i) {
    const double error = std::abs(Plain{dtype}(plain.values[i]) - exact.values[i]);
    // Where the plain implementation overflows, it excuses nothing.
    if (std::isfinite(error)) plain_error = std::max(plain_error, error);
    largest = std::max(largest, std::abs(exact.values[i]));
    terms = std::max(terms, exact.sizes[i]);
  }
  return {std::move(exact.values), 2 * plain_error + one_rounding(dtype, largest) + 1e-5 * terms};
}

}  // namespace

Sample Sample::everything(const AttentionCase& attention) {
  return {all_below(attention.q.shape[0]), all_below(attention.k.shape[2]),
          all_below(attention.q.shape[1]), all_below(attention.k.shape[1])};
}

Index row_index(const AttentionCase& attention, Index batch, Index head, Index key, int column) {
  const TensorView& indices = *attention.visibility.indices;
  const auto& shape = indices.shape;
  const auto& strides = indices.strides;
  const Index first = (shape[0] == 1 ? 0 : batch) * strides[0] +
                      head / (attention.q.shape[2] / shape[1]) * strides[1] + key * strides[2];
  return static_cast<const std::int32_t*>(indices.data)[first + column * strides[3]];
}

bool is_visible(const AttentionCase& attention, Index batch, Index head, Index row, Index key) {
  const auto& [indices, indices_are_causal, causal, window] = attention.visibility;
  const Index ahead = key - (row + attention.k.shape[1] - attention.q.shape[1]);
  if (causal && ahead > 0) return false;
  if (window.left && -ahead > *window.left) return false;
  if (window.right && ahead > *window.right) return false;
  if (!indices) return true;

  const auto& shape = indices->shape;
  const auto r = [&](int column) { return row_index(attention, batch, head, key, column); };
  const auto between = [&](int column) { return r(column) <= row && row < r(column + 1); };
  if (indices_are_causal) return ahead <= 0 && !(shape[3] == 1 ? row >= r(0) : between(0));
  return !(shape[3] == 2 ? row >= r(0) || row < r(1) : between(0) || between(2));
}

Expectation expect(const AttentionCase& attention, const Sample& sample) {
  const DType dtype = attention.q.dtype;
  Evaluation exact(attention, sample, Exact{});
  const Evaluation plain(attention, sample, Plain{dtype});

  Expectation expectation;
  expectation["out"] = with_tolerance(exact.out, plain.out, dtype);
  expectation["lse"] = {std::move(exact.lse), 1e-3 + attention.softcap.value_or(0) / 2048};
  if (attention.with_max_logit && has_every_row(attention, sample)) {
    expectation["max_logit"] = {std::move(exact.max_logit), expectation["lse"].tolerance};
  }
  if (!attention.d_out) return expectation;

  expectation["d_q"] = with_tolerance(exact.d_q, plain.d_q, dtype);
  expectation["d_k"] = with_tolerance(exact.d_k, plain.d_k, dtype);
  expectation["d_v"] = with_tolerance(exact.d_v, plain.d_v, dtype);
  if (has_d_bias(attention, sample)) {
    expectation["d_bias"] = with_tolerance(exact.d_bias, plain.d_bias, dtype);
  }
  if (attention.sinks && has_every_row(attention, sample)) {
    // A head has one sum, whose plain error may be small by luck. This is its usual size.
    double squares = 0;
    for (const double of_head : exact.squared_sink_terms) squares = std::max(squares, of_head);
    const double usual = one_rounding(dtype, std::sqrt(squares));
    expectation["d_sinks"] = with_tolerance(exact.d_sinks, plain.d_sinks, dtype, usual);
  }
  return expectation;
}

}  // namespace tilesieve::lab
