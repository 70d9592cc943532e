#include "attention/api/serving_arguments.hpp"

#include <algorithm>

#include "attention/api/staging.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"

namespace tilesieve::attn {
namespace {

HeadScales checked_scales(const std::optional<CacheScale>& scale, const char* name,
                          const TensorView& cache, const Leader& leader) {
  if (scale.has_value() != (cache.dtype == DType::kFloat8E4M3)) {
    fail_value(name, scale ? " was given" : " is missing", ", and the cache is ", cache.dtype,
               "; float8_e4m3fn caches, and no others, take k_scale and v_scale");
  }
  if (!scale) return {};
  if (const float* number = std::get_if<float>(&*scale)) {
    if (!HeadScales::is_good(*number))
      fail_value(name, " must be finite and positive in fp32, got ", *number);
    return {*number};
  }
  const auto& view = std::get<TensorView>(*scale);
  require_well_formed(view, name);
  require_device(view, name, leader.view.device, leader.name);
  require_floats(view, name);
  const bool is_one = element_count(view) == 1;
  if (!is_one && (view.rank != 1 || view.shape[0] != cache.shape[2])) {
    fail_value(name, " must be one value or have shape [", cache.shape[2], "], got ",
               shape_text(view));
  }
  return {
      1,
      {view.data, view.dtype, {1, 1, 1, cache.shape[2]}, {0, 0, 0, is_one ? 0 : view.strides[0]}}};
}

void check_pages(const TensorView& cache, const char* name, int most_channels,
                 const Leader& leader) {
  require_axes(cache, name, 4, "[pages, page_size, kv_heads, head_dim]");
  require_device(cache, name, leader.view.device, leader.name);
  if (cache.dtype != leader.view.dtype && cache.dtype != DType::kFloat8E4M3) {
    fail_type(name, " must be float8_e4m3fn or have ", leader.name, "'s dtype (", leader.view.dtype,
              "), got ", cache.dtype);
  }
  if (std::min({cache.shape[1], cache.shape[2], cache.shape[3]}) < 1 ||
      cache.shape[3] > most_channels) {
    fail_value(name, " must have a page_size and kv_heads of at least 1, and a head dim from 1 to ",
               most_channels, ", got shape ", shape_text(cache));
  }
  for (int axis = 0; axis < 3; ++axis) mask::checked_count(cache.shape[axis], name);
  if (cache.shape[3] > 1 && cache.strides[3] != 1 && cache.shape[0] > 0) {
    fail_value(name, "'s last axis must have a stride of 1, got ", cache.strides[3]);
  }
}

}  // namespace

void require_axes(const TensorView& view, const char* name, int rank, const char* axes) {
  require_well_formed(view, name);
  if (view.rank != rank) fail_value(name, " must have shape ", axes, ", got ", shape_text(view));
}

void require_floats(const TensorView& view, const char* name) {
  if (view.dtype != DType::kBFloat16 && view.dtype != DType::kFloat16 &&
      view.dtype != DType::kFloat32) {
    fail_type(name, " must be bfloat16, float16 or float32, got ", view.dtype);
  }
}

bool holds_indices(const TensorView& view) {
  return view.dtype == DType::kInt32 || view.dtype == DType::kInt64;
}

Indices indices_of(const TensorView& view) {
  return {view.data, view.dtype == DType::kInt64, view.strides[view.rank - 1], view.strides[0]};
}

Indices checked_indices(const TensorView& view, const char* name, const Leader& leader,
                        std::initializer_list<std::int64_t> shape) {
  require_well_formed(view, name);
  require_device(view, name, leader.view.device, leader.name);
  if (!holds_indices(view)) fail_type(name, " must be int32 or int64, got ", view.dtype);
  require_shape(view, name, shape);
  return indices_of(view);
}

CheckedCache checked_cache(const PagedCache& cache, const Leader& leader) {
  const auto& [k, v, k_scale, v_scale] = cache;
  check_pages(k, "k_cache", kMostLatentChannels, leader);
  check_pages(v, "v_cache", kMostWideChannels, leader);
  if (k.dtype != v.dtype) {
    fail_type("k_cache and v_cache must have one dtype, got ", k.dtype, " and ", v.dtype);
  }
  if (!std::equal(k.shape.begin(), k.shape.begin() + 3, v.shape.begin())) {
    fail_value("k_cache and v_cache must have the same pages, page_size and kv_heads, got shapes ",
               shape_text(k), " and ", shape_text(v));
  }
  if (leader.view.shape[leader.view.rank - 1] != k.shape[3]) {
    fail_value(leader.name, " and k_cache must have the same head dim, got shapes ",
               shape_text(leader.view), " and ", shape_text(k));
  }
  return {Pages::of(strided(k), checked_scales(k_scale, "k_scale", k, leader)),
          Pages::of(strided(v), checked_scales(v_scale, "v_scale", v, leader))};
}

void check_cache_memory(const PagedCache& cache,
                        void (*require)(const TensorView&, std::string_view)) {
  require(cache.k, "k_cache");
  require(cache.v, "v_cache");
  for (const auto& [scale, name] :
       {std::pair{&cache.k_scale, "k_scale"}, {&cache.v_scale, "v_scale"}}) {
    if (*scale && std::holds_alternative<TensorView>(**scale))
      require_readable(std::get<TensorView>(**scale), name);
  }
}

}  // namespace tilesieve::attn
