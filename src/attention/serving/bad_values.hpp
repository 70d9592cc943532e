// Finds the first bad value in a serving call's tensors, on the host or on the GPU.
#pragma once

#include <cstdint>

#include "attention/serving/problem.hpp"
#include "core/float16.hpp"
#include "hw/team.hpp"

namespace tilesieve::attn {

// The scales of the keys' heads, and then the values'.
struct ScalesCheck {
  const Pages& keys;
  const Pages& values;

  [[nodiscard]] TS_HOST_DEVICE int heads() const { return static_cast<int>(keys.tensor.shape[2]); }
  [[nodiscard]] TS_HOST_DEVICE int count() const { return keys.is_fp8() ? 2 * heads() : 0; }
  [[nodiscard]] TS_HOST_DEVICE float at(int index) const {
    return index < heads() ? keys.scales.at(index) : values.scales.at(index - heads());
  }
  [[nodiscard]] TS_HOST_DEVICE bool is_bad(int index) const {
    return !HeadScales::is_good(at(index));
  }
  [[nodiscard]] TS_HOST_DEVICE LateError error_at(int index, const Complaints& complaints) const {
    return {complaints.scale, nullptr, index, same_bits<int>(at(index)), 0, heads()};
  }
};

// The first of `indices` that is not good, or -1.
template <hw::Team Team, class IsGood>
TS_DEVICE int first_bad(mask::Range indices, IsGood is_good) {
  for (int base = indices.begin; base < indices.end; base += Team::kSize) {
    const int index = base + Team::rank();
    const std::uint32_t bad = Team::votes(index < indices.end && !is_good(index));
    if (bad != 0) return base + hw::lowest_bit(bad);
  }
  return -1;
}

// Without `explain` if there is none. Kernels check values as they use them, and come here only to
// learn which was bad.
template <hw::Team Team>
TS_DEVICE LateError first_error(const PagedProblem& problem) {
  const Requests& requests = problem.requests;
  const Complaints& complaints = problem.complaints;
  const mask::Range all{0, requests.count + 1};
  int bad = first_bad<Team>(all, [&](int index) { return requests.has_good_offset(index); });
  if (bad >= 0) {
    return {
        complaints.offset, nullptr, bad, requests.offset(bad), requests.offset(max_of(bad - 1, 0)),
        requests.tokens};
  }
  bad = first_bad<Team>(all, [&](int index) { return requests.has_good_length(index); });
  if (bad >= 0)
    return {complaints.length, nullptr, bad, requests.length(bad), 0, requests.capacity};

  const ScalesCheck scales{problem.keys, problem.values};
  bad = first_bad<Team>({0, scales.count()}, [&](int index) { return !scales.is_bad(index); });
  if (bad >= 0) return scales.error_at(bad, complaints);

  bad = first_bad<Team>({0, requests.parents.is_given() ? requests.tokens : 0},
                        [&](int row) { return requests.has_good_parent(row); });
  if (bad >= 0) {
    const mask::Range rows = requests.at(requests.owner_of(bad)).rows;
    return {complaints.parent,        nullptr,          bad,
            requests.parents.at(bad), bad - rows.begin, rows.size()};
  }

  for (int index = 0; index < requests.count; ++index) {
    const Request request = requests.at(index);
    const mask::Range keys = requests.seen_by_any(request, request.rows);
    if (keys.empty()) continue;
    const auto page_at = [&](int column) { return requests.page_table.at(column, index); };
    bad =
        first_bad<Team>({keys.begin / requests.page_size, (keys.end - 1) / requests.page_size + 1},
                        [&](int column) { return requests.is_page(page_at(column)); });
    if (bad >= 0) return {complaints.page, nullptr, bad, page_at(bad), index, requests.pages};
  }
  return {};
}

// A hw::ValueCheck of the slots, and then the scales.
struct AppendCheck {
  const AppendProblem& problem;

  [[nodiscard]] TS_HOST_DEVICE int tokens() const { return static_cast<int>(problem.k.shape[1]); }
  [[nodiscard]] TS_HOST_DEVICE std::int64_t slots() const {
    return problem.keys.tensor.shape[0] * problem.keys.tensor.shape[1];
  }
  [[nodiscard]] TS_HOST_DEVICE ScalesCheck scales() const { return {problem.keys, problem.values}; }

  [[nodiscard]] TS_HOST_DEVICE int count() const { return tokens() + scales().count(); }
  [[nodiscard]] TS_HOST_DEVICE bool is_bad(int index) const {
    return index < tokens() ? problem.slots.at(index) >= slots()
                            : scales().is_bad(index - tokens());
  }
  [[nodiscard]] TS_HOST_DEVICE LateError error_at(int index) const {
    if (index >= tokens()) return scales().error_at(index - tokens(), problem.complaints);
    return {problem.complaints.cache_slot, nullptr, index, problem.slots.at(index), 0, slots()};
  }
};

// With the slot of `device`.
Complaints complaints_on(Device device);

}  // namespace tilesieve::attn
