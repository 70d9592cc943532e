#include <string>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/state.hpp"
#include "mask/tree_check.hpp"
#include "mask/verdict.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve {
namespace {

std::string explain_parent(const LateError& error) {
  return "parents must be in depth-first order, where a node's parent is -1, the node before it or "
         "an ancestor of that one; node " +
         std::to_string(error.index) + " has the parent " + std::to_string(error.value);
}

std::string explain_length(const LateError& error) {
  return "lengths must be at least 0 and add up to at most " + std::to_string(error.limit) +
         ", the number of tokens; node " + std::to_string(error.index) + " has " +
         std::to_string(error.value);
}

}  // namespace

Mask Mask::tree(const TensorView& parents, const TensorView& lengths, std::int64_t length,
                Stream stream) {
  const mask::Input links = mask::per_token(parents, "parents");
  const mask::Input sizes = mask::per_token(lengths, "lengths");
  require_device(lengths, "lengths", parents.device, "parents");
  if (sizes.batch != links.batch || sizes.length != links.length) {
    fail_value("lengths must have the shape of parents, ", shape_text(parents), ", got ",
               shape_text(lengths));
  }
  mask::checked_count(std::int64_t{2} * links.batch * links.length, "twice the number of nodes");
  const int tokens = mask::checked_length(length, "length");
  const mask::rule::Tree rule{links.values, sizes.values, links.length};
  const mask::TreeCheck check{rule, links.batch, tokens, explain_parent, explain_length};

  const Device device = parents.device;
  for (int position = 0; !is_gpu(device) && position < check.count(); ++position) {
    if (!check.is_bad(position)) continue;
    const LateError error = check.error_at(position);
    fail_value(error.explain(error));
  }
  Mask made =
      mask::State::from_rule({links.batch, 1, tokens, tokens, true, true}, rule, device, stream);
  if (is_gpu(device)) {
    const DeviceGuard guard(device);
    mask::judge(check, mask::State::of(made), Queue::of(device, stream));
  }
  return made;
}

}  // namespace tilesieve
