"""Bitwise ground truth: hashes of each back end's results on a fixed grid of cases."""
