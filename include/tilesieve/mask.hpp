#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tilesieve/tensor.hpp"

namespace tilesieve {

namespace mask {
class State;
}

/// A row at position p sees key j when `p - left <= j <= p + right`. An empty side is unbounded.
struct Window {
  std::optional<std::int64_t> left;
  std::optional<std::int64_t> right;
};

/// The rows and keys that one entry of `Mask::from_blocks`'s tensor stands for.
struct BlockSize {
  std::int64_t rows = 128;
  std::int64_t keys = 128;
};

/// Whether row `i` sees key `j`, in batch entry `b` and head `h`.
using PairFunction =
    std::function<bool(std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j)>;

/// Which rows may see which keys. Build one for a batch and give it to every layer.
///
/// A Mask is a handle: copies of it share one set of values and plans. It lives on its inputs'
/// device. Constructors take a snapshot of their inputs in the order of `stream`. All but
/// `from_dense`, `from_blocks` and `from_function` never wait for the GPU, and may be captured in a
/// CUDA graph. Inputs hold integers of any width, with any strides; a batch axis of one entry may
/// be left out.
class TILESIEVE_API Mask {
 public:
  /// FlashMask's form: `indices` is [batch, heads, kv_len, n]. With r0..r3 stored for a key, row i
  /// is hidden when `i >= r0` (causal, n = 1); `r0 <= i < r1` (causal, n = 2); `i >= r0 || i < r1`
  /// (n = 2); `r0 <= i < r1 || r2 <= i < r3` (n = 4).
  static Mask from_row_indices(const TensorView& indices, bool causal, Stream stream = nullptr);

  /// Each run of equal values in `ids` [batch, length] is a document.
  static Mask documents(const TensorView& ids, bool causal = true, Stream stream = nullptr);

  /// A document starts wherever `positions` [batch, length] does not go up by one.
  static Mask from_position_ids(const TensorView& positions, bool causal = true,
                                Stream stream = nullptr);

  /// Sequence s holds tokens `cu_seqlens[s]` to `cu_seqlens[s + 1]` of `length`.
  static Mask from_cu_seqlens(const TensorView& cu_seqlens, std::int64_t length, bool causal = true,
                              Stream stream = nullptr);

  /// Keys have offsets of their own; `causal` aligns bottom-right within each sequence.
  static Mask from_cu_seqlens(const TensorView& cu_seqlens, std::int64_t length,
                              const TensorView& cu_seqlens_k, std::int64_t kv_length,
                              bool causal = true, Stream stream = nullptr);

  /// Causal in a document, whose part 0 is seen by all and any other part only by itself.
  static Mask shared_prefix(const TensorView& ids, const TensorView& part, Stream stream = nullptr);

  /// Nodes lie one after another in depth-first order: node n has `lengths[n]` tokens and the
  /// parent `parents[n]`, or -1. A token sees its ancestors, and its own node causally. Tokens past
  /// the last node, up to `length`, see nothing and are seen by none.
  static Mask tree(const TensorView& parents, const TensorView& lengths, std::int64_t length,
                   Stream stream = nullptr);

  /// Causal in a document, whose leading prefix is seen by all of it.
  static Mask prefix_lm(const TensorView& ids, const TensorView& is_prefix,
                        Stream stream = nullptr);

  /// Causal in a document; the last document sees all before it.
  static Mask blockwise(const TensorView& ids, Stream stream = nullptr);

  /// A window, and leading tokens that see and are seen by all.
  static Mask global_window(std::int64_t length, std::int64_t global_tokens, Window window,
                            Device device = Device::cpu(), Stream stream = nullptr);

  /// Causal; key j is hidden from row `evicted_at[..., j]` on. [batch, length] or
  /// [batch, heads, length].
  static Mask eviction(const TensorView& evicted_at, Stream stream = nullptr);

  /// `keep` [batch, kv_len] is nonzero for real keys.
  static Mask padding(const TensorView& keep, Stream stream = nullptr);

  /// `window` around `p = i + q_offset`, for a preallocated KV cache.
  static Mask band(std::int64_t q_len, std::int64_t kv_len, std::int64_t q_offset,
                   Window window = {.right = 0}, Device device = Device::cpu(),
                   Stream stream = nullptr);

  /// The same with `q_offset` [] or [batch] in memory.
  static Mask band(std::int64_t q_len, std::int64_t kv_len, const TensorView& q_offset,
                   Window window = {.right = 0}, Stream stream = nullptr);

  /// Any pattern: `visible` is [batch, heads, q_len, kv_len] or [q_len, kv_len], nonzero for
  /// visible. A single row stands for any number of them.
  static Mask from_dense(const TensorView& visible, Stream stream = nullptr);

  /// `keep` has an entry for each block of pairs, laid out as for `from_dense`. The last blocks may
  /// reach past the lengths. If both sides are multiples of 64, this does not wait for the GPU
  /// either, and a mask there always has bitmaps.
  static Mask from_blocks(const TensorView& keep, std::int64_t q_len, std::int64_t kv_len,
                          BlockSize block = {}, Stream stream = nullptr);

  /// Calls `visible` once for each pair, on this thread. The whole matrix never exists.
  static Mask from_function(const PairFunction& visible, std::int64_t batch, std::int64_t heads,
                            std::int64_t q_len, std::int64_t kv_len, Device device = Device::cpu(),
                            Stream stream = nullptr);

  [[nodiscard]] std::int64_t batch() const;
  [[nodiscard]] std::int64_t heads() const;
  /// Empty where any number of rows fits.
  [[nodiscard]] std::optional<std::int64_t> q_len() const;
  [[nodiscard]] std::int64_t kv_len() const;
  [[nodiscard]] Device device() const;

  /// False for an interval mask, which hides each key from at most two runs of rows.
  [[nodiscard]] bool has_bitmaps() const;

  /// How often `copy_from` has overwritten this mask.
  [[nodiscard]] std::uint64_t version() const;

  /// The pairs that both masks allow. Waits for the GPU unless each is known to show every key to
  /// one run of rows.
  [[nodiscard]] Mask intersect(const Mask& other, Stream stream = nullptr) const;

  /// This mask if it is on `device` already, or else a copy. A copy to the CPU waits for `stream`.
  [[nodiscard]] Mask to(Device device, Stream stream = nullptr) const;

  /// Overwrites the values and plans in place, so that a captured graph sees them. `other` has the
  /// same shape and device, and the same form or a simpler one.
  void copy_from(const Mask& other, Stream stream = nullptr);

  /// Fills `visible`, contiguous booleans [batch, heads, q_len, kv_len] on the mask's device.
  void to_dense(const TensorView& visible, Stream stream = nullptr) const;

  /// A CPU mask as bytes that later versions of the library can read.
  [[nodiscard]] std::vector<std::byte> serialize() const;
  static Mask deserialize(std::span<const std::byte> bytes);

 private:
  friend class mask::State;
  explicit Mask(std::shared_ptr<mask::State> state);

  std::shared_ptr<mask::State> state_;
};

/// `a.intersect(b)` on the default stream.
inline Mask operator&(const Mask& a, const Mask& b) { return a.intersect(b); }

}  // namespace tilesieve
