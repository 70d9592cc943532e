"""Registers `torch.ops.tilesieve`. Tracing does so by itself; import this to name an operator."""

from tilesieve.torch._mask_operator import build_mask
from tilesieve.torch._operators import attention, attention_backward

__all__ = ["attention", "attention_backward", "build_mask"]
