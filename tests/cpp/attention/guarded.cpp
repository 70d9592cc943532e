#include "guarded.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "core/dtype.hpp"
#include "core/float16.hpp"
#include "lab/inputs.hpp"

#ifdef TILESIEVE_HAS_CUDA
#include "core/cuda.hpp"
#endif

namespace tilesieve::test {
namespace {

constexpr std::size_t kMargin = 1024;
constexpr std::align_val_t kAlignment{256};
constexpr std::byte kNan{0xFF};  // repeated, a NaN in every float format

std::shared_ptr<std::byte> allocate([[maybe_unused]] Device device, std::size_t bytes) {
#ifdef TILESIEVE_HAS_CUDA
  if (device != Device::cpu()) {
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes), "allocating");
    return {static_cast<std::byte*>(data), cudaFree};
  }
#endif
  return {static_cast<std::byte*>(operator new(bytes, kAlignment)),
          [](std::byte* data) { operator delete(data, kAlignment); }};
}

void mirror([[maybe_unused]] std::byte* to, [[maybe_unused]] const std::byte* from,
            [[maybe_unused]] std::size_t bytes) {
#ifdef TILESIEVE_HAS_CUDA
  if (to != from) check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
#endif
}

}  // namespace

Guarded::Guarded(DType dtype, const std::vector<std::int64_t>& shape, Device device, int gap)
    : view_{nullptr, dtype, device, static_cast<int>(shape.size())},
      run_bytes_(shape.back() * size_of(dtype)),
      run_pitch_((shape.back() + gap) * size_of(dtype)) {
  std::ranges::copy(shape, view_.shape.begin());
  view_.strides[view_.rank - 1] = 1;
  for (int axis = view_.rank - 2; axis >= 0; --axis) {
    view_.strides[axis] = static_cast<std::int64_t>(run_count_) * (shape.back() + gap);
    run_count_ *= shape[axis];
  }
  total_bytes_ = run_count_ * run_pitch_ + 2 * kMargin;
  host_ = allocate(Device::cpu(), total_bytes_);
  device_ = device == Device::cpu() ? host_ : allocate(device, total_bytes_);
  view_.data = device_.get() + kMargin;
  std::fill_n(host_.get(), total_bytes_, kNan);
  mirror(device_.get(), host_.get(), total_bytes_);
}

Guarded Guarded::of_ints(const std::vector<std::int32_t>& values,
                         const std::vector<std::int64_t>& shape, Device device) {
  Guarded tensor(DType::kInt32, shape, device);
  tensor.write_bytes(values.data());
  return tensor;
}

Guarded Guarded::of_bytes(std::size_t count, Device device) {
  return {DType::kUInt8, {static_cast<std::int64_t>(count)}, device};
}

Workspace Guarded::workspace() const { return {view_.data, run_bytes_}; }

TensorView Guarded::host_view() const {
  TensorView view = view_;
  view.data = host_.get() + kMargin;
  view.device = Device::cpu();
  return view;
}

std::int64_t Guarded::count() const {
  return static_cast<std::int64_t>(run_count_ * run_bytes_) / size_of(view_.dtype);
}

void Guarded::write_bytes(const void* dense) {
  for (std::size_t run = 0; run < run_count_; ++run) {
    std::copy_n(static_cast<const std::byte*>(dense) + run * run_bytes_, run_bytes_,
                host_.get() + kMargin + run * run_pitch_);
  }
  mirror(device_.get(), host_.get(), total_bytes_);
}

std::vector<std::byte> Guarded::read_bytes() {
  mirror(host_.get(), device_.get(), total_bytes_);
  std::vector<std::byte> outside(host_.get(), host_.get() + total_bytes_);
  std::vector<std::byte> dense(run_count_ * run_bytes_);
  for (std::size_t run = 0; run < run_count_; ++run) {
    std::byte* const first = outside.data() + kMargin + run * run_pitch_;
    std::copy_n(first, run_bytes_, dense.data() + run * run_bytes_);
    std::fill_n(first, run_bytes_, kNan);
  }
  EXPECT_EQ(std::ranges::count(outside, kNan), std::ssize(outside))
      << "memory outside a tensor was written";
  return dense;
}

void Guarded::write(const std::vector<float>& values) {
  ASSERT_EQ(std::ssize(values), count());
  with_float_element(view_.dtype, [&]<class Element>(Element) {
    std::vector<Element> elements(values.size());
    std::ranges::transform(values, elements.begin(), from_float<Element>);
    write_bytes(elements.data());
  });
}

std::vector<float> Guarded::read() {
  const std::vector<std::byte> bytes = read_bytes();
  std::vector<float> values(count());
  with_float_element(view_.dtype, [&]<class Element>(Element element) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&element, &bytes[i * sizeof(Element)], sizeof(Element));
      values[i] = to_float(element);
    }
  });
  return values;
}

void Guarded::write_gaussian(std::uint64_t seed, float deviation) {
  std::vector<float> values(count());
  lab::fill_gaussian(values.data(), DType::kFloat32, count(), seed);
  for (float& value : values) value *= deviation;
  write(values);
}

}  // namespace tilesieve::test
