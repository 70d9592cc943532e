// Attention. Arguments cross by name, and kParameters is the one list of them. Python binds a
// call's plain options once, and gets a function that takes the rest in an order that Python has
// named.
#include "tilesieve/attention.hpp"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "attention/api/call.hpp"
#include "attention/api/execution.hpp"
#include "bindings/mask_object.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "lab/other_tiles.hpp"
#include "tilesieve/runtime.hpp"

namespace tilesieve::bindings {
namespace {

struct Request {
  AttentionTensors tensors;
  std::optional<TensorView> saved;  // see split_saved
  AttentionOptions options;
  std::optional<AttentionGradients> gradients;
  std::optional<PackedSequences> sequences;
  mask::TileShape wanted_tile{0, 0};

  [[nodiscard]] attn::Call check() const {
    return attn::check_call(
        {tensors, options, gradients ? &*gradients : nullptr, sequences ? &*sequences : nullptr});
  }
};

// A call whose `lse` only the backward pass will read saves an allocation by keeping it in one
// tensor of bytes with `out_residual`.
void split_saved(const TensorView& saved, AttentionTensors& tensors) {
  const TensorView& out = tensors.out;
  if (out.rank < 3) return;  // the call says what is wrong with it
  TensorView& residual = tensors.out_residual.emplace(out);
  residual.dtype = DType::kInt8;
  TensorView& lse = tensors.lse.emplace(out);
  lse.dtype = DType::kFloat32;
  --lse.rank;
  std::swap(lse.shape[lse.rank - 2], lse.shape[lse.rank - 1]);
  const auto lay_out = [&saved](TensorView& part, std::int64_t offset) {
    part.data = static_cast<std::byte*>(saved.data) + offset;
    part.device = saved.device;
    std::int64_t count = 1;
    for (int axis = part.rank - 1; axis >= 0; --axis) {
      part.strides[axis] = std::exchange(count, count * part.shape[axis]);
    }
    return round_up<std::int64_t>(offset + count * size_of(part.dtype), sizeof(float));
  };
  const std::int64_t bytes = lay_out(lse, lay_out(residual, 0));
  if (!is_contiguous(saved) || element_count(saved) < bytes) {
    fail_value("saved must be contiguous and hold ", bytes, " bytes, got ", shape_text(saved));
  }
}

template <class Part>
Part& present(std::optional<Part>& part) {
  return part ? *part : part.emplace();
}

// Python gives either under one name.
struct Seed {
  std::optional<std::uint64_t>& number;
  std::optional<TensorView>& stored;
};

struct Argument {
  ffi::AnyView value;
  std::string_view name;

  void read(TensorView& to) const { to = view_of(value.cast<ffi::TensorView>(), name); }
  void read(std::optional<Mask>& to) const { to = value.cast<MaskRef>()->mask; }
  void read(Backend& to) const { to = backend_from_name(value.cast<std::string>()); }
  void read(Precision& to) const { to = precision_from_name(value.cast<std::string>()); }
  void read(Seed to) const {
    if (const auto number = value.as<std::int64_t>()) {
      to.number = *number;
    } else {
      read(to.stored);
    }
  }
  template <class T>
  void read(std::optional<T>& to) const {
    read(to.emplace());
  }
  template <class Number>
  void read(Number& to) const {
    to = value.cast<Number>();
  }
};

struct Parameter {
  std::string_view name;
  void (*read)(const Argument&, Request&);

