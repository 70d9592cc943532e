"""Registers `torch.ops.tilesieve`, and "tilesieve" as a flash attention implementation of PyTorch.

Tracing registers the operators by itself; import this to name one, or before
`torch.nn.attention.activate_flash_attention_impl("tilesieve")`.
"""

from torch.nn import attention as _pytorch

from tilesieve.torch._flash_kernels import FlashKernels
from tilesieve.torch._mask_operator import build_mask
from tilesieve.torch._operators import attention, attention_backward

__all__ = ["attention", "attention_backward", "build_mask"]

if hasattr(_pytorch, "register_flash_attention_impl"):  # PyTorch 2.9 has no registry
    _pytorch.register_flash_attention_impl("tilesieve", register_fn=FlashKernels)
