"""Attention timed beside its peers.

`methods`, `suites`, `results`, `summary` and `session` run in the command's process and need no
PyTorch. `measure` and what it imports run in a `worker`, which a kernel may crash.
"""
