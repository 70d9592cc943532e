// Mask's constructors and methods. Some receive no tensor that could name a framework's current
// stream and allocator, so all end in a context: any tensor of that framework on the mask's device,
// or None for the default stream and the library's own memory.
#include <tvm/ffi/container/array.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "bindings/mask_object.hpp"
#include "mask/bitmaps/piecewise.hpp"
#include "mask/select.hpp"
#include "tilesieve/prefixes.hpp"

namespace tilesieve::bindings {
namespace {

using Context = OptionalTensor;
using Tensor = ffi::TensorView;

Stream stream_of(const Context& context) {
  return context.has_value() ? current_stream(device_of((*context).device(), "device")) : nullptr;
}

MaskRef from_row_indices(Tensor indices, bool causal, const Context& context) {
  return Mask::from_row_indices(view_of(indices, "indices"), causal, stream_of(context));
}

MaskRef documents(Tensor ids, bool causal, const Context& context) {
  return Mask::documents(view_of(ids, "ids"), causal, stream_of(context));
}

MaskRef from_position_ids(Tensor positions, bool causal, const Context& context) {
  return Mask::from_position_ids(view_of(positions, "positions"), causal, stream_of(context));
}

MaskRef from_cu_seqlens(Tensor offsets, std::int64_t length, bool causal, const Context& context) {
  return Mask::from_cu_seqlens(view_of(offsets, "cu_seqlens"), length, causal, stream_of(context));
}

MaskRef from_two_cu_seqlens(Tensor offsets, Tensor k_offsets, std::int64_t length,
                            std::int64_t kv_length, bool causal, const Context& context) {
  return Mask::from_cu_seqlens(view_of(offsets, "cu_seqlens"), length,
                               view_of(k_offsets, "cu_seqlens_k"), kv_length, causal,
                               stream_of(context));
}

MaskRef shared_prefix(Tensor ids, Tensor part, const Context& context) {
  return Mask::shared_prefix(view_of(ids, "ids"), view_of(part, "part"), stream_of(context));
}

MaskRef tree(Tensor parents, Tensor lengths, std::int64_t length, const Context& context) {
  return Mask::tree(view_of(parents, "parents"), view_of(lengths, "lengths"), length,
                    stream_of(context));
}

// All are contiguous int64 on the CPU. `offsets` divide `joined`, and the results are as long.
MaskRef pack(Tensor joined, Tensor offsets, Tensor tokens, Tensor positions, Tensor indices) {
  const auto values = [](Tensor x) { return static_cast<std::int64_t*>(view_of(x, "x").data); };
  std::vector<std::vector<std::int64_t>> sequences;
  for (std::int64_t next = 1; next < offsets.numel(); ++next) {
    const std::int64_t* end = values(offsets) + next;
    sequences.emplace_back(values(joined) + end[-1], values(joined) + end[0]);
  }
  const PackedPrefixes packed = pack_prefixes(sequences);
  std::ranges::copy(packed.tokens, values(tokens));
  std::ranges::copy(packed.position_ids, values(positions));
  std::int64_t* next = values(indices);
  for (const auto& places : packed.indices) next = std::ranges::copy(places, next).out;
  return packed.mask;
}

MaskRef prefix_lm(Tensor ids, Tensor is_prefix, const Context& context) {
  return Mask::prefix_lm(view_of(ids, "ids"), view_of(is_prefix, "is_prefix"), stream_of(context));
}

MaskRef blockwise(Tensor ids, const Context& context) {
  return Mask::blockwise(view_of(ids, "ids"), stream_of(context));
}

MaskRef global_window(std::int64_t length, std::int64_t global_tokens, const OptionalInteger& left,
                      const OptionalInteger& right, DLDevice device, const Context& context) {
  return Mask::global_window(length, global_tokens, window_of(left, right),
                             device_of(device, "device"), stream_of(context));
}

MaskRef eviction(Tensor evicted_at, const Context& context) {
  return Mask::eviction(view_of(evicted_at, "evicted_at"), stream_of(context));
}

MaskRef padding(Tensor keep, const Context& context) {
  return Mask::padding(view_of(keep, "keep"), stream_of(context));
}

MaskRef band(std::int64_t q_offset, std::int64_t q_len, std::int64_t kv_len,
             const OptionalInteger& left, const OptionalInteger& right, DLDevice device,
             const Context& context) {
  return Mask::band(q_len, kv_len, q_offset, window_of(left, right), device_of(device, "device"),
                    stream_of(context));
}

MaskRef band_at(Tensor q_offset, std::int64_t q_len, std::int64_t kv_len,
                const OptionalInteger& left, const OptionalInteger& right, const Context& context) {
  return Mask::band(q_len, kv_len, view_of(q_offset, "q_offset"), window_of(left, right),
                    stream_of(context));
}

MaskRef from_dense(Tensor visible, const Context& context) {
  return Mask::from_dense(view_of(visible, "visible"), stream_of(context));
}

MaskRef from_blocks(Tensor keep, std::int64_t q_len, std::int64_t kv_len, std::int64_t block_rows,
                    std::int64_t block_keys, const Context& context) {
  return Mask::from_blocks(view_of(keep, "keep"), q_len, kv_len, {block_rows, block_keys},
                           stream_of(context));
}

// Python's from_function drives one of these, so that the user's function and its exceptions never
// pass through the library.
struct PiecesObject : ffi::Object {
  explicit PiecesObject(mask::Piecewise pieces) : pieces(std::move(pieces)) {}

