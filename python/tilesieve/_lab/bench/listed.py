"""The suites that list their cases by name, where the others span a grid."""

from __future__ import annotations

from itertools import cycle

from tilesieve._lab.workloads.cases import Case
from tilesieve._lab.workloads.packings import Packing, built_in_packing

_SHORT_TOKENS = 32768
_PACKED = "causal_document"


def _case(
    mask: str,
    sequences: tuple[int, int],
    heads: tuple[int, int, int],
    *,
    value_dim: int | None = None,
    window: int | None = None,
    packing: Packing | None = None,
) -> Case:
    """`sequences` is (batch, length), and `heads` is (query heads, KV heads, head dim)."""
    batch, length = sequences
    shape = batch, *heads, value_dim or heads[-1]
    return Case(mask, length, length, *shape, packing=packing, window=window)


def _untuned(mask: str, batch: int, length: int, heads: tuple[int, int, int]) -> Case:
    return _case(mask, (batch, length), heads, packing=built_in_packing(length, 4))


def _short(mask: str, shortest: int, longest: int, heads: tuple[int, int, int]) -> Case:
    """Every length in the range, in a scattered order."""
    sizes = cycle(sorted(range(shortest, longest + 1), key=lambda size: size * 37 % 67))
    lengths: list[int] = []
    left = _SHORT_TOKENS
    while left:
        lengths.append(min(next(sizes), left))
        left -= lengths[-1]
    none = (0,) * len(lengths)
    packing = Packing(f"{shortest} to {longest}", tuple(lengths), none, (False,) * len(lengths))
    return _case(mask, (1, _SHORT_TOKENS), heads, packing=packing)


_LLAMA3_8B = 32, 8, 128
LISTED = {
    "models": {
        "llama3-8b causal": _case("causal", (4, 8192), _LLAMA3_8B),
        "llama3-8b packed": _case(_PACKED, (4, 8192), _LLAMA3_8B),
        "llama3-8b sft": _case("short_documents", (4, 8192), _LLAMA3_8B),
        "llama3-8b dpo": _case("share_question", (4, 8192), _LLAMA3_8B),
        "llama3-8b prefix": _case("prefix_lm_document", (1, 32768), _LLAMA3_8B),
        "llama3-70b tp8": _case(_PACKED, (1, 8192), (8, 1, 128)),
        "qwen3-moe packed": _case(_PACKED, (1, 8192), (32, 4, 128)),
        "gpt-oss window": _case("sliding_window", (2, 8192), (64, 8, 64), window=128),
        "gpt-oss packed": _case(_PACKED, (2, 8192), (64, 8, 64)),
        "gemma3 window": _case("sliding_window", (2, 8192), (16, 8, 256), window=1024),
        "qwen3-next packed": _case(_PACKED, (2, 8192), (16, 2, 256)),
        "deepseek packed": _case(_PACKED, (1, 8192), (128, 128, 192), value_dim=128),
        "phi3 packed": _case(_PACKED, (2, 8192), (32, 32, 96)),
        "vision packed": _case("document", (2, 8192), (16, 16, 80)),
        "vit": _case("full", (128, 257), (16, 16, 64)),
        "gpt2": _case("causal", (32, 1024), (12, 12, 64)),
    },
    # No kernel may be tuned on these: they show whether a gain carries over to other shapes.
    "held-out": {
        "qwen2.5-7b packed": _untuned(_PACKED, 2, 6144, (28, 4, 128)),
        "qwen3-14b causal": _case("causal", (3, 5000), (40, 8, 128)),
        "llama3.2-3b sft": _case("short_documents", (2, 12288), (24, 8, 128)),
        "qwen2.5-0.5b packed": _untuned(_PACKED, 4, 4096, (14, 2, 64)),
        "siglip packed": _untuned("document", 2, 10240, (16, 16, 72)),
        "glm4.5 tp8 dpo": _untuned("share_question", 1, 20480, (12, 1, 128)),
    },
    "short": {
        "8 tokens": _short(_PACKED, 8, 8, _LLAMA3_8B),
        "16 tokens": _short(_PACKED, 16, 16, _LLAMA3_8B),
        "32 tokens": _short(_PACKED, 32, 32, _LLAMA3_8B),
        "64 tokens": _short(_PACKED, 64, 64, _LLAMA3_8B),
        "8 to 64 tokens": _short(_PACKED, 8, 64, _LLAMA3_8B),
        "8 to 64 tokens, encoder": _short("document", 8, 64, (12, 12, 64)),
    },
}
