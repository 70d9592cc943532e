// Which rows and keys the requests of a paged call have, read alike by the host and by kernels.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "mask/intervals/intervals.hpp"

namespace tilesieve::attn {

// A caller's vector or matrix of int32 or int64.
struct Indices {
  const void* data = nullptr;
  bool is_wide = false;
  std::int64_t stride = 0;
  std::int64_t row_stride = 0;

  [[nodiscard]] TS_HOST_DEVICE bool is_given() const { return data != nullptr; }

  template <class Stored>
  [[nodiscard]] TS_HOST_DEVICE Stored load(int index, int row) const {
    return hw::load_constant(static_cast<const Stored*>(data) +
                             (index * stride + row * row_stride));
  }

  [[nodiscard]] TS_HOST_DEVICE std::int64_t at(int index, int row = 0) const {
    return is_wide ? load<std::int64_t>(index, row) : load<std::int32_t>(index, row);
  }
};

// The most new tokens of a request that may form a tree.
inline constexpr int kMostDraftTokens = 64;

// The keys that one token sees.
struct alignas(16) Sight {
  mask::Range keys;
  std::uint64_t hidden;  // of those, a bit for each key from the request's first new one
  int first_new;

  [[nodiscard]] TS_HOST_DEVICE bool sees(int key) const {
    const auto bit = static_cast<unsigned>(key - first_new);
    return keys.contains(key) && (bit >= kMostDraftTokens || (hidden >> bit & 1) == 0);
  }
};

struct Request {
  mask::Range rows;
  int length;

  // A row's place among the keys. It is negative where a request has more rows than keys.
  [[nodiscard]] TS_HOST_DEVICE int position_of(int row) const { return row - rows.end + length; }
};

// Nothing here reads outside a tensor, whatever values the tensors hold.
struct Requests {
  int count = 0;
  int tokens = 0;
  int pages = 0;
  int page_size = 1;
  int capacity = 0;  // the keys that a row of the page table holds
  mask::Band band;   // between a row's position and a key
  Indices page_table;
  Indices lengths;
  Indices offsets;  // these two may be absent
  Indices parents;
  // Of a varlen call, in the place of the table and the lengths: all keys lie in one page. Request
  // 0 then has the tokens before the first sequence, and no keys.
  Indices key_offsets;

  [[nodiscard]] TS_HOST_DEVICE bool is_packed() const { return key_offsets.is_given(); }

  [[nodiscard]] TS_HOST_DEVICE std::int64_t first_packed_key(int index) const {
    return key_offsets.at(max_of(index - 1, 0));
  }

  // Negative if it is bad.
  [[nodiscard]] TS_HOST_DEVICE std::int64_t length(int index) const {
    if (!is_packed()) return lengths.at(index);
    const std::int64_t begin = first_packed_key(index);
    const std::int64_t end = key_offsets.at(index);
    return begin < 0 || end < begin || end > capacity ? -1 : end - begin;
  }

  [[nodiscard]] TS_HOST_DEVICE std::int64_t offset(int index) const {
    if (is_packed()) return index == 0 ? 0 : offsets.at(index - 1);
    return offsets.is_given() ? offsets.at(index) : index;
  }

  // An index of `count` gives the tokens after the last request's, which have no keys.
  [[nodiscard]] TS_HOST_DEVICE Request at(int index) const {
    const auto up_to = [](std::int64_t value, int limit) {
      return static_cast<int>(clamp_to<std::int64_t>(value, 0, limit));
    };
    if (index == count) return {{up_to(offset(index), tokens), tokens}, 0};
    return {{up_to(offset(index), tokens), up_to(offset(index + 1), tokens)},
            up_to(length(index), capacity)};
  }

  // Whose token `row` is.
  [[nodiscard]] TS_HOST_DEVICE int owner_of(int row) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = high - (high - low) / 2;
      if (offset(middle) <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  [[nodiscard]] TS_HOST_DEVICE bool is_tree(const Request& request) const {
    return parents.is_given() && request.rows.size() <= kMostDraftTokens;
  }

  // Covers the keys that any of `rows` sees.
  [[nodiscard]] TS_HOST_DEVICE mask::Range seen_by_any(const Request& request,
                                                       mask::Range rows) const {
    if (rows.empty()) return {};
    const int first = is_tree(request) ? request.rows.begin : rows.begin;  // any may be a root
    return mask::intersection(
        band.keys_seen_by({request.position_of(first), request.position_of(rows.end)}),
        {0, request.length});
  }

  // Keys that every one of `rows` sees.
  [[nodiscard]] TS_HOST_DEVICE mask::Range seen_by_all(const Request& request,
                                                       mask::Range rows) const {
    const int end = is_tree(request) ? request.position_of(request.rows.begin)
                                     : request.position_of(rows.begin) + 1 - band.min_lag;
    return mask::intersection({request.position_of(rows.end - 1) - band.max_lag, end},
                              {0, request.length});
  }

  [[nodiscard]] TS_HOST_DEVICE Sight sight_of(const Request& request, int row) const {
    const int first_new = request.position_of(request.rows.begin);
    Sight sight{seen_by_any(request, {row, row + 1}), 0, first_new};
    if (!is_tree(request) || sight.keys.empty() || !request.rows.contains(row)) return sight;
    // The window counts along the token's own path, as if that alone had been decoded.
    std::uint64_t path = 0;
    int depth = -1;
    for (int node = row - request.rows.begin; node >= 0;) {
      if (++depth <= band.max_lag) path |= std::uint64_t{1} << node;
      const std::int64_t parent = parents.at(request.rows.begin + node);
      node = parent >= 0 && parent < node ? static_cast<int>(parent) : -1;
    }
    sight.keys.begin = max_of(first_new + depth - band.max_lag, 0);
    sight.hidden = ~path;
    return sight;
  }

  // Which values are good.

  [[nodiscard]] TS_HOST_DEVICE bool has_good_offset(int index) const {
    if (index == 0) return offset(0) == 0;
    return offset(index - 1) <= offset(index) && offset(index) <= tokens;
  }

  [[nodiscard]] TS_HOST_DEVICE bool has_good_length(int index) const {
    return index == count || (length(index) >= 0 && length(index) <= capacity);
  }

  [[nodiscard]] TS_HOST_DEVICE bool is_page(std::int64_t number) const {
    return number >= 0 && number < pages;
  }

  [[nodiscard]] TS_HOST_DEVICE bool has_good_parent(int row) const {
    const int index = owner_of(row);
    if (index == count) return true;
    const Request request = at(index);
    const int node = row - request.rows.begin;
    const std::int64_t parent = parents.at(row);
    return is_tree(request) ? parent >= -1 && parent < node : parent == node - 1;
  }
};

}  // namespace tilesieve::attn
