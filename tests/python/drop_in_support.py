"""FlashAttention's meanings in float64, for the tests of the functions that stand in for others."""

import contextlib
import math

import torch


def gaussians(device, *shapes):
    dtype = torch.float32 if device == "cpu" else torch.float16
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def offsets_of(lengths, device):
    return torch.tensor([0, *lengths]).cumsum(0).int().to(device)


def one_sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None
):
    """`out` [rows, heads, dim] and `lse` [heads, rows]."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    rows, keys = (torch.arange(len(x), device=q.device) for x in (q, k))
    behind = rows[:, None] + len(k) - len(q) - keys
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * behind.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    hidden = (behind > left) | (behind < (0 if causal else -right))
    weights = scores.exp().masked_fill(hidden, 0)
    total = weights.sum(-1, keepdim=True)
    return torch.einsum("hij,jhd->ihd", weights / total.clamp(min=1e-100), v), total[..., 0].log()


def each_sequence(qs, ks, vs, alibi_slopes=None, **options):
    """A tuple of `out`, and one of `lse`."""
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    each = zip(qs, ks, vs, slopes, strict=True)
    return zip(*(one_sequence(*x, alibi_slopes=own, **options) for *x, own in each), strict=True)


def assert_near(got, want):
    tolerance = 2e-5 if got.dtype == torch.float32 and got.is_cpu else 1e-2
    torch.testing.assert_close(got.double(), want.double(), rtol=tolerance, atol=tolerance)


def assert_near_with_gradients(got, want, leaves):
    d_out = torch.randn_like(got)
    both = [(y, *torch.autograd.grad(y, leaves, d_out.to(y.dtype))) for y in (got, want)]
    for ours, exact in zip(*both, strict=True):
        assert_near(ours, exact)


def assert_drops_a_quarter(attend, device):
    """Of `attend(q, k, v)` on [batch, tokens, heads, dim], in both passes and by PyTorch's seed."""
    q, k = gaussians(device, *[(2, 64, 2, 64)] * 2)
    v = torch.eye(64).to(q)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()  # shows the weights
    torch.manual_seed(1)
    out = attend(q, k, v)
    kept = out.transpose(1, 2) != 0
    assert 0.73 < kept.float().mean() < 0.77
    weights = (torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8).softmax(-1)
    want = torch.einsum("bhij,bjhd->bihd", weights * kept / 0.75, v.double())
    assert_near_with_gradients(out, want, (q, k, v))
    assert not torch.equal(attend(q, k, v), out)
    torch.manual_seed(1)
    assert torch.equal(attend(q, k, v), out)


@contextlib.contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
