"""Offsets that only the GPU can check: NaN from that call, and an error from the next."""

import pytest
import torch

import tilesieve as ts
from oracle import inputs

gpu = pytest.mark.gpu
TOKENS, GOOD = 300, [0, 100, 160, 300]
BAD = {
    "lengths": ([100, 60, 140], "entry 0 is 100, and the entries could be lengths"),
    "equal lengths": ([100, 100, 100], "could be lengths"),
    "descending": ([0, 200, 100, 300], "entry 2 is 100, after 200"),
    "past the end": ([0, 100, 301], "at most 300.*entry 2 is 301"),
    "wild": ([2**40, -5, 200, 100, 10**6, -(2**63)], f"entry 0 is {2**40}"),
    "one of many": ([0] * 5000 + [7, 6, 300], "entry 5001 is 6, after 7"),
}


def packed(backend="sm90"):
    return [x[0].requires_grad_() for x in inputs(backend, q_len=TOKENS)]


def on_gpu(values):
    return torch.tensor(values, device="cuda")


def assert_raised_once(message):
    torch.cuda.synchronize()
    q, k, v = inputs("sm90")
    with pytest.raises(ValueError, match=f"{message}.*earlier call"):
        ts.attention(q, k, v)
    assert ts.attention(q, k, v).isfinite().all()


@pytest.mark.parametrize("name", BAD)
def test_the_cpu_refuses_them_at_once(name):
    offsets, message = BAD[name]
    with pytest.raises(ValueError, match=message):
        ts.attention_varlen(*packed("cpu"), offsets)


def test_offsets_may_skip_the_first_tokens(device):
    mask = ts.Mask.from_cu_seqlens(torch.tensor([2, 3, 4], device=device), 4)
    assert torch.equal(mask.to_dense()[0, 0].cpu(), torch.tensor([0, 0, 1, 1]).diag().bool())
    mask.to("cpu")


@gpu
@pytest.mark.parametrize("name", BAD)
def test_varlen(gpu_backend, name):
    offsets, message = BAD[name]
    results = ts.attention_varlen(*packed(), on_gpu(offsets), return_lse=True, backend=gpu_backend)
    assert all(x.isnan().all() for x in results)
    assert_raised_once(f"cu_seqlens_q.*{message}")


@gpu
def test_bad_key_offsets_spoil_the_gradients_too():
    tensors, sinks = packed(), torch.zeros(2, device="cuda", requires_grad=True)
    out = ts.attention_varlen(*tensors, on_gpu(GOOD), on_gpu([0, 1, 2, 999]), sinks=sinks)
    assert_raised_once("cu_seqlens_k.*999")
    gradients = torch.autograd.grad(out, [*tensors, sinks], torch.ones_like(out))
    assert all(x.isnan().all() for x in gradients)
    assert_raised_once("cu_seqlens_k.*999")


@gpu
def test_a_mask_hands_its_verdict_on():
    q, k, v = inputs("sm90", q_len=TOKENS)
    bad = ts.Mask.from_cu_seqlens(on_gpu([0, 200, 100]), TOKENS)
    assert_raised_once("cu_seqlens must.*entry 2 is 100")
    good = ts.Mask.from_cu_seqlens(on_gpu(GOOD), TOKENS)
    plain = ts.Mask.documents(torch.zeros(TOKENS, dtype=torch.int32, device="cuda"))
    expected = ts.attention(q, k, v, good.to("cpu").to("cuda"))
    for mask in (good, good & plain, (bad & plain).copy_(good)):
        assert torch.equal(ts.attention(q, k, v, mask), expected)
    assert ts.attention(q, k, v, (bad & plain).copy_(plain)).isfinite().all()
    for mask in (bad, good & bad, bad & plain, plain.copy_(bad)):
        assert ts.attention(q, k, v, mask).isnan().all()
    with pytest.raises(ValueError, match="bad cu_seqlens"):
        bad.to("cpu")


@gpu
@pytest.mark.parametrize("through_a_mask", [False, True])
def test_every_replay_checks(through_a_mask):
    q, k, v = inputs("sm90", q_len=TOKENS)
    offsets, graph = on_gpu(GOOD), torch.cuda.CUDAGraph()

    def call():
        if through_a_mask:
            return ts.attention(q, k, v, ts.Mask.from_cu_seqlens(offsets, TOKENS))
        return ts.attention_varlen(q[0], k[0], v[0], offsets)

    expected = call()
    with torch.cuda.graph(graph):
        out = call()
    for last in (301, 400):
        offsets[-1] = last
        graph.replay()
        assert out.isnan().all()
        assert_raised_once(f"entry 3 is {last}")
        offsets[-1] = TOKENS
        graph.replay()
        assert torch.equal(out, expected)
