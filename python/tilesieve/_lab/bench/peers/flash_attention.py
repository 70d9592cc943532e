"""FlashAttention-3 and -4: their own windows and varlen calls, and else 4's `mask_mod`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilesieve._lab.bench.methods import (
    FLASH_ATTENTION_MASKS,
    OPTIONAL_PEERS,
    VARLEN_MASKS,
    rule_form,
)
from tilesieve._lab.bench.peers.common import Attend, block_lists, on_tokens, varlen_options
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import Case

_BLOCK_ROWS = 128


def _mask_mod(case: Case) -> Callable[..., Any]:
    """The CuTe DSL traces it. A row or a key is a vector of one value, and so is the result."""
    cutlass = importlib.import_module("cutlass")
    as_vector = importlib.import_module("flash_attn.cute.utils").scalar_to_ssa
    closed_form, causal = case.closed_form, case.pattern.causal

    def mask_mod(batch: Any, head: Any, row: Any, key: Any, lengths: Any, columns: Any) -> Any:
        if closed_form:
            return closed_form(row, key)
        bounds = [as_vector(column[key[0]], cutlass.Int32) for column in columns]
        return masks.is_visible(causal, bounds, row, key)

    # Its own key for compiled kernels would hold the addresses of what this function captures.
    vars(mask_mod)["__cute_hash__"] = f"tilesieve {rule_form(case)}"
    return mask_mod


def _mask_mod_options(case: Case, device: str) -> dict[str, object]:
    lists = importlib.import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
    # A block's keys must be a tile's in both passes.
    size = _BLOCK_ROWS, 128 if max(case.head_dim, case.value_dim) <= 128 else 64
    forward, backward = (
        lists(*block_lists(case, device, *size, by_keys), block_size=size)
        for by_keys in (False, True)
    )
    columns = [torch.from_numpy(column).to(device) for column in case.pattern.columns]
    return {
        "mask_mod": _mask_mod(case),
        "aux_tensors": None if case.closed_form else columns,
        "block_sparse_tensors": forward,
        "block_sparse_tensors_bwd": backward,
    }


def prepare(name: str, case: Case, device: str) -> Attend:
    module = importlib.import_module(OPTIONAL_PEERS[name])
    varlen = case.mask in VARLEN_MASKS
    options: dict[str, object] = {"causal": case.pattern.causal}
    if varlen:
        options |= varlen_options(case, device)
    elif case.mask == "sliding_window":
        options["window_size"] = (case.window_keys - 1, 0)
    elif case.mask not in FLASH_ATTENTION_MASKS:
        options = _mask_mod_options(case, device)
    function = module.flash_attn_varlen_func if varlen else module.flash_attn_func

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        result = function(q, k, v, **options)
        return result[0] if isinstance(result, tuple) else result  # some versions add the lse

    return on_tokens(case, attend) if varlen else attend
