"""Masks: which rows may see which keys."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilesieve._arguments import Window, flag, integer, window_sides
from tilesieve._arrays import Array, adopt_integers, context_of, device_of, is_torch
from tilesieve._devices import CPU, Device, context_on, parse_device
from tilesieve._mask_handle import MaskHandle, issue_token, referent_of
from tilesieve._native import library
from tilesieve._pieces import PairFunction, evaluate
from tilesieve._tracing import traceable, untraced

_MAX_LENGTH = 2**24


class Mask(MaskHandle):
    """Which rows may see which keys. Build one for a batch and give it to every layer.

    A mask lives on its inputs' device (for lists, the CPU). Constructors take a snapshot of their
    inputs in stream order. All but those for patterns, from `from_dense` on, never wait for
    the GPU, and may be captured in a CUDA graph. Where an input has a batch axis, one entry may be
    given without it.
    """

    __slots__ = ()

    ndim = 4  # batch, heads, rows and keys; libraries tell it from a padding mask by this

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("build a Mask with one of its constructors, such as Mask.documents(ids)")

    @classmethod
    @traceable
    def from_row_indices(cls, indices: Any, causal: bool) -> Mask:
        """FlashMask's form: `indices` is [batch, heads, kv_len, n].

        With r0..r3 stored for a key, row i is hidden when `i >= r0` (causal, n=1), `r0 <= i < r1`
        (causal, n=2), `i >= r0 or i < r1` (n=2), or `r0 <= i < r1 or r2 <= i < r3` (n=4).
        """
        return _build("mask_from_row_indices", {"indices": indices}, flag(causal, "causal"))

    @classmethod
    @traceable
    def documents(cls, ids: Any, causal: bool = True) -> Mask:
        """Each run of equal values in `ids` [batch, length] is a document."""
        return _build("mask_documents", {"ids": ids}, flag(causal, "causal"))

    @classmethod
    @traceable
    def from_position_ids(cls, positions: Any, causal: bool = True) -> Mask:
        """A document starts wherever `positions` [batch, length] does not go up by one."""
        inputs = {"positions": positions}
        return _build("mask_from_position_ids", inputs, flag(causal, "causal"))

    @classmethod
    @traceable
    def from_cu_seqlens(
        cls,
        cu_seqlens: Any,
        length: int,
        causal: bool = True,
        *,
        cu_seqlens_k: Any = None,
        kv_length: int | None = None,
    ) -> Mask:
        """Sequence s holds tokens `cu_seqlens[s]` to `cu_seqlens[s + 1]` of `length` in all.

        Keys may have offsets and a total of their own; `causal` then aligns bottom-right within
        each sequence. Tokens past the last offset see nothing and are seen by none.
        """
        inputs = {"cu_seqlens": cu_seqlens}
        length, causal = integer(length, "length"), flag(causal, "causal")
        if cu_seqlens_k is None and kv_length is None:
            return _build("mask_from_cu_seqlens", inputs, length, causal)
        inputs["cu_seqlens_k"] = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        kv_length = length if kv_length is None else integer(kv_length, "kv_length")
        return _build("mask_from_two_cu_seqlens", inputs, length, kv_length, causal)

    @classmethod
    @traceable
    def shared_prefix(cls, ids: Any, part: Any) -> Mask:
        """Causal in a document, whose part 0 is seen by all and any other part only by itself.

        Within a document, each run of equal values in `part` is a part.
        """
        return _build("mask_shared_prefix", {"ids": ids, "part": part})

    @classmethod
    @traceable
    def tree(cls, parents: Any, lengths: Any, length: int | None = None) -> Mask:
        """Nodes in depth-first order: a token sees its ancestors, and its own node causally.

        Node n has `lengths[..., n]` tokens and the parent `parents[..., n]`, or -1. Tokens past the
        last node see nothing. `length` defaults to the largest total, which waits for a GPU.
        """
        if length is None:
            sizes = adopt_integers(lengths, "lengths")
            counts = np.array(sizes.tolist() if is_torch(sizes) else sizes.numpy(), ndmin=1)
            length = int(counts.clip(0).sum(-1).max(initial=0))
        inputs = {"parents": parents, "lengths": lengths}
        return _build("mask_tree", inputs, integer(length, "length"))

    @classmethod
    @traceable
    def prefix_lm(cls, ids: Any, is_prefix: Any) -> Mask:
        """Causal in a document, whose leading run of `is_prefix` is seen by all of it."""
        return _build("mask_prefix_lm", {"ids": ids, "is_prefix": is_prefix})

    @classmethod
    @traceable
    def blockwise(cls, ids: Any) -> Mask:
        """Causal in a document; the last document sees all before it."""
        return _build("mask_blockwise", {"ids": ids})

    @classmethod
    @traceable
    def global_window(
        cls, length: int, global_tokens: int, window: int | Window, device: object = "cpu"
    ) -> Mask:
        """A window, `(left, right)` or `w` for both; leading tokens see and are seen by all."""
        where = parse_device(device)
        handle = library().mask_global_window(
            integer(length, "length"),
            integer(global_tokens, "global_tokens"),
            *window_sides(window, "window", one_for_both=True),
            where.native(),
            context_on(where),
        )
        return _wrap(handle, where)

    @classmethod
    @traceable
    def eviction(cls, evicted_at: Any) -> Mask:
        """Causal; key j is hidden from row `evicted_at[..., j]` on. It may have a head axis."""
        return _build("mask_eviction", {"evicted_at": evicted_at})

    @classmethod
    @traceable
    def padding(cls, keep: Any) -> Mask:
        """`keep` [batch, kv_len], boolean or 0 and 1, is true for real keys."""
        return _build("mask_padding", {"keep": keep})

    @classmethod
    @traceable
    def band(
        cls,
        q_len: int,
        kv_len: int,
        q_offset: Any,
        window: Window | None = (None, 0),
        device: object = None,
    ) -> Mask:
        """`window` around position `i + q_offset`, for a preallocated KV cache.

        `q_offset` is an int, or an array [] or [batch]. `device` defaults to that array's device,
        or else the CPU.
        """
        sizes = (integer(q_len, "q_len"), integer(kv_len, "kv_len"))
        sides = window_sides(window, "window")
        if isinstance(q_offset, numbers.Number):
            where = CPU if device is None else parse_device(device)
            offset = integer(q_offset, "q_offset")
            handle = library().mask_band(offset, *sizes, *sides, where.native(), context_on(where))
            return _wrap(handle, where)
        mask = _build("mask_band_at", {"q_offset": q_offset}, *sizes, *sides)
        return mask if device is None else mask.to(device)

    @classmethod
    @traceable
    def from_dense(cls, visible: Any) -> Mask:
        """Any pattern: `visible` [batch, heads, q_len, kv_len] or [q_len, kv_len] is true where so.

        A single row stands for any number of them.
        """
        return _build("mask_from_dense", {"visible": visible})

    @classmethod
    @untraced
    def from_function(
        cls,
        fn: PairFunction,
        batch: int | None,
        heads: int | None,
        q_len: int,
        kv_len: int,
        device: object = "cpu",
    ) -> Mask:
        """FlexAttention's `fn(b, h, i, j)`, true where row i sees key j.

        It means what `create_mask` means: `fn` is written for one pair of int64 scalars on
        `device`, and mapped over the mask piece by piece. None for `batch` or `heads` means 1.
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of (b, h, i, j), got {type(fn).__name__}")
        shape = (
            1 if batch is None else integer(batch, "batch"),
            1 if heads is None else integer(heads, "heads"),
            integer(q_len, "q_len"),
            integer(kv_len, "kv_len"),
        )
        where = parse_device(device)
        return _wrap(evaluate(fn, shape, where), where)

    @classmethod
    @untraced
    def from_block_mask(cls, block_mask: Any, batch: int = 1, heads: int = 1) -> Mask:
        """What FlexAttention computes under a `BlockMask`, in a call of that batch and heads.

        They matter only if its `mask_mod` reads an index along which its blocks are broadcast.
        """
        if not is_block_mask(block_mask):
            raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
        from tilesieve.torch import _flex

        described = _flex.as_function(block_mask, integer(batch, "batch"), integer(heads, "heads"))
        q_len, kv_len = block_mask.seq_lengths
        return cls.from_function(*described, q_len, kv_len, block_mask.kv_indices.device)

    @classmethod
    @traceable
    def from_blocks(
        cls, keep: Any, q_len: int, kv_len: int, block: int | Sequence[int] = 128
    ) -> Mask:
        """`keep` [batch, heads, ceil(q_len / bq), ceil(kv_len / bk)] is nonzero for visible blocks.

        `block` is `(bq, bk)`, or one int for both. If both are multiples of 64, this never waits
        for the GPU, and may be captured in a CUDA graph.
        """
        sides = block if isinstance(block, tuple | list) else (block, block)
        if len(sides) != 2:
            raise ValueError(f"block must be an integer or a pair (rows, keys), got {block!r}")
        sizes = (integer(q_len, "q_len"), integer(kv_len, "kv_len"))
        return _build(
            "mask_from_blocks", {"keep": keep}, *sizes, *(integer(side, "block") for side in sides)
        )

    @property
    def batch(self) -> int:
        return self._shape()[0]

    @property
    def heads(self) -> int:
        return self._shape()[1]

    @property
    def q_len(self) -> int | None:
        """None where any number of rows fits."""
        rows = self._shape()[2]
        return None if rows < 0 else rows

    @property
    def kv_len(self) -> int:
        return self._shape()[3]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of a tensor that broadcasts as this mask does: 1 row if any number fits."""
        batch, heads, rows, keys = self._shape()
        return batch, heads, 1 if rows < 0 else rows, keys

    @property
    def device(self) -> Device:
        """A string such as "cuda:0", which equals the `torch.device` of that name."""
        return self._device

    @property
    @untraced
    def has_bitmaps(self) -> bool:
        """False for an interval mask, which hides each key from at most two runs of rows."""
        return bool(library().mask_has_bitmaps(self._handle))

    @traceable
    def to(self, device: object, non_blocking: bool = False) -> Mask:
        """This mask if it is on `device` already, or else a copy there.

        The copy is safe to use at once, with or without PyTorch's `non_blocking` permission.
        """
        flag(non_blocking, "non_blocking")
        target = parse_device(device)
        if target == self._device:
            return self
        context = context_on(target if self._device == CPU else self._device)
        handle = library().mask_to(self._handle, target.native(), context)
        return _wrap(handle, target, self._from_numpy)

    @untraced
    def copy_(self, other: Mask) -> Mask:
        """Overwrites this mask with one of the same shape, and of the same form or a simpler one.

        Captured graphs see that. A backward pass that still needed the old values raises.
        """
        if not isinstance(other, Mask):
            raise TypeError(f"other must be a Mask, got {type(other).__name__}")
        library().mask_copy_from(self._handle, other._handle, context_on(self._device))
        self._token = self._fresh_token()
        return self

    @untraced
    def to_dense(self, q_len: int | None = None) -> Any:
        """Booleans [batch, heads, q_len, kv_len], true for visible.

        A PyTorch tensor on the mask's device; a NumPy array if the mask was built from NumPy
        arrays, or without PyTorch.
        """
        rows = self.q_len if q_len is None else integer(q_len, "q_len")
        if rows is None:
            raise ValueError("this mask fits any number of rows, so to_dense needs q_len")
        if self.q_len not in (None, rows):
            raise ValueError(f"mask was built for {self.q_len} rows, but q_len is {rows}")
        if not 0 <= rows <= _MAX_LENGTH:
            raise ValueError(f"q_len must be from 0 to 2^24 ({_MAX_LENGTH}), got {rows}")
        shape = (self.batch, self.heads, rows, self.kv_len)
        torch = None if self._from_numpy else sys.modules.get("torch")
        if torch is None:
            dense = Array.empty(shape, "bool", self._device)
            library().mask_to_dense(self._handle, dense, None)
            return dense.numpy()
        visible = torch.empty(shape, dtype=torch.bool, device=str(self._device))
        library().mask_to_dense(self._handle, visible, visible)
        return visible

    @traceable
    def __and__(self, other: Mask) -> Mask:
        """The pairs that both allow.

        Waits for the GPU unless each mask is known to show every key to one run of rows.
        """
        if is_block_mask(other):
            other = Mask.from_block_mask(other, self.batch, self.heads)
        if not isinstance(other, Mask):
            return NotImplemented
        context = context_on(self._device)
        handle = library().mask_intersect(self._handle, other._handle, context)
        return _wrap(handle, self._device, self._from_numpy or other._from_numpy)

    def __rand__(self, other: Any) -> Mask:
        return self.__and__(other)

    def __getstate__(self) -> tuple[bytes, bool]:
        return bytes(library().mask_serialize(self._handle)), self._from_numpy

    def __setstate__(self, state: tuple[bytes, bool]) -> None:
        stored, self._from_numpy = state
        self._handle = library().mask_deserialize(stored)
        self._device = CPU
        self._token = self._fresh_token()

    def __repr__(self) -> str:
        return (
            f"Mask(batch={self.batch}, heads={self.heads}, q_len={self.q_len}, "
            f"kv_len={self.kv_len}, device={self._device!r})"
        )

    @untraced
    def _shape(self) -> tuple[int, ...]:
        return tuple(library().mask_shape(self._handle))

    @untraced
    def _take_rows(self, rows: Any, q_len: int, causal: bool, window: Window | None) -> Mask:
        """The mask of some `rows` of a call, with its `causal` and `window` folded in.

        `rows` ascend in whole aligned blocks of 64, but for the call's last. Waits for the GPU.
        """
        taken = adopt_integers(rows.cpu() if is_torch(rows) else rows, "rows")
        sides, context = window_sides(window, "window"), context_on(self._device)
        handle = library().mask_take_rows(self._handle, taken, q_len, causal, *sides, context)
        return _wrap(handle, self._device, self._from_numpy)

    @untraced
    def _take_heads(self, heads: Sequence[int]) -> Mask:
        """A copy of some mask heads, which may repeat. Waits for the GPU."""
        taken = adopt_integers(heads, "heads")
        handle = library().mask_take_heads(self._handle, taken, context_on(self._device))
        return _wrap(handle, self._device, self._from_numpy)

    @traceable
    def _shard(self, batch: Sequence[int], heads: Sequence[int]) -> Mask:
        """For one rank's part of a call: each axis gives its first index, its count and the total.

        A mask that has only that rank's batch entries keeps them.
        """
        mask, (first, count, total) = self, batch
        if self.batch not in (1, count, total):
            raise ValueError(f"mask has a batch of {self.batch}; 1, {count} or {total} is accepted")
        if self.batch not in (1, count):
            context = context_on(self._device)
            mask = _wrap(
                library().mask_take_batch(self._handle, first, count, context), self._device
            )
        first, count, total = heads
        if self.heads == 1 or count == total:
            return mask
        if self.heads == 0 or total % self.heads:
            raise ValueError(f"mask has {self.heads} heads, which do not divide q's {total}")
        return mask._take_heads([h * self.heads // total for h in range(first, first + count)])

    @untraced
    def __getattr__(self, name: str) -> Any:
        """Completes a mask that a compiled graph has built, and left with only its token."""
        if name not in ("_device", "_from_numpy", "_handle"):
            raise AttributeError(f"'Mask' object has no attribute {name!r}")
        referent = referent_of(self._token)
        self._handle, self._device, self._from_numpy = referent.handle, referent.device_name, False
        return getattr(self, name)


# Pickles name the class by its module, and this one's name is private.
Mask.__module__ = "tilesieve"
MaskHandle._public = Mask


def is_block_mask(value: object) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(value, flex.BlockMask)


def _wrap(handle: Any, device: Device, from_numpy: bool = False) -> Mask:
    mask = Mask.__new__(Mask)
    mask._handle, mask._device, mask._from_numpy = handle, device, from_numpy
    mask._token = issue_token(handle, device)
    return mask


def _build(export: str, inputs: dict[str, Any], *options: object) -> Mask:
    arrays = [adopt_integers(value, name) for name, value in inputs.items()]
    device = device_of(arrays[0])
    context = context_of(arrays[0])
    from_numpy = any(isinstance(value, np.ndarray) for value in inputs.values())
    return _wrap(getattr(library(), export)(*arrays, *options, context), device, from_numpy)
