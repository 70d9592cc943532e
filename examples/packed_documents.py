"""Causal attention within packed documents, beside PyTorch's attention on each one alone."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import tilesieve as ts

on_gpu = "sm80" in ts.backends()
device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)

lengths = [300, 41, 683]
torch.manual_seed(0)
q, k, v = torch.randn(3, 1, sum(lengths), 8, 64, device=device, dtype=dtype)

# One mask serves every layer of a model, forward and backward.
document_ids = torch.repeat_interleave(torch.tensor(lengths, device=device))
mask = ts.Mask.documents(document_ids[None])
out = ts.attention(q, k, v, mask)

# PyTorch puts the heads before the tokens.
documents = zip(*(x.transpose(1, 2).split(lengths, dim=2) for x in (q, k, v)), strict=True)
alone = [scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in documents]
difference = (out - torch.cat(alone, dim=2).transpose(1, 2)).abs().max()
print(f"largest difference from PyTorch, on {device}: {difference:.1e}")
