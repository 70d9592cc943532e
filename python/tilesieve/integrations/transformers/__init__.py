"""Importing this makes `attn_implementation="tilesieve"` work in Hugging Face Transformers 5."""

from transformers import AttentionInterface, AttentionMaskInterface

import tilesieve.fp8._checkpoints  # noqa: F401, so that converted models load
from tilesieve.integrations.transformers._attention import attention_forward
from tilesieve.integrations.transformers._calls import NAME, watch_models
from tilesieve.integrations.transformers._masks import build_mask

__all__ = ["attention_forward", "build_mask"]

AttentionInterface.register(NAME, attention_forward)
# Without a mask builder, Transformers would drop the padding mask.
AttentionMaskInterface.register(NAME, build_mask)
watch_models()
