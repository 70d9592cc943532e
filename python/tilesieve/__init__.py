"""Masked flash attention and FP8 matrix products for Hopper GPUs."""

from tilesieve._native import backends

__all__ = ["backends"]
