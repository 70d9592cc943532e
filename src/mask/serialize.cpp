// A stored mask is a Header, a CellHeader, its HiddenRows or its grid and bitmaps, and a checksum
// of all that. Versions 1 (intervals, with no CellHeader) and 2 (cells) have no checksum. All is
// little-endian.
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
constexpr std::int32_t kCurrentVersion = 3;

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
  std::int32_t cells_down;  // 0 in an interval mask
  std::int32_t bitmap_count;
};

// FNV-1a. Each step is a bijection, so a change to any one byte changes the result.
std::uint64_t checksum_of(std::span<const std::byte> bytes) {
  std::uint64_t sum = 0xCBF29CE484222325;
  for (const std::byte byte : bytes) sum = (sum ^ static_cast<std::uint8_t>(byte)) * 0x100000001B3;
  return sum;
}

// Takes a stored mask apart from the front.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : all_(bytes), rest_(bytes) {}

  template <class T>
  std::vector<T> take(std::int64_t count) {
    require(count >= 0 && static_cast<std::size_t>(count) <= rest_.size() / sizeof(T));
    std::vector<T> taken(count);
    copy_bytes(taken.data(), rest_.data(), count * sizeof(T), {});
    rest_ = rest_.subspan(count * sizeof(T));
    return taken;
  }

  void take_checksum_off_the_end() {
    constexpr std::size_t kBytes = sizeof(std::uint64_t);
    require(rest_.size() >= kBytes);
    rest_ = rest_.first(rest_.size() - kBytes);
    if (Reader(all_.last(kBytes)).take<std::uint64_t>(1).front() !=
        checksum_of(all_.first(all_.size() - kBytes))) {
      fail_value("the stored mask is damaged: its checksum does not match");
    }
  }

  void require(bool shape_matches) const {
    if (!shape_matches) {
      fail_value("the stored mask is damaged: its shape does not match its ", all_.size(),
                 " bytes");
    }
  }
  void require_end() const { require(rest_.empty()); }

 private:
  std::span<const std::byte> all_;
  std::span<const std::byte> rest_;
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

Mask read_cells(mask::Form form, const CellHeader& header, Reader& reader) {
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
  return State::from_contents(form, mask::cell_contents(form, grid, bitmaps), Device::cpu(),
                              nullptr);
}

}  // namespace

std::vector<std::byte> Mask::serialize() const {
  if (is_gpu(device())) {
    fail_value("only a CPU mask can be stored, and this one is on ", device(),
               "; use mask.to(\"cpu\")");
  }
  const mask::Form& form = state_->form();
  const mask::ContentsInUse held = state_->read({});
  const auto& [values, bitmaps, scattered] = held.contents;
  std::vector<std::byte> bytes;
  const auto append = [&bytes](const void* data, std::size_t size) {
    bytes.resize(bytes.size() + size);
    copy_bytes(bytes.data() + bytes.size() - size, data, size, {});
  };
  const Header header{
      kMagic,      kCurrentVersion, form.batch,  form.heads, form.q_len.value_or(-1),
      form.kv_len, form.causal,     form.one_run};
  const CellHeader cell_header{form.cells_down, static_cast<std::int32_t>(bitmaps.size())};
  append(&header, sizeof(header));
  append(&cell_header, sizeof(cell_header));
  append(values, form.bytes());
  append(bitmaps.data(), bitmaps.size_bytes());
  const std::uint64_t checksum = checksum_of(bytes);
  append(&checksum, sizeof(checksum));
  return bytes;
}

Mask Mask::deserialize(std::span<const std::byte> bytes) {
  Reader reader(bytes);
  const Header header = bytes.size() < sizeof(Header) ? Header{} : reader.take<Header>(1).front();
  if (header.magic != kMagic) fail_value("these ", bytes.size(), " bytes are not a stored mask");
  if (header.format_version < kIntervalsVersion || header.format_version > kCurrentVersion) {
    fail_value("the stored mask has format version ", header.format_version,
               "; this tilesieve reads versions ", kIntervalsVersion, " to ", kCurrentVersion);
  }
  if (header.format_version == kCurrentVersion) reader.take_checksum_off_the_end();
  if (((header.causal | header.one_run) & ~1) != 0) {
    fail_value("the stored mask is damaged: its flags are not 0 or 1");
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
  if (header.format_version == kIntervalsVersion) return read_intervals(form, reader);
  const CellHeader cells = reader.take<CellHeader>(1).front();
  return header.format_version == kCellsVersion || cells.cells_down != 0
             ? read_cells(form, cells, reader)
             : read_intervals(form, reader);
}

}  // namespace tilesieve
