#include "attention/serving/bad_values.hpp"

#include <sstream>
#include <string>

#include "core/device.hpp"

namespace tilesieve::attn {
namespace {

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

std::string explain_offset(const LateError& error) {
  return joined("cu_seqlens_q must ascend from 0 to at most ", error.limit,
                ", the number of tokens; entry ", error.index, " is ", error.value,
                error.value < error.previous ? joined(", after ", error.previous) : "");
}

std::string explain_length(const LateError& error) {
  return joined("kv_lens must be from 0 to ", error.limit,
                ", the keys that a row of page_table holds; entry ", error.index, " is ",
                error.value);
}

std::string explain_page(const LateError& error) {
  return joined("page_table must name one of the cache's ", error.limit,
                " pages wherever a request sees keys; entry [", error.previous, ", ", error.index,
                "] is ", error.value);
}

std::string explain_parent(const LateError& error) {
  return joined(
      error.limit > kMostDraftTokens
          ? joined("parents must be -1, 0, 1 and so on in a request of more than ",
                   kMostDraftTokens, " new tokens")
          : "parents must be -1 or an earlier token, counted from the request's first new one",
      "; entry ", error.index, ", token ", error.previous, " of ", error.limit, ", is ",
      error.value);
}

std::string explain_scale(const LateError& error) {
  return joined(error.index < error.limit ? "k_scale" : "v_scale",
                " must be finite and positive in fp32; for head ", error.index % error.limit,
                " it is ", same_bits<float>(static_cast<int>(error.value)));
}

std::string explain_slot(const LateError& error) {
  return joined("slots must be below ", error.limit, ", the cache's pages x page_size; entry ",
                error.index, " is ", error.value);
}

}  // namespace

Complaints complaints_on([[maybe_unused]] Device device) {
  LateErrorSlot* slot = nullptr;
  if constexpr (kHasCuda) {
    if (is_gpu(device)) slot = late_error_slot();
  }
  return {slot,           explain_offset, explain_length, explain_page,
          explain_parent, explain_scale,  explain_slot};
}

}  // namespace tilesieve::attn
