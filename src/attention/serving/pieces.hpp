// append_kv and merge, in pieces of eight channels. The host's threads and the GPU's both run this.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attention/serving/problem.hpp"
#include "core/float8.hpp"
#include "hw/team.hpp"

namespace tilesieve::attn {

inline constexpr int kPieceChannels = 8;
using Piece = hw::Array<float, kPieceChannels>;

// What one access moves of a piece, where the tensor's layout allows that.
template <class Element>
using WholePiece = hw::Vector<Element, kPieceChannels>;

template <class Element>
TS_HOST_DEVICE bool moves_whole(const Strided& tensor, const Strided::Index& first) {
  return tensor.strides[3] == 1 && first[3] + kPieceChannels <= tensor.shape[3] &&
         reinterpret_cast<std::uintptr_t>(tensor.at<Element>(first)) %
                 sizeof(WholePiece<Element>) ==
             0;
}

template <class Element>
TS_DEVICE Piece read_piece_of(const Strided& tensor, const Strided::Index& first) {
  const Element* const from = tensor.at<Element>(first);
  WholePiece<Element> stored{};
  if (moves_whole<Element>(tensor, first)) {
    stored = hw::load_constant(reinterpret_cast<const WholePiece<Element>*>(from));
  } else {
    TS_UNROLL
    for (int i = 0; i < kPieceChannels; ++i) {
      if (first[3] + i < tensor.shape[3])
        stored[i] = hw::load_constant(from + i * tensor.strides[3]);
    }
  }
  Piece piece;
  TS_UNROLL
  for (int i = 0; i < kPieceChannels; ++i) piece[i] = to_float(stored[i]);
  return piece;
}

template <hw::Team Team, class Element>
TS_DEVICE void write_piece_of(const Strided& tensor, const Strided::Index& first,
                              const Piece& piece) {
  WholePiece<Element> stored;
  TS_UNROLL
  for (int i = 0; i < kPieceChannels; ++i) {
    if constexpr (std::is_same_v<Element, Float8E4M3>) {
      stored[i] = to_float8<Element>(piece[i]);
    } else {
      stored[i] = from_float<Element>(piece[i]);
    }
  }
  Element* const to = tensor.at<Element>(first);
  if (moves_whole<Element>(tensor, first))
    return Team::store_each(reinterpret_cast<WholePiece<Element>*>(to), stored);
  TS_UNROLL
  for (int i = 0; i < kPieceChannels; ++i) {
    if (first[3] + i < tensor.shape[3]) Team::store_each(to + i * tensor.strides[3], stored[i]);
  }
}

// Channels past the tensor's end read as zeros, and are not written.
TS_DEVICE Piece read_piece(const Strided& tensor, const Strided::Index& first) {
  if (tensor.dtype == DType::kBFloat16) return read_piece_of<BFloat16>(tensor, first);
  if (tensor.dtype == DType::kFloat16) return read_piece_of<Float16>(tensor, first);
  return read_piece_of<float>(tensor, first);
}

template <hw::Team Team>
TS_DEVICE void write_piece(const Strided& tensor, const Strided::Index& first, const Piece& piece) {
  if (tensor.dtype == DType::kBFloat16) return write_piece_of<Team, BFloat16>(tensor, first, piece);
  if (tensor.dtype == DType::kFloat16) return write_piece_of<Team, Float16>(tensor, first, piece);
  if (tensor.dtype == DType::kFloat32) return write_piece_of<Team, float>(tensor, first, piece);
  write_piece_of<Team, Float8E4M3>(tensor, first, piece);
}

TS_HOST_DEVICE int pieces_in_row(const Strided& tensor) {
  return ceil_div(static_cast<int>(tensor.shape[3]), kPieceChannels);
}

TS_HOST_DEVICE std::int64_t piece_count(const AppendProblem& problem) {
  return problem.k.shape[1] * problem.k.shape[2] *
         (pieces_in_row(problem.k) + pieces_in_row(problem.v));
}

// A `spoiled` call stores NaN, in those of its slots that exist.
template <hw::Team Team>
TS_DEVICE void append_piece(const AppendProblem& problem, std::int64_t index, bool spoiled) {
  const int key_pieces = pieces_in_row(problem.k);
  const int pieces = key_pieces + pieces_in_row(problem.v);
  const std::int64_t row = index / pieces;
  const auto token = static_cast<int>(row / problem.k.shape[2]);
  const auto head = static_cast<int>(row - token * problem.k.shape[2]);
  const auto in_row = static_cast<int>(index - row * pieces);
  const bool is_key = in_row < key_pieces;
  const int channel = (is_key ? in_row : in_row - key_pieces) * kPieceChannels;

  const Pages& cache = is_key ? problem.keys : problem.values;
  const std::int64_t slot = problem.slots.at(token);
  Piece piece = read_piece(is_key ? problem.k : problem.v, {0, token, head, channel});
  const std::int64_t page_size = cache.tensor.shape[1];
  if (slot < 0 || slot >= cache.tensor.shape[0] * page_size) return;
  if (cache.is_fp8() || spoiled) {
    const float scale = spoiled ? NAN : cache.scales.at(head);
    TS_UNROLL
    for (float& value : piece.values) value /= scale;
  }
  write_piece<Team>(cache.tensor, {slot / page_size, slot % page_size, head, channel}, piece);
}

// A row without channels still has its lse.
TS_HOST_DEVICE int merged_pieces_in_row(const MergeProblem& problem) {
  return max_of(pieces_in_row(problem.merged.out), 1);
}

TS_HOST_DEVICE std::int64_t piece_count(const MergeProblem& problem) {
  const Strided::Index& shape = problem.merged.out.shape;
  return shape[0] * shape[1] * shape[2] * merged_pieces_in_row(problem);
}

template <hw::Team Team>
TS_DEVICE void merge_piece(const MergeProblem& problem, std::int64_t index) {
  const Strided::Index& shape = problem.merged.out.shape;
  const int pieces = merged_pieces_in_row(problem);
  const std::int64_t line = index / pieces;
  const std::int64_t token = line / shape[2];
  const Strided::Index first{token / shape[1], token % shape[1], line % shape[2],
                             index % pieces * kPieceChannels};
  const Strided::Index in_lse{0, first[0], first[2], first[1]};
  const auto lse_of = [&](int part) {
    return hw::load_constant(problem.parts[part].lse.at<float>(in_lse));
  };

  float top = -INFINITY;
  for (int part = 0; part < problem.count; ++part) top = max_of(top, lse_of(part));
  Piece sums{};
  float total = 0;
  for (int part = 0; part < problem.count; ++part) {
    const float lse = lse_of(part);
    if (lse == -INFINITY) continue;  // it saw no key, so its `out` does not matter
    const float weight = expf(lse - top);
    const Piece piece = read_piece(problem.parts[part].out, first);
    total += weight;
    TS_UNROLL
    for (int i = 0; i < kPieceChannels; ++i) sums[i] += weight * piece[i];
  }
  const float normalizer = total == 0 ? 0 : 1 / total;
  TS_UNROLL
  for (float& sum : sums.values) sum *= normalizer;
  write_piece<Team>(problem.merged.out, first, sums);
  if (first[3] == 0) Team::store_each(problem.merged.lse.at<float>(in_lse), top + logf(total));
}

}  // namespace tilesieve::attn
