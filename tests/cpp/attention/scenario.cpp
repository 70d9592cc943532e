#include "scenario.hpp"

#include <algorithm>
#include <cmath>

namespace tilesieve::test {
namespace {

Guarded indices_of(const IndexMask& mask, int kv_len, Device device) {
  std::vector<std::int32_t> values;
  for (int slice = 0; slice < mask.batch * mask.heads; ++slice) {
    for (int key = 0; key < kv_len; ++key) {
      for (const std::int32_t index : mask.indices(slice, key)) values.push_back(index);
    }
  }
  return Guarded::of_ints(values, {mask.batch, mask.heads, kv_len, std::ssize(mask.indices(0, 0))},
                          device);
}

}  // namespace

IndexMask causal_documents(const std::vector<int>& ends) {
  return {true, [ends](int, int key) { return std::vector{*std::ranges::upper_bound(ends, key)}; }};
}

Call::Call(const Scenario& s, Backend backend)
    : options{.causal = s.causal,
              .window = s.window,
              .scale = s.scale,
              .softcap = s.softcap,
              .backend = backend},
      device_(device_for(backend)) {
  const auto add_with_gradient = [&](const std::string& name, DType dtype,
                                     const std::vector<std::int64_t>& shape, int gap) {
    tensors_.try_emplace(name, dtype, shape, device_, gap);
    tensors_.try_emplace("d_" + name, dtype, shape, device_, gap);
  };
  add_with_gradient("q", s.dtype, {s.batch, s.q_len, s.heads, s.head_dim}, s.gap);
  add_with_gradient("k", s.dtype, {s.batch, s.kv_len, s.kv_heads, s.head_dim}, s.gap);
  add_with_gradient("v", s.dtype, {s.batch, s.kv_len, s.kv_heads, s.value_dim}, s.gap);
  add_with_gradient("out", s.dtype, {s.batch, s.q_len, s.heads, s.value_dim}, s.gap);
  add_with_gradient("lse", DType::kFloat32, {s.batch, s.heads, s.q_len}, 0);

  std::uint64_t seed = 0;
  for (const char* name : {"q", "k", "v"}) tensors_.at(name).write_gaussian(++seed, s.deviation);
  for (const char* name : {"d_out", "d_lse"}) tensors_.at(name).write_gaussian(++seed);
  if (!s.through_lse) tensors_.erase("d_lse");

  if (!s.sinks.empty()) {
    add_with_gradient("sinks", DType::kFloat32, {s.heads}, 0);
    tensors_.at("sinks").write(s.sinks);
    options.sinks = on_device("sinks");
  }
  if (!s.bias.empty()) {
    add_with_gradient("bias", s.dtype, s.bias, s.gap);
    tensors_.at("bias").write_gaussian(++seed);
    options.bias = on_device("bias");
  }
  if (s.alibi) {
    const std::vector<std::int64_t> shape{s.batch, s.heads};
    tensors_.try_emplace("alibi_slopes", DType::kFloat32, shape, device_, 0);
    tensors_.at("alibi_slopes").write_gaussian(++seed, 0.05F);
    options.alibi_slopes = on_device("alibi_slopes");
  }
  options.dropout = s.dropout;
  options.seed = ++seed;
  if (s.max_logit) {
    tensors_.try_emplace("max_logit", DType::kFloat32, std::vector<std::int64_t>{s.heads}, device_,
                         0);
  }
  if (s.mask) {
    indices_are_causal_ = s.mask->causal;
    tensors_.emplace("indices", indices_of(*s.mask, s.kv_len, device_));
    options.mask = Mask::from_row_indices(*on_device("indices"), s.mask->causal);
  }
}

std::optional<TensorView> Call::on_device(const std::string& name) const {
  return tensors_.contains(name) ? std::optional(tensors_.at(name).view()) : std::nullopt;
}

std::optional<TensorView> Call::on_host(const std::string& name) const {
  return tensors_.contains(name) ? std::optional(tensors_.at(name).host_view()) : std::nullopt;
}

AttentionTensors Call::tensors() const {
  return {*on_device("q"),  *on_device("k"), *on_device("v"),       *on_device("out"),
          on_device("lse"), std::nullopt,    on_device("max_logit")};
}

AttentionGradients Call::gradients() const {
  return {*on_device("d_out"), *on_device("d_q"),    *on_device("d_k"),  *on_device("d_v"),
          on_device("d_lse"),  on_device("d_sinks"), on_device("d_bias")};
}

Results Call::forward() {
  Guarded scratch = Guarded::of_bytes(attention_workspace(tensors(), options), device_);
  attention(tensors(), options, scratch.workspace());
  scratch.read_bytes();
  Results results;
  for (const char* name : {"out", "lse", "max_logit"}) {
    if (tensors_.contains(name)) results[name] = tensors_.at(name).read();
  }
  return results;
}

Results Call::forward_and_backward() {
  Results results = forward();
  Guarded scratch =
      Guarded::of_bytes(attention_backward_workspace(tensors(), gradients(), options), device_);
  attention_backward(tensors(), gradients(), options, scratch.workspace());
  scratch.read_bytes();
  for (const char* name : {"d_q", "d_k", "d_v", "d_sinks", "d_bias"}) {
    if (tensors_.contains(name)) results[name] = tensors_.at(name).read();
  }
  return results;
}

lab::AttentionCase Call::reference_case(bool backward) const {
  return {.q = *on_host("q"),
          .k = *on_host("k"),
          .v = *on_host("v"),
          .visibility = {on_host("indices"), indices_are_causal_, options.causal, options.window},
          .scale = options.scale,
          .softcap = options.softcap,
          .sinks = on_host("sinks"),
          .d_out = backward ? on_host("d_out") : std::nullopt,
          .d_lse = backward ? on_host("d_lse") : std::nullopt,
          .bias = on_host("bias"),
          .alibi_slopes = on_host("alibi_slopes"),
          .dropout = options.dropout,
          .seed = options.seed.value_or(0),
          .with_max_logit = tensors_.contains("max_logit")};
}

void Call::expect_accurate(const Results& results) const {
  const lab::AttentionCase attention = reference_case(results.contains("d_q"));
  for (const auto& [name, expected] : lab::expect(attention, lab::Sample::everything(attention))) {
    ASSERT_EQ(results.at(name).size(), expected.values.size()) << name;
    EXPECT_LE(largest_error(results.at(name), expected.values), expected.tolerance) << name;
  }
}

double largest_error(const std::vector<float>& actual, const std::vector<double>& expected) {
  double largest = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double error = actual[i] == expected[i] ? 0 : std::abs(actual[i] - expected[i]);
    if (std::isnan(error)) return INFINITY;
    largest = std::max(largest, error);
  }
  return largest;
}

Device device_for(Backend backend) {
  return backend == Backend::kSm90 || backend == Backend::kSm80 ? Device::cuda() : Device::cpu();
}

void skip_without(Backend backend) {
  if (device_for(backend) != Device::cpu() && std::ranges::count(backends(), backend) == 0) {
    GTEST_SKIP() << backend_name(backend) << " needs a GPU that runs it, and a build with nvcc";
  }
}

}  // namespace tilesieve::test
