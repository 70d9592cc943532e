// What makes the nodes of a tree bad, stated once for the host and the GPU.
#pragma once

#include <cstdint>

#include "core/late_errors.hpp"
#include "mask/intervals/rules.hpp"

namespace tilesieve::mask {

// A hw::ValueCheck of every node's parent, and then of every node's length.
struct TreeCheck {
  rule::Tree tree;
  int batch;
  int length;  // of the token axis
  decltype(LateError::explain) explain_parent;
  decltype(LateError::explain) explain_length;

  [[nodiscard]] TS_HOST_DEVICE int count() const { return 2 * batch * tree.nodes; }

  [[nodiscard]] TS_HOST_DEVICE bool is_bad(int position) const {
    const int entry = position / tree.nodes % batch;
    const int node = position % tree.nodes;
    if (position < count() / 2) return !follows_its_parent(entry, node);
    const std::int64_t own = tree.lengths.at(entry, 0, node);
    return own < 0 || own > length || (node == tree.nodes - 1 && total(entry) > length);
  }

  [[nodiscard]] TS_HOST_DEVICE LateError error_at(int position) const {
    const int entry = position / tree.nodes % batch;
    const int node = position % tree.nodes;
    if (position < count() / 2) {
      return {explain_parent, nullptr, node, tree.parents.at(entry, 0, node), 0, 0};
    }
    return {explain_length, nullptr, node, tree.lengths.at(entry, 0, node), 0, length};
  }

 private:
  // In depth-first order, a parent is the node before or one of that node's ancestors.
  [[nodiscard]] TS_HOST_DEVICE bool follows_its_parent(int entry, int node) const {
    const std::int64_t parent = tree.parents.at(entry, 0, node);
    if (parent <= -1) return parent == -1;
    std::int64_t open = node - 1;
    while (open > parent) {
      open = min_of(tree.parents.at(entry, 0, static_cast<int>(open)), open - 1);
    }
    return open == parent;
  }

  [[nodiscard]] TS_HOST_DEVICE std::int64_t total(int entry) const {
    std::int64_t sum = 0;
    for (int node = 0; node < tree.nodes; ++node) sum += to_row(tree.lengths.at(entry, 0, node));
    return sum;
  }
};

// As for offsets: see offsets_check.hpp.
void judge_on_gpu(const TreeCheck& check, int* verdict, Stream stream);

}  // namespace tilesieve::mask
