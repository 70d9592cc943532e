"""What a model holds as its attention mask."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tilesieve._mask import Mask
from tilesieve.integrations.transformers._calls import current_call
from tilesieve.integrations.transformers._packing import Packing
from tilesieve.integrations.transformers._steps import Step, Visibility, visibility


class Contents:
    """A step, with the packing that its builder knew of, if it was told at all."""

    def __init__(
        self, step: Step, packing: Packing | None, known: Visibility | None = None
    ) -> None:
        self.step, self.packing = step, packing
        self.visibility = visibility(step, packing or Packing()) if known is None else known
        self.dense: torch.Tensor | None = None  # once a model has it, it may have edited it

    def materialize(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if self.dense is None:
            by_entry = visibility(self.step, self.packing or Packing(), may_flatten=False)
            self.dense = self._additive(by_entry, dtype).to(device)
        return self.dense

    def _additive(self, by_entry: Visibility, dtype: torch.dtype) -> torch.Tensor:
        batch, q_len, kv_len, _, device = self.step.layout
        mask = Mask.band(q_len, kv_len, kv_len - q_len, by_entry.window, device)
        visible = (mask if by_entry.mask is None else mask & by_entry.mask).to_dense(q_len)
        hidden = ~torch.as_tensor(visible).expand(batch, -1, -1, -1)
        scores = torch.zeros(hidden.shape, dtype=dtype, device=device)
        return scores.masked_fill_(hidden, torch.finfo(dtype).min)


class StepMask(torch.Tensor):
    """Eager attention's additive mask [batch, 1, q_len, kv_len], whose values come on demand.

    A model that only passes it on never pays for them. One that reads, edits or extends it works
    on the real matrix, so no edit can be lost, whichever way the model makes it.
    """

    contents: Contents

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # `generate` makes its masks contiguous for the compiler's sake. A model may mean it.
        hands_over = func in _HANDOVERS or (
            func is torch.Tensor.contiguous and current_call() is None
        )
        if hands_over and isinstance(args[0], StepMask) and args[0].contents.dense is None:
            with torch._C.DisableTorchFunctionSubclass():
                moved = func(args[0][:1, :1, :1, :1], *args[1:], **kwargs)
            contents = args[0].contents
            if (moved.dtype, moved.device) != (args[0].dtype, args[0].device) or kwargs.get("copy"):
                contents = Contents(contents.step, contents.packing, contents.visibility)
            if moved.is_floating_point():
                return step_mask(contents, moved.dtype, moved.device)
        args, kwargs = tree_map_only(StepMask, values_of, (args, kwargs))
        return func(*args, **kwargs)


def values_of(mask: StepMask) -> torch.Tensor:
    return mask.contents.materialize(mask.dtype, mask.device)


def _descriptions() -> Iterator[Any]:
    """What tells nothing of a tensor's values. The compiler asks its inputs for most of it."""
    sizes = r"size|dim|numel|__len__|stride|storage_offset|element_size"
    identity = r"__hash__|get_device|untyped_storage|data_ptr|has_names|_?is_(?!nonzero)\w+"
    for name, member in inspect.getmembers(torch.Tensor):
        if inspect.isgetsetdescriptor(member):
            if name not in ("data", "T", "mT", "H", "mH", "real", "imag"):
                yield from (member.__get__, member.__set__)
        elif re.fullmatch(f"{sizes}|{identity}", name):
            yield member
    yield torch.is_floating_point


_DESCRIPTIONS = set(_descriptions())
# What device maps, FSDP and checkpointing do to every argument of a layer.
_HANDOVERS = {torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.cuda, torch.Tensor.detach}


def step_mask(contents: Contents, dtype: torch.dtype, device: torch.device) -> StepMask:
    layout = contents.step.layout
    shape = [layout.batch, 1, layout.q_len, layout.kv_len]
    if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():
        # `torch.export` runs on fake tensors, which have no subclasses. This one stays outside.
        with _disable_current_modes():
            mask = _stand_in([size if type(size) is int else 1 for size in shape], dtype, device)
    else:
        mask = _stand_in(shape, dtype, device)
    mask.contents = contents
    return mask


def _stand_in(shape: list[int], dtype: torch.dtype, device: torch.device) -> StepMask:
    """One NaN, so that a reader that goes around PyTorch cannot go unnoticed."""
    nan = torch.full((1, 1, 1, 1), torch.nan, dtype=dtype, device=device)
    return nan.expand(shape).as_subclass(StepMask)
