// TMA: swizzles, bounds, and what the encoder accepts.
#include <string>
#include <vector>

#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

constexpr int kBoxRows = 12;
constexpr int kBoxPlanes = 2;
constexpr int kMaxBoxBytes = 128 * kBoxRows * kBoxPlanes;

// Loads a box, shows its raw bytes, and stores it into another tensor.
struct MoveBox {
  struct Params {
    hw::TensorMap source, target;
    hw::Coordinates<4> from, to;
    int bytes;
    std::uint16_t* raw;
  };
  struct SharedMemory {
    alignas(1024) hw::Shared<std::byte[kMaxBoxBytes]> box;
    hw::Barrier filled;
  };
  static constexpr int kThreads = 32;
  static constexpr const char* kName = "move_box";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const hw::SharedAddress box = hw::address_of(shared.box);
    set_up(shared.filled);
    if (!hw::elect_one()) return;
    hw::prefetch_tensor_map(params.source);
    hw::arrive_expecting(shared.filled, params.bytes);
    hw::tma_load(box, params.source, params.from, shared.filled);
    hw::wait(shared.filled, 0);
    hw::bulk_store(params.raw, box, params.bytes);
    hw::tma_store(params.target, params.to, box);
    hw::commit_stores();
    hw::wait_stores_read<0>();
  }
};

// 2 x 3 x 20 x 72 elements, in rows that are padded to 80.
constexpr std::array<int, 4> kExtents = {72, 20, 3, 2};
constexpr std::array<int, 4> kStrides = {1, 80, 80 * 20, 80 * 20 * 3};
constexpr int kElements = 2 * kStrides[3];

hw::TensorMapSpec spec_of(const std::uint16_t* data, int span, hw::Swizzle swizzle) {
  hw::TensorMapSpec spec{.data = data, .element_bytes = 2, .rank = 4, .swizzle = swizzle};
  spec.box = {span / 2, kBoxRows, kBoxPlanes, 1};
  for (int axis = 0; axis < 4; ++axis) {
    spec.extents[axis] = kExtents[axis];
    spec.byte_strides[axis] = std::int64_t{2} * kStrides[axis];
  }
  return spec;
}

// The index of a box's element in the tensor, or -1 outside it.
int locate(hw::Coordinates<4> corner, int element, int columns) {
  const std::array<int, 4> within = {element % columns, element / columns % kBoxRows,
                                     element / columns / kBoxRows, 0};
  int index = 0;
  for (int axis = 0; axis < 4; ++axis) {
    const int at = corner[axis] + within[axis];
    if (at < 0 || at >= kExtents[axis]) return -1;
    index += at * kStrides[axis];
  }
  return index;
}

void expect_box(hw::Swizzle swizzle, hw::Coordinates<4> from, hw::Coordinates<4> to) {
  constexpr std::uint16_t kUntouched = 0xffff;
  const int swizzle_span = 16 << static_cast<int>(swizzle);
  const int span = swizzle == hw::Swizzle::kNone ? 48 : swizzle_span;
  const int count = span / 2 * kBoxRows * kBoxPlanes;
  auto* source = allocate<std::uint16_t>(kElements);
  auto* target = allocate<std::uint16_t>(kElements);
  auto* raw = allocate<std::uint16_t>(count);
  for (int i = 0; i < kElements; ++i) {
    source[i] = i + 1;
    target[i] = kUntouched;
  }
  run<MoveBox>({hw::make_tensor_map(spec_of(source, span, swizzle)),
                hw::make_tensor_map(spec_of(target, span, swizzle)), from, to, 2 * count, raw});

  const std::string name = " with rows of " + std::to_string(span);
  std::vector<int> stored(kElements, kUntouched);
  for (int i = 0; i < count; ++i) {
    const int value = locate(from, i, span / 2) + 1;
    const int position = after_swizzle(2 * i, swizzle_span) / 2;
    expect_equal(raw[position], value, "load" + name, i);
    if (const int index = locate(to, i, span / 2); index >= 0) stored[index] = value;
  }
  for (int i = 0; i < kElements; ++i) expect_equal(target[i], stored[i], "store" + name, i);
}

const Case kBoxes("TMA boxes, swizzles and bounds", [] {
  using enum hw::Swizzle;
  for (const hw::Swizzle swizzle : {kNone, k32Bytes, k64Bytes, k128Bytes}) {
    expect_box(swizzle, {8, 3, 1, 1}, {0, 1, 0, 0});
    expect_box(swizzle, {64, 13, 2, 0}, {0, 0, 0, 1});
    expect_box(swizzle, {-8, -5, -1, 1}, {8, 2, 1, 0});
    expect_box(swizzle, {0, 0, 0, 0}, {64, 15, 2, 1});
    expect_box(swizzle, {0, 0, 0, 2}, {0, 0, 0, 0});
  }
});

const Case kEncoder("what a tensor map may describe", [] {
  const auto* data = allocate<std::uint16_t>(kElements);
  const auto expect = [&](bool accepted, const char* what, auto change) {
    hw::TensorMapSpec spec = spec_of(data, 128, hw::Swizzle::k128Bytes);
    change(spec);
    bool encoded = true;
    try {
      hw::make_tensor_map(spec);
    } catch (const Error&) {
      encoded = false;
    }
    expect_equal(encoded ? 1 : 0, accepted ? 1 : 0, what);
  };
  expect(true, "the plain map", [](auto& /*spec*/) {});
  expect(true, "a box longer than its axis", [](auto& spec) { spec.box[1] = 256; });
  expect(true, "strides in any order", [](auto& spec) { spec.byte_strides[3] = 16; });
  expect(true, "a stride of zero", [](auto& spec) { spec.byte_strides[2] = 0; });
  expect(true, "any stride on an axis of one", [](auto& spec) {
    spec.extents[3] = 1;
    spec.byte_strides[3] = 7;
  });
  expect(false, "an unaligned address", [&](auto& spec) { spec.data = data + 4; });
  expect(false, "an unaligned stride", [](auto& spec) { spec.byte_strides[1] = 168; });
  expect(false, "a negative stride", [](auto& spec) { spec.byte_strides[1] = -160; });
  expect(false, "a stride of 2^40", [](auto& spec) { spec.byte_strides[3] = 1LL << 40; });
  expect(false, "an empty axis", [](auto& spec) { spec.extents[2] = 0; });
  expect(false, "an empty box", [](auto& spec) { spec.box[2] = 0; });
  expect(false, "a box of 257", [](auto& spec) { spec.box[1] = 257; });
  expect(false, "rows of 8 bytes", [](auto& spec) { spec.box[0] = 4; });
  expect(false, "rows wider than the swizzle", [](auto& spec) { spec.box[0] = 72; });
});

}  // namespace
}  // namespace tilesieve::conformance
