"""Attention timed beside its peers.

`suites`, `results`, `summary` and `session` run in the command's process and need no PyTorch.
`measure`, `contenders`, `flex` and `reference` run in a `worker`, which a kernel may crash.
"""
