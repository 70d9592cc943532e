// A stored mask is a Header and then, in version 1, its HiddenRows; in version 2, a CellHeader, its
// grid and its bitmaps. All is little-endian.
#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/state.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve {
namespace {

using mask::Bitmap;
using mask::HiddenRows;
using mask::State;

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 4> kMagic{'T', 'S', 'M', 'K'};
constexpr std::int32_t kIntervalsVersion = 1;
constexpr std::int32_t kCellsVersion = 2;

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

struct CellHeader {
  std::int32_t cells_down;
  std::int32_t bitmap_count;
};

// Takes a stored mask apart from the front.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes), size_(bytes.size()) {}

  template <class T>
  std::vector<T> take(std::int64_t count) {
    require(count >= 0 && static_cast<std::size_t>(count) <= rest_.size() / sizeof(T));
    std::vector<T> taken(count);
    copy_bytes(taken.data(), rest_.data(), count * sizeof(T), {});
    rest_ = rest_.subspan(count * sizeof(T));
    return taken;
  }

  void require(bool shape_matches) const {
    if (!shape_matches) {
      fail_value("the stored mask is damaged: its shape does not match its ", size_, " bytes");
    }
  }
  void require_end() const { require(rest_.empty()); }

 private:
  std::span<const std::byte> rest_;
  std::size_t size_;
};

bool is_legal(const HiddenRows& rows, bool one_run) {
  const auto [least, most] =
      std::minmax({rows.first.begin, rows.first.end, rows.second.begin, rows.second.end});
  return least >= 0 && most <= mask::kFar && (!one_run || is_one_run(rows));
}

bool is_filled_with(const Bitmap& bitmap, std::byte value) {
  return std::ranges::all_of(std::as_bytes(std::span(&bitmap, 1)),
                             [value](std::byte byte) { return byte == value; });
}

Mask read_intervals(const mask::Form& form, Reader& reader) {
  const auto keys = reader.take<HiddenRows>(form.key_count());
  reader.require_end();
  if (!std::ranges::all_of(keys,
                           [&](const HiddenRows& key) { return is_legal(key, form.one_run); })) {
    fail_value("the stored mask is damaged: it holds rows out of range");
  }
  return State::from_contents(form, {keys.data()}, Device::cpu(), nullptr);
}

Mask read_cells(mask::Form form, Reader& reader) {
  const CellHeader header = reader.take<CellHeader>(1).front();
  form.cells_down = header.cells_down;
  reader.require(header.bitmap_count >= mask::kUniformBitmaps && !form.one_run &&
                 form.has_cells() && form.cells_down <= mask::kMaxLength / mask::kCellSide + 1 &&
                 (!form.q_len || form.cells_down == ceil_div(*form.q_len, mask::kCellSide)));
  const auto grid = reader.take<int>(form.cell_count());
  const auto bitmaps = reader.take<Bitmap>(header.bitmap_count);
  reader.require_end();
  if (!std::ranges::all_of(grid,
                           [&](int index) { return 0 <= index && index < header.bitmap_count; }) ||
      !is_filled_with(bitmaps[mask::kAllVisible], std::byte{0}) ||
      !is_filled_with(bitmaps[mask::kAllHidden], ~std::byte{0})) {
    fail_value("the stored mask is damaged: its cells and bitmaps do not match");
  }
  return State::from_contents(form, {grid.data(), bitmaps}, Device::cpu(), nullptr);
}

}  // namespace

std::vector<std::byte> Mask::serialize() const {
  if (is_gpu(device())) {
    fail_value("only a CPU mask can be stored, and this one is on ", device(),
               "; use mask.to(\"cpu\")");
  }
  const mask::Form& form = state_->form();
  const mask::ContentsInUse held = state_->read({});
  const auto& [values, bitmaps] = held.contents;
  std::vector<std::byte> bytes;
  const auto append = [&bytes](const void* data, std::size_t size) {
    bytes.resize(bytes.size() + size);
    copy_bytes(bytes.data() + bytes.size() - size, data, size, {});
  };
  const Header header{kMagic,
                      form.has_cells() ? kCellsVersion : kIntervalsVersion,
                      form.batch,
                      form.heads,
                      form.q_len.value_or(-1),
                      form.kv_len,
                      form.causal,
                      form.one_run};
  const CellHeader cell_header{form.cells_down, static_cast<std::int32_t>(bitmaps.size())};
  append(&header, sizeof(header));
  if (form.has_cells()) append(&cell_header, sizeof(cell_header));
  append(values, form.bytes());
  append(bitmaps.data(), bitmaps.size_bytes());
  return bytes;
}

Mask Mask::deserialize(std::span<const std::byte> bytes) {
  Reader reader(bytes);
  const Header header = bytes.size() < sizeof(Header) ? Header{} : reader.take<Header>(1).front();
  if (header.magic != kMagic) fail_value("these ", bytes.size(), " bytes are not a stored mask");
  if (header.format_version != kIntervalsVersion && header.format_version != kCellsVersion) {
    fail_value("the stored mask has format version ", header.format_version,
               "; this tilesieve reads versions ", kIntervalsVersion, " and ", kCellsVersion);
  }
  reader.require(std::min({header.batch, header.heads, header.kv_len}) >= 0 && header.q_len >= -1 &&
                 std::max(header.q_len, header.kv_len) <= mask::kMaxLength &&
                 static_cast<double>(header.batch) * header.heads * header.kv_len <= 0x1p36);
  const mask::Form form{header.batch,
                        header.heads,
                        header.q_len < 0 ? std::nullopt : std::optional(header.q_len),
                        header.kv_len,
                        header.causal != 0,
                        header.one_run != 0};
  return header.format_version == kCellsVersion ? read_cells(form, reader)
                                                : read_intervals(form, reader);
}

}  // namespace tilesieve
