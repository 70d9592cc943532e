// A stored mask is a Header, then its HiddenRows, all little-endian.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/state.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve {
namespace {

using mask::HiddenRows;
using mask::State;

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 4> kMagic{'T', 'S', 'M', 'K'};
constexpr std::int32_t kFormatVersion = 1;

struct Header {
  std::array<char, 4> magic;
  std::int32_t format_version;
  std::int32_t batch;
  std::int32_t heads;
  std::int32_t q_len;  // -1 for any
  std::int32_t kv_len;
  std::int32_t causal;
  std::int32_t one_run;
};

mask::Form form_of(std::span<const std::byte> bytes) {
  Header header{};
  if (bytes.size() >= sizeof(header)) std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.magic != kMagic) fail_value("these ", bytes.size(), " bytes are not a stored mask");
  if (header.format_version != kFormatVersion) {
    fail_value("the stored mask has format version ", header.format_version,
               "; this tilesieve reads version ", kFormatVersion);
  }
  const double keys = static_cast<double>(header.batch) * header.heads * header.kv_len;
  if (std::min({header.batch, header.heads, header.kv_len}) < 0 || header.q_len < -1 ||
      std::max(header.q_len, header.kv_len) > mask::kMaxLength ||
      keys * sizeof(HiddenRows) != static_cast<double>(bytes.size() - sizeof(header))) {
    fail_value("the stored mask is damaged: its shape does not match its ", bytes.size(), " bytes");
  }
  return {header.batch,
          header.heads,
          header.q_len < 0 ? std::nullopt : std::optional(header.q_len),
          header.kv_len,
          header.causal != 0,
          header.one_run != 0};
}

bool is_legal(const HiddenRows& rows, bool one_run) {
  const auto [least, most] =
      std::minmax({rows.first.begin, rows.first.end, rows.second.begin, rows.second.end});
  return least >= 0 && most <= mask::kFar &&
         (!one_run || (rows.first.begin == 0 && rows.second.end == mask::kFar));
}

}  // namespace

std::vector<std::byte> Mask::serialize() const {
  if (is_gpu(device())) {
    fail_value("only a CPU mask can be stored, and this one is on ", device(),
               "; use mask.to(\"cpu\")");
  }
  const mask::Form& form = state_->form();
  const Header header{kMagic,      kFormatVersion, form.batch,  form.heads, form.q_len.value_or(-1),
                      form.kv_len, form.causal,    form.one_run};
  std::vector<std::byte> bytes(sizeof(header) + form.bytes());
  std::memcpy(bytes.data(), &header, sizeof(header));
  copy_bytes(bytes.data() + sizeof(header), state_->values(), form.bytes(), {});
  return bytes;
}

Mask Mask::deserialize(std::span<const std::byte> bytes) {
  const mask::Form form = form_of(bytes);
  auto state = std::make_shared<State>(form, Queue{});
  state->assign(bytes.data() + sizeof(Header), {});
  if (!std::all_of(state->values(), state->values() + form.key_count(),
                   [&](const HiddenRows& rows) { return is_legal(rows, form.one_run); })) {
    fail_value("the stored mask is damaged: it holds rows out of range");
  }
  return State::wrap(std::move(state));
}

}  // namespace tilesieve
