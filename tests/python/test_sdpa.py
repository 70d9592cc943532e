"""`scaled_dot_product_attention` against PyTorch's."""

import math

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tilesieve as ts
from drop_in_support import assert_drops_a_quarter, assert_near_with_gradients, never_waiting


def tensors(query=(2, 4), key=(2, 4), q_len=70, kv_len=90, device="cpu"):
    dtype = torch.float32 if device == "cpu" else torch.float16
    shapes = [(*query, q_len, 32), (*key, kv_len, 32), (*key, kv_len, 16)]
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def assert_like_pytorch(inputs, *arguments, function=ts.scaled_dot_product_attention, **options):
    out = function(*inputs, *arguments, **options)
    exact = [x.double() for x in inputs]
    as_double = [x.double() if torch.is_floating_point(x) else x for x in arguments]
    expected = functional.scaled_dot_product_attention(*exact, *as_double, **options).to(out.dtype)
    d_out = torch.randn_like(out)
    both = [(y, *torch.autograd.grad(y, inputs, d_out)) for y in (out, expected)]
    torch.testing.assert_close(*both, rtol=0, atol=2e-5 if out.is_cpu else 2e-2)


@pytest.mark.parametrize(("q_len", "kv_len"), [(70, 70), (70, 90), (90, 70), (1, 50)])
def test_is_causal_aligns_top_left(device, q_len, kv_len):
    inputs = tensors(q_len=q_len, kv_len=kv_len, device=device)
    assert_like_pytorch(inputs, is_causal=True, scale=0.1)


@pytest.mark.parametrize(("q_len", "kv_len"), [(70, 70), (70, 90), (1, 50)])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("compile_it", [False, True])
def test_causal_biases(device, bias, q_len, kv_len, compile_it):
    inputs = tensors(q_len=q_len, kv_len=kv_len, device=device)
    diagonal = kv_len - q_len if bias is causal_lower_right else 0
    visible = torch.ones(q_len, kv_len, dtype=torch.bool, device=device).tril(diagonal)
    attend = ts.scaled_dot_product_attention
    if compile_it:
        torch.compiler.reset()
        attend = torch.compile(attend, backend="eager")
    given = bias(q_len, kv_len)
    assert_like_pytorch(inputs, visible, function=lambda q, k, v, _: attend(q, k, v, given))


class Unknown(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("query", "key", "grouped"),
    [
        ((), (), False),
        ((3,), (3,), False),
        ((2, 3, 4), (2, 3, 4), False),
        ((2, 4), (1, 1), False),
        ((1, 1), (2, 4), False),
        ((2, 4), (4,), False),
        ((2, 4), (2, 2), True),
        ((3, 2, 4), (3, 1, 2), True),
    ],
)
def test_leading_axes(query, key, grouped):
    assert_like_pytorch(tensors(query, key), enable_gqa=grouped)


@pytest.mark.parametrize(
    "shape", [(70, 90), (4, 70, 90), (2, 1, 70, 90), (2, 1, 1, 90), (2, 4, 1, 90), (70, 1)], ids=str
)
@pytest.mark.parametrize("additive", [False, True])
def test_masks_broadcast(device, shape, additive):
    visible = torch.rand(shape, device=device) < 0.6
    mask = torch.where(visible, 0, -math.inf) if additive else visible
    assert_like_pytorch(tensors(device=device), mask)


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (2, 4, 70, 90)], ids=str)
@pytest.mark.parametrize("hidden", [-10000, -math.inf])
@pytest.mark.parametrize("spread", [0, 1])
def test_additive_masks(device, shape, hidden, spread):
    values = torch.randn(shape, device=device) * spread
    values[torch.rand(shape, device=device) < 0.4] = hidden
    assert_like_pytorch(tensors(device=device), values)


@pytest.mark.parametrize(
    ("batch", "shape"),
    [((2,), (4, 70, 90)), ((2,), (2, 1, 1, 90)), ((2, 3), (3, 1, 70, 90))],
    ids=str,
)
def test_a_learned_bias(device, batch, shape):
    inputs = tensors((*batch, 4), (*batch, 4), device=device)
    leaves = [*inputs, torch.randn(shape, device=device).to(inputs[0].dtype).requires_grad_()]
    with never_waiting(device):
        out = ts.scaled_dot_product_attention(*leaves)
    want = functional.scaled_dot_product_attention(*(x.double() for x in leaves))
    assert_near_with_gradients(out, want, leaves)


@pytest.mark.gpu
def test_a_graph_follows_its_additive_mask():
    inputs, graph = [x.detach() for x in tensors(device="cuda")], torch.cuda.CUDAGraph()
    values = torch.randn(70, 90, device="cuda")
    ts.scaled_dot_product_attention(*inputs, values)
    with torch.cuda.graph(graph):
        out = ts.scaled_dot_product_attention(*inputs, values)
    values.normal_()[:, 50:] = -math.inf
    graph.replay()
    want = functional.scaled_dot_product_attention(*(x.double() for x in (*inputs, values)))
    torch.testing.assert_close(out.double(), want, rtol=0, atol=1e-2)


def test_dropout(device):
    def attend(*inputs):
        heads_first = (x.transpose(1, 2) for x in inputs)
        return ts.scaled_dot_product_attention(*heads_first, dropout_p=0.25).transpose(1, 2)

    assert_drops_a_quarter(attend, device)


def test_a_mask_under_two_batch_axes():
    assert_like_pytorch(tensors((2, 3, 4), (2, 3, 4)), torch.rand(3, 1, 70, 90) < 0.6)


def test_a_mask_and_is_causal_both_apply():
    inputs, visible = tensors(), torch.rand(2, 1, 70, 90) < 0.6
    expected = functional.scaled_dot_product_attention(*inputs, visible.tril())
    for mask in (visible, ts.Mask.from_dense(visible)):
        out = ts.scaled_dot_product_attention(*inputs, mask, is_causal=True)
        torch.testing.assert_close(out, expected)


def test_it_compiles():
    function = torch.compile(ts.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    assert_like_pytorch(tensors(), is_causal=True, function=function)
    bias = torch.where(torch.rand(70, 90) < 0.6, 0, -math.inf)
    assert_like_pytorch(tensors(), bias, function=function)
    assert_like_pytorch(tensors(), bias + torch.randn(70, 90), function=function)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 1.1}, ValueError, "dropout_p must be from 0 to 1"),
        ({"attn_mask": torch.ones(70, 90, dtype=torch.int64)}, TypeError, "boolean or floating"),
        ({"attn_mask": torch.ones(70, 91, dtype=torch.bool)}, ValueError, r"\[2, 4, 70, 90\]"),
        ({"attn_mask": causal_lower_right(70, 91)}, ValueError, "91 keys.*70 and 90"),
        ({"attn_mask": torch.zeros(70, 90).as_subclass(Unknown)}, TypeError, "attn_mask.*Unknown"),
        ({"key": torch.ones(2, 4, 90, 32).as_subclass(Unknown)}, TypeError, "key.*Unknown"),
        ({"attn_mask": "causal"}, TypeError, "attn_mask must be a tensor"),
        ({"key": torch.ones(2, 2, 90, 32)}, ValueError, "enable_gqa=True"),
        ({"key": torch.ones(32)}, ValueError, "key must be"),
        ({"value": [1.0]}, TypeError, "value must be a PyTorch tensor"),
    ],
)
def test_errors(options, error, message):
    arguments = dict(zip(("query", "key", "value"), tensors(), strict=True)) | options
    with pytest.raises(error, match=message):
        ts.scaled_dot_product_attention(**arguments)
