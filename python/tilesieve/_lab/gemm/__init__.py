"""FP8 products for the command: the shapes to tune, and the benchmark."""
