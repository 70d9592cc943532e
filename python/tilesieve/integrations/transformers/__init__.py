"""Importing this makes `attn_implementation="tilesieve"` work in Hugging Face Transformers 5."""

from transformers import AttentionInterface, AttentionMaskInterface

import tilesieve.fp8._checkpoints  # noqa: F401, so that converted models load
from tilesieve.integrations.transformers._attention import attention_forward
from tilesieve.integrations.transformers._batching import join_continuous_batching
from tilesieve.integrations.transformers._calls import NAMES, watch_models
from tilesieve.integrations.transformers._masks import build_mask

__all__ = ["attention_forward", "build_mask"]

for _name in NAMES:
    AttentionInterface.register(_name, attention_forward)
    # Without a mask builder, Transformers would drop the padding mask.
    AttentionMaskInterface.register(_name, build_mask)
watch_models()
join_continuous_batching()
