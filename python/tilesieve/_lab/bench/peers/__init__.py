"""How each peer is called. A peer's mask is prepared here, outside the timing."""
