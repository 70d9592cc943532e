// What each constructor of Mask means, stated once for the CPU and the GPU. A rule gives the rows
// hidden from one key. One that must know where the key's document begins or ends sets flags on
// tokens, and is told where the nearest flags are.
#pragma once

#include <cstdint>
#include <variant>

#include "core/portable.hpp"
#include "mask/integers.hpp"
#include "mask/intervals/intervals.hpp"

namespace tilesieve::mask {

struct Key {
  int batch;
  int head;
  int index;
};

// Where one kind of flag stands, seen from a key.
struct Flags {
  int previous;  // the last at or before the key, or -1
  int next;      // the first after the key, or the length
  int last;      // the last of all, or -1
};

// A Window whose open sides are kOpen, so that sums of a few terms stay within int64.
struct Reach {
  static constexpr std::int64_t kOpen = std::int64_t{1} << 61;

  std::int64_t left = kOpen;
  std::int64_t right = kOpen;
};

TS_HOST_DEVICE constexpr int to_row(std::int64_t value) {
  return static_cast<int>(clamp_to<std::int64_t>(value, 0, kFar));
}

// The one-run form, which intersections rely on.
TS_HOST_DEVICE constexpr HiddenRows visible_only_to(Range rows) {
  return {{0, rows.begin}, {rows.end, kFar}};
}

constexpr bool is_one_run(const HiddenRows& runs) {
  return runs.first.begin == 0 && runs.second.end == kFar;
}

TS_HOST_DEVICE constexpr Range visible_rows(const HiddenRows& one_run) {
  return {one_run.first.end, one_run.second.begin};
}

// The rows whose window holds `key`, when row i stands at position `i + offset`.
TS_HOST_DEVICE constexpr Range rows_reaching(int key, std::int64_t offset, Reach reach) {
  return {to_row(key - offset - reach.right), to_row(key - offset + reach.left + 1)};
}

TS_HOST_DEVICE bool starts_run(const Integers& values, int batch, int token) {
  return token == 0 || values.at(batch, 0, token) != values.at(batch, 0, token - 1);
}

namespace rule {

struct RowIndices {
  static constexpr int kFlagKinds = 0;
  Integers indices;
  int columns;
  bool causal;

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key) const {
    const auto r = [&](int column) {
      return to_row(indices.at(key.batch, key.head, key.index, column));
    };
    if (columns == 1) return visible_only_to({0, r(0)});
    if (columns == 4) return {{r(0), r(1)}, {r(2), r(3)}};
    return causal ? HiddenRows{{r(0), r(1)}, {0, 0}} : visible_only_to({r(1), r(0)});
  }
};

struct Documents {
  static constexpr int kFlagKinds = 1;
  Integers values;
  std::uint64_t step;  // from one token of a document to the next: 0 for ids, 1 for positions

  [[nodiscard]] TS_HOST_DEVICE bool flag(int /*kind*/, int batch, int token) const {
    const auto at = [&](int t) { return static_cast<std::uint64_t>(values.at(batch, 0, t)); };
    return token == 0 || at(token) != at(token - 1) + step;
  }
  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key /*key*/, Flags starts) const {
    return visible_only_to({starts.previous, starts.next});
  }
};

struct Blockwise {
  static constexpr int kFlagKinds = 1;
  Integers ids;

  [[nodiscard]] TS_HOST_DEVICE bool flag(int /*kind*/, int batch, int token) const {
    return starts_run(ids, batch, token);
  }
  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key /*key*/, Flags starts) const {
    return {{starts.next, max_of(starts.next, starts.last)}, {0, 0}};
  }
};

struct SharedPrefix {
  static constexpr int kFlagKinds = 2;
  Integers ids;
  Integers part;

  [[nodiscard]] TS_HOST_DEVICE bool flag(int kind, int batch, int token) const {
    return starts_run(kind == 0 ? ids : part, batch, token);
  }
  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key, Flags documents, Flags parts) const {
    const bool shared = part.at(key.batch, 0, key.index) == 0;
    return visible_only_to({0, shared ? documents.next : min_of(documents.next, parts.next)});
  }
};

// Safe for any values, though only nodes in depth-first order mean something. In that order a
// subtree is a run of nodes, which ends before the first whose parent lies before it.
struct Tree {
  static constexpr int kFlagKinds = 0;
  Integers parents;
  Integers lengths;
  int nodes;

