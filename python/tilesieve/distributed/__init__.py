"""Context-parallel attention: one sequence spread over the ranks of `torch.distributed`."""

from tilesieve.distributed._context import ContextParallel
from tilesieve.distributed._deal import Deal, deal

__all__ = ["ContextParallel", "Deal", "deal"]
