// Sorted sequences walk their prefix tree depth first: each adds only what it does not share with
// the one before it.
#include "tilesieve/prefixes.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "mask/arguments.hpp"

namespace tilesieve {

PackedPrefixes pack_prefixes(std::span<const std::vector<std::int64_t>> sequences) {
  std::vector<std::size_t> order(sequences.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::ranges::sort(order,
                    [&](std::size_t a, std::size_t b) { return sequences[a] < sequences[b]; });

  std::vector<std::int64_t> tokens;
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> subtree_ends;
  std::vector<std::vector<std::int64_t>> indices(sequences.size());
  std::vector<std::int64_t> path;  // where the latest sequence lies
  for (const std::size_t number : order) {
    const std::vector<std::int64_t>& sequence = sequences[number];
    const auto differs = std::ranges::mismatch(
        path, sequence, [&](std::int64_t at, std::int64_t token) { return tokens[at] == token; });
    path.erase(differs.in1, path.end());
    while (path.size() < sequence.size()) {
      positions.push_back(std::ssize(path));
      tokens.push_back(sequence[path.size()]);
      path.push_back(std::ssize(tokens) - 1);
    }
    subtree_ends.resize(tokens.size());
    for (const std::int64_t at : path) subtree_ends[at] = std::ssize(tokens);
    indices[number] = path;
  }

  const int length = mask::checked_length(std::ssize(tokens), "the number of packed tokens");
  Mask visible = Mask::eviction(
      TensorView::contiguous(subtree_ends.data(), DType::kInt64, Device::cpu(), {length}));
  return {std::move(tokens), std::move(positions), std::move(visible), std::move(indices)};
}

}  // namespace tilesieve