  // `end` is where the node's own tokens end.
  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden_from(int batch, int node, std::int64_t end) const {
    for (int next = node + 1; next < nodes && parents.at(batch, 0, next) >= node; ++next) {
      end += to_row(lengths.at(batch, 0, next));
    }
    return visible_only_to({0, to_row(end)});
  }
  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key) const {
    std::int64_t end = 0;
    for (int node = 0; node < nodes; ++node) {
      end += to_row(lengths.at(key.batch, 0, node));
      if (key.index < end) return hidden_from(key.batch, node, end);
    }
    return visible_only_to({0, 0});
  }
};

struct PrefixLm {
  static constexpr int kFlagKinds = 2;
  Integers ids;
  Integers is_prefix;

  [[nodiscard]] TS_HOST_DEVICE bool flag(int kind, int batch, int token) const {
    return kind == 0 ? starts_run(ids, batch, token) : is_prefix.at(batch, 0, token) == 0;
  }
  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key, Flags documents, Flags others) const {
    const bool leading = others.previous < documents.previous;
    return visible_only_to({leading ? documents.previous : key.index, documents.next});
  }
};

// Safe for any offsets, though only ascending ones mean something.
struct Sequences {
  static constexpr int kFlagKinds = 0;
  Integers q_offsets;
  Integers k_offsets;
  int count;
  Reach reach;  // aligned bottom-right within each sequence

  // How many lie at or before `key`.
  [[nodiscard]] TS_HOST_DEVICE int offsets_up_to(int key) const {
    int low = 0;
    for (int high = count + 1; low < high;) {
      const int middle = low + (high - low) / 2;
      if (k_offsets.at(0, 0, middle) <= key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // From a row to its position, in the sequence that offset number `end` ends.
  [[nodiscard]] TS_HOST_DEVICE int offset_before(int end) const {
    return to_row(k_offsets.at(0, 0, end)) - to_row(q_offsets.at(0, 0, end));
  }

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key) const {
    const int end = offsets_up_to(key.index);
    if (end == 0 || end > count) return visible_only_to({0, 0});
    const Range rows{to_row(q_offsets.at(0, 0, end - 1)), to_row(q_offsets.at(0, 0, end))};
    return visible_only_to(intersection(rows, rows_reaching(key.index, offset_before(end), reach)));
  }
};

struct GlobalWindow {
  static constexpr int kFlagKinds = 0;
  int global_tokens;
  Reach reach;

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key) const {
    if (key.index < global_tokens) return {};
    const Range near = rows_reaching(key.index, 0, reach);
    return {{global_tokens, max_of(near.begin, global_tokens)}, {near.end, kFar}};
  }
};

struct Padding {
  static constexpr int kFlagKinds = 0;
  Integers keep;

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key) const {
    return visible_only_to({0, keep.at(key.batch, key.head, key.index) != 0 ? kFar : 0});
  }
};

struct OffsetBand {
  static constexpr int kFlagKinds = 0;
  Integers offsets;  // without data, `offset` holds
  std::int64_t offset;
  Reach reach;

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key) const {
    constexpr std::int64_t kLimit = Reach::kOpen / 2;
    const std::int64_t given = offsets.data == nullptr ? offset : offsets.at(key.batch, 0, 0);
    return visible_only_to(rows_reaching(key.index, clamp_to(given, -kLimit, kLimit), reach));
  }
};

struct Intersection {
  static constexpr int kFlagKinds = 0;

  // A mask in the one-run form, broadcast to the result's batch and heads.
  struct Side {
    const HiddenRows* values;
    std::int64_t batch_stride;
    std::int64_t head_stride;
    int heads_per_head;

    [[nodiscard]] TS_HOST_DEVICE Range rows(Key key) const {
      return visible_rows(hw::load_constant(values + key.batch * batch_stride +
                                            key.head / heads_per_head * head_stride + key.index));
    }
  };
  Side a;
  Side b;

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden(Key key) const {
    return visible_only_to(intersection(a.rows(key), b.rows(key)));
  }
};

}  // namespace rule

using Rule = std::variant<rule::RowIndices, rule::Documents, rule::Blockwise, rule::SharedPrefix,
                          rule::PrefixLm, rule::Sequences, rule::GlobalWindow, rule::Padding,
                          rule::OffsetBand, rule::Intersection, rule::Tree>;

// Asks a rule with flags. `flags_of(kind)` says where those of one kind stand.
template <class Flagged, class FlagsOf>
TS_HOST_DEVICE HiddenRows hidden_by(const Flagged& rule, Key key, FlagsOf flags_of) {
  if constexpr (Flagged::kFlagKinds == 1) {
    return rule.hidden(key, flags_of(0));
  } else {
    const Flags first = flags_of(0);
    return rule.hidden(key, first, flags_of(1));
  }
}

}  // namespace tilesieve::mask
