// Mask's constructors and methods. Some receive no tensor whose framework could name the current
// stream, so all take it as their last argument.
#include <tvm/ffi/container/array.h>

#include <cstdint>

#include "bindings/mask_object.hpp"
#include "mask/bitmaps/piecewise.hpp"
#include "mask/select.hpp"

namespace tilesieve::bindings {
namespace {

using Handle = std::int64_t;
using Tensor = ffi::TensorView;

Stream stream_of(Handle handle) { return reinterpret_cast<Stream>(handle); }

MaskRef from_row_indices(Tensor indices, bool causal, Handle stream) {
  return Mask::from_row_indices(view_of(indices, "indices"), causal, stream_of(stream));
}

MaskRef documents(Tensor ids, bool causal, Handle stream) {
  return Mask::documents(view_of(ids, "ids"), causal, stream_of(stream));
}

MaskRef from_position_ids(Tensor positions, bool causal, Handle stream) {
  return Mask::from_position_ids(view_of(positions, "positions"), causal, stream_of(stream));
}

MaskRef from_cu_seqlens(Tensor offsets, std::int64_t length, bool causal, Handle stream) {
  return Mask::from_cu_seqlens(view_of(offsets, "cu_seqlens"), length, causal, stream_of(stream));
}

MaskRef from_two_cu_seqlens(Tensor offsets, Tensor k_offsets, std::int64_t length,
                            std::int64_t kv_length, bool causal, Handle stream) {
  return Mask::from_cu_seqlens(view_of(offsets, "cu_seqlens"), length,
                               view_of(k_offsets, "cu_seqlens_k"), kv_length, causal,
                               stream_of(stream));
}

MaskRef shared_prefix(Tensor ids, Tensor part, Handle stream) {
  return Mask::shared_prefix(view_of(ids, "ids"), view_of(part, "part"), stream_of(stream));
}

MaskRef prefix_lm(Tensor ids, Tensor is_prefix, Handle stream) {
  return Mask::prefix_lm(view_of(ids, "ids"), view_of(is_prefix, "is_prefix"), stream_of(stream));
}

MaskRef blockwise(Tensor ids, Handle stream) {
  return Mask::blockwise(view_of(ids, "ids"), stream_of(stream));
}

MaskRef global_window(std::int64_t length, std::int64_t global_tokens, const OptionalInteger& left,
                      const OptionalInteger& right, DLDevice device, Handle stream) {
  return Mask::global_window(length, global_tokens, window_of(left, right),
                             device_of(device, "device"), stream_of(stream));
}

MaskRef eviction(Tensor evicted_at, Handle stream) {
  return Mask::eviction(view_of(evicted_at, "evicted_at"), stream_of(stream));
}

MaskRef padding(Tensor keep, Handle stream) {
  return Mask::padding(view_of(keep, "keep"), stream_of(stream));
}

MaskRef band(std::int64_t q_offset, std::int64_t q_len, std::int64_t kv_len,
             const OptionalInteger& left, const OptionalInteger& right, DLDevice device,
             Handle stream) {
  return Mask::band(q_len, kv_len, q_offset, window_of(left, right), device_of(device, "device"),
                    stream_of(stream));
}

MaskRef band_at(Tensor q_offset, std::int64_t q_len, std::int64_t kv_len,
                const OptionalInteger& left, const OptionalInteger& right, Handle stream) {
  return Mask::band(q_len, kv_len, view_of(q_offset, "q_offset"), window_of(left, right),
                    stream_of(stream));
}

MaskRef from_dense(Tensor visible, Handle stream) {
  return Mask::from_dense(view_of(visible, "visible"), stream_of(stream));
}

MaskRef from_blocks(Tensor keep, std::int64_t q_len, std::int64_t kv_len, std::int64_t block_rows,
                    std::int64_t block_keys, Handle stream) {
  return Mask::from_blocks(view_of(keep, "keep"), q_len, kv_len, {block_rows, block_keys},
                           stream_of(stream));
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
                            std::int64_t kv_len, DLDevice device, Handle stream) {
  return ffi::ObjectRef(ffi::make_object<PiecesObject>(mask::Piecewise(
      batch, heads, q_len, kv_len, device_of(device, "device"), stream_of(stream))));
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

void add_piece(const PiecesRef& self, Tensor visible, Handle stream) {
  self->pieces.add(view_of(visible, "fn's result"), "fn's result", stream_of(stream));
}

MaskRef finish_pieces(const PiecesRef& self, Handle stream) {
  return self->pieces.finish(stream_of(stream));
}

MaskRef intersect(const MaskRef& a, const MaskRef& b, Handle stream) {
  return a->mask.intersect(b->mask, stream_of(stream));
}

MaskRef take_rows(const MaskRef& self, Tensor rows, std::int64_t q_len, bool causal,
                  const OptionalInteger& left, const OptionalInteger& right, Handle stream) {
  return mask::take_rows(self->mask, view_of(rows, "rows"), q_len, causal, window_of(left, right),
                         stream_of(stream));
}

MaskRef take_heads(const MaskRef& self, Tensor heads, Handle stream) {
  return mask::take_heads(self->mask, view_of(heads, "heads"), stream_of(stream));
}

MaskRef move_to(const MaskRef& self, DLDevice device, Handle stream) {
  return self->mask.to(device_of(device, "device"), stream_of(stream));
}

void copy_from(const MaskRef& self, const MaskRef& other, Handle stream) {
  Mask(self->mask).copy_from(other->mask, stream_of(stream));
}

void to_dense(const MaskRef& self, Tensor visible, Handle stream) {
  self->mask.to_dense(view_of(visible, "visible"), stream_of(stream));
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
TILESIEVE_EXPORT(mask_take_heads, take_heads)
TILESIEVE_EXPORT(mask_to, move_to)
TILESIEVE_EXPORT(mask_copy_from, copy_from)
TILESIEVE_EXPORT(mask_to_dense, to_dense)
TILESIEVE_EXPORT(mask_shape, shape)
TILESIEVE_EXPORT(mask_version, overwrite_count)
TILESIEVE_EXPORT(mask_serialize, serialize)
TILESIEVE_EXPORT(mask_deserialize, deserialize)

}  // namespace tilesieve::bindings
