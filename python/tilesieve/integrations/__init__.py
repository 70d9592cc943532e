"""Adapters to other libraries. Each module imports its library, and registers tilesieve with it."""