  // None leaves the default.
  void set(ffi::AnyView value, Request& request) const {
    if (value != nullptr) read({value, name}, request);
  }
};

#define TILESIEVE_PARAMETER(name, member)                                       \
  Parameter {                                                                   \
    #name, [](const Argument& argument, Request& to) { argument.read(member); } \
  }

constexpr std::array kParameters{
    TILESIEVE_PARAMETER(q, to.tensors.q),
    TILESIEVE_PARAMETER(k, to.tensors.k),
    TILESIEVE_PARAMETER(v, to.tensors.v),
    TILESIEVE_PARAMETER(out, to.tensors.out),
    TILESIEVE_PARAMETER(lse, to.tensors.lse),
    TILESIEVE_PARAMETER(out_residual, to.tensors.out_residual),
    TILESIEVE_PARAMETER(max_logit, to.tensors.max_logit),
    TILESIEVE_PARAMETER(saved, to.saved),
    TILESIEVE_PARAMETER(d_out, present(to.gradients).d_out),
    TILESIEVE_PARAMETER(d_lse, present(to.gradients).d_lse),
    TILESIEVE_PARAMETER(d_q, present(to.gradients).d_q),
    TILESIEVE_PARAMETER(d_k, present(to.gradients).d_k),
    TILESIEVE_PARAMETER(d_v, present(to.gradients).d_v),
    TILESIEVE_PARAMETER(d_sinks, present(to.gradients).d_sinks),
    TILESIEVE_PARAMETER(d_bias, present(to.gradients).d_bias),
    TILESIEVE_PARAMETER(cu_seqlens_q, present(to.sequences).cu_seqlens_q),
    TILESIEVE_PARAMETER(cu_seqlens_k, present(to.sequences).cu_seqlens_k),
    TILESIEVE_PARAMETER(mask, to.options.mask),
    TILESIEVE_PARAMETER(causal, to.options.causal),
    TILESIEVE_PARAMETER(left, to.options.window.left),
    TILESIEVE_PARAMETER(right, to.options.window.right),
    TILESIEVE_PARAMETER(scale, to.options.scale),
    TILESIEVE_PARAMETER(softcap, to.options.softcap),
    TILESIEVE_PARAMETER(sinks, to.options.sinks),
    TILESIEVE_PARAMETER(bias, to.options.bias),
    TILESIEVE_PARAMETER(alibi_slopes, to.options.alibi_slopes),
    TILESIEVE_PARAMETER(dropout, to.options.dropout),
    TILESIEVE_PARAMETER(seed, (Seed{to.options.seed, to.options.stored_seed})),
    TILESIEVE_PARAMETER(batch_invariant, to.options.batch_invariant),
    TILESIEVE_PARAMETER(deterministic, to.options.deterministic),
    TILESIEVE_PARAMETER(backend, to.options.backend),
    TILESIEVE_PARAMETER(precision, to.options.precision),
    TILESIEVE_PARAMETER(wanted_rows, to.wanted_tile.rows),
    TILESIEVE_PARAMETER(wanted_keys, to.wanted_tile.keys),
};

const Parameter& parameter_named(const ffi::String& name) {
  const auto* found = std::ranges::find(kParameters, text_of(name), &Parameter::name);
  if (found == kParameters.end()) fail_type("attention has no argument '", text_of(name), "'");
  return *found;
}

// Forward, or backward if the request has gradients. Returns the mask's version, for autograd.
ffi::Any run(Request& request) {
  if (request.saved) split_saved(*request.saved, request.tensors);
  const attn::Call call = request.check();
  attn::check_memory(call);
  const Device device = call.tensors.q.device;
  const attn::Execution measured(call, nullptr);
  if (measured.workspace_bytes() == 0) {
    measured.run(current_stream(device));
  } else {
    const Scratch scratch(measured.workspace_bytes(), device);
    attn::Execution(call, scratch.workspace().data).run(current_stream(device));
  }
  return static_cast<std::int64_t>(call.options.mask ? call.options.mask->version() : 0);
}

ffi::Any find_tile(Request& request) {
  const attn::Call call = request.check();
  const mask::TileShape tile = attn::Execution(call, nullptr).tile();
  return ffi::Array<int>{tile.rows, tile.keys};
}

// kJob as a function of the first of `names`, or of all, with `fixed` for its other arguments.
template <ffi::Any (*kJob)(Request&)>
ffi::Function bind(const ffi::Map<ffi::String, ffi::Any>& fixed,
                   const ffi::Array<ffi::String>& names) {
  Request start;
  for (const auto& [name, value] : fixed) parameter_named(name).set(value, start);
  std::vector<Parameter> parameters;
  for (const ffi::String& name : names) parameters.push_back(parameter_named(name));
  return ffi::Function::FromPacked([start, parameters](ffi::PackedArgs values, ffi::Any* result) {
    try {
      if (values.size() > std::ssize(parameters)) fail_type("attention got too many arguments");
      Request request = start;
      for (int i = 0; i < values.size(); ++i) parameters[i].set(values[i], request);
#ifdef TILESIEVE_HAS_CUDA
      std::optional<lab::NearestTile> sweep;
      if (request.wanted_tile.rows > 0) sweep.emplace(request.wanted_tile);
#endif
      *result = kJob(request);
    } catch (const Error& error) {
      rethrow_for_python(error);
    }
  });
}

void check_inputs(ffi::TensorView q, ffi::TensorView k, ffi::TensorView v, bool packed) {
  const TensorView query = view_of(q, "q");
  const TensorView key = view_of(k, "k");
  attn::check_inputs(query, key, view_of(v, "v"), packed);
}

}  // namespace

TILESIEVE_EXPORT(attention_check_inputs, check_inputs)
TILESIEVE_EXPORT(bind_attention, bind<run>)
TILESIEVE_EXPORT(bind_attention_tile, bind<find_tile>)

}  // namespace tilesieve::bindings
