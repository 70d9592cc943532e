#include <algorithm>
#include <array>
#include <vector>

#include "mask/intervals/fill.hpp"

namespace tilesieve::mask {
namespace {

// Walks along one batch entry and keeps track of one kind of flag.
class FlagCursor {
 public:
  template <class Flagged>
  void start(const Flagged& rule, int kind, int batch, int length) {
    positions_.assign(1, -1);
    for (int token = 0; token < length; ++token) {
      if (rule.flag(kind, batch, token)) positions_.push_back(token);
    }
    positions_.push_back(length);
    passed_ = 0;
  }

  // Keys come in ascending order.
  Flags at(int key) {
    while (positions_[passed_ + 1] <= key) ++passed_;
    return {positions_[passed_], positions_[passed_ + 1], positions_[positions_.size() - 2]};
  }

 private:
  std::vector<int> positions_;  // between -1 and the length
  std::size_t passed_ = 0;
};

template <class OneRule>
void fill(const OneRule& rule, const Table& table) {
  HiddenRows* next = table.values;
  if constexpr (OneRule::kFlagKinds == 0) {
    for (int batch = 0; batch < table.batch; ++batch) {
      for (int head = 0; head < table.heads; ++head) {
        for (int key = 0; key < table.kv_len; ++key) *next++ = rule.hidden({batch, head, key});
      }
    }
  } else {
    std::array<FlagCursor, OneRule::kFlagKinds> cursors;
    for (int batch = 0; batch < table.batch; ++batch) {
      for (int kind = 0; kind < OneRule::kFlagKinds; ++kind) {
        cursors[kind].start(rule, kind, batch, table.kv_len);
      }
      for (int key = 0; key < table.kv_len; ++key) {
        *next++ = hidden_by(rule, {batch, 0, key}, [&](int kind) { return cursors[kind].at(key); });
      }
    }
  }
}

// A node's keys are all alike, so each is asked once. Trees on the CPU have been checked.
void fill(const rule::Tree& tree, const Table& table) {
  std::fill_n(table.values, table.size(), visible_only_to({0, 0}));
  for (int batch = 0; batch < table.batch; ++batch) {
    HiddenRows* keys = table.values + std::int64_t{batch} * table.kv_len;
    std::int64_t begin = 0;
    for (int node = 0; node < tree.nodes; ++node) {
      const std::int64_t end = begin + tree.lengths.at(batch, 0, node);
      std::fill(keys + begin, keys + end, tree.hidden_from(batch, node, end));
      begin = end;
    }
  }
}

}  // namespace

void fill_on_cpu(const Rule& rule, const Table& table) {
  std::visit([&](const auto& one) { fill(one, table); }, rule);
}

void expand_on_cpu(const Plan& outline, bool* visible) {
  const std::int64_t count = outline.slice_count() * outline.q_len * outline.kv_len;
#pragma omp parallel for if (count > (1 << 20))
  for (std::int64_t position = 0; position < count; ++position) {
    visible[position] = is_visible(outline, position);
  }
}

}  // namespace tilesieve::mask