  mutable mask::Piecewise pieces;

  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tilesieve.MaskPieces", PiecesObject, ffi::Object);
};

struct PiecesRef : ffi::ObjectRef {
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(PiecesRef, ffi::ObjectRef, PiecesObject);
};

ffi::ObjectRef start_pieces(std::int64_t batch, std::int64_t heads, std::int64_t q_len,
                            std::int64_t kv_len, DLDevice device, const Context& context) {
  return ffi::ObjectRef(ffi::make_object<PiecesObject>(mask::Piecewise(
      batch, heads, q_len, kv_len, device_of(device, "device"), stream_of(context))));
}

// Where the piece begins and ends along each axis; nothing once all have been added.
ffi::Array<std::int64_t> next_piece(const PiecesRef& self) {
  ffi::Array<std::int64_t> bounds;
  if (const auto piece = self->pieces.next()) {
    for (const mask::Range axis : *piece) {
      bounds.push_back(axis.begin);
      bounds.push_back(axis.end);
    }
  }
  return bounds;
}

void add_piece(const PiecesRef& self, Tensor visible, const Context& context) {
  self->pieces.add(view_of(visible, "fn's result"), "fn's result", stream_of(context));
}

MaskRef finish_pieces(const PiecesRef& self, const Context& context) {
  return self->pieces.finish(stream_of(context));
}

MaskRef intersect(const MaskRef& a, const MaskRef& b, const Context& context) {
  return a->mask.intersect(b->mask, stream_of(context));
}

MaskRef take_rows(const MaskRef& self, Tensor rows, std::int64_t q_len, bool causal,
                  const OptionalInteger& left, const OptionalInteger& right,
                  const Context& context) {
  return mask::take_rows(self->mask, view_of(rows, "rows"), q_len, causal, window_of(left, right),
                         stream_of(context));
}

MaskRef take_batch(const MaskRef& self, int first, int count, const Context& context) {
  return mask::take_batch(self->mask, first, count, stream_of(context));
}

MaskRef take_heads(const MaskRef& self, Tensor heads, const Context& context) {
  return mask::take_heads(self->mask, view_of(heads, "heads"), stream_of(context));
}

MaskRef move_to(const MaskRef& self, DLDevice device, const Context& context) {
  return self->mask.to(device_of(device, "device"), stream_of(context));
}

void copy_from(const MaskRef& self, const MaskRef& other, const Context& context) {
  Mask(self->mask).copy_from(other->mask, stream_of(context));
}

void to_dense(const MaskRef& self, Tensor visible, const Context& context) {
  self->mask.to_dense(view_of(visible, "visible"), stream_of(context));
}

// Batch, heads, q_len (-1 for any) and kv_len.
ffi::Array<std::int64_t> shape(const MaskRef& self) {
  const Mask& mask = self->mask;
  return {mask.batch(), mask.heads(), mask.q_len().value_or(-1), mask.kv_len()};
}

bool has_bitmaps(const MaskRef& self) { return self->mask.has_bitmaps(); }

std::int64_t overwrite_count(const MaskRef& self) {
  return static_cast<std::int64_t>(self->mask.version());
}

ffi::Bytes serialize(const MaskRef& self) {
  const std::vector<std::byte> bytes = self->mask.serialize();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

MaskRef deserialize(const ffi::Bytes& bytes) {
  return Mask::deserialize(std::as_bytes(std::span(bytes.data(), bytes.size())));
}

}  // namespace

TILESIEVE_EXPORT(mask_from_row_indices, from_row_indices)
TILESIEVE_EXPORT(mask_documents, documents)
TILESIEVE_EXPORT(mask_from_position_ids, from_position_ids)
TILESIEVE_EXPORT(mask_from_cu_seqlens, from_cu_seqlens)
TILESIEVE_EXPORT(mask_from_two_cu_seqlens, from_two_cu_seqlens)
TILESIEVE_EXPORT(mask_shared_prefix, shared_prefix)
TILESIEVE_EXPORT(mask_tree, tree)
TILESIEVE_EXPORT(mask_pack_prefixes, pack)
TILESIEVE_EXPORT(mask_prefix_lm, prefix_lm)
TILESIEVE_EXPORT(mask_blockwise, blockwise)
TILESIEVE_EXPORT(mask_global_window, global_window)
TILESIEVE_EXPORT(mask_eviction, eviction)
TILESIEVE_EXPORT(mask_padding, padding)
TILESIEVE_EXPORT(mask_band, band)
TILESIEVE_EXPORT(mask_band_at, band_at)
TILESIEVE_EXPORT(mask_from_dense, from_dense)
TILESIEVE_EXPORT(mask_from_blocks, from_blocks)
TILESIEVE_EXPORT(mask_start_pieces, start_pieces)
TILESIEVE_EXPORT(mask_next_piece, next_piece)
TILESIEVE_EXPORT(mask_add_piece, add_piece)
TILESIEVE_EXPORT(mask_finish_pieces, finish_pieces)
TILESIEVE_EXPORT(mask_has_bitmaps, has_bitmaps)
TILESIEVE_EXPORT(mask_intersect, intersect)
TILESIEVE_EXPORT(mask_take_rows, take_rows)
TILESIEVE_EXPORT(mask_take_batch, take_batch)
TILESIEVE_EXPORT(mask_take_heads, take_heads)
TILESIEVE_EXPORT(mask_to, move_to)
TILESIEVE_EXPORT(mask_copy_from, copy_from)
TILESIEVE_EXPORT(mask_to_dense, to_dense)
TILESIEVE_EXPORT(mask_shape, shape)
TILESIEVE_EXPORT(mask_version, overwrite_count)
TILESIEVE_EXPORT(mask_serialize, serialize)
TILESIEVE_EXPORT(mask_deserialize, deserialize)

}  // namespace tilesieve::bindings
