"""Attention under PyTorch's compiler, dispatcher, autocast and checkpointing."""

import functools
import gc
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilesieve as ts
from tilesieve import _mask_handle, _ops
from tilesieve.integrations import torch as operators
from tilesieve.torch import _eager
from tilesieve.torch._operators import by_name

LENGTH = 96


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def library_calls(monkeypatch):
    """The arrays of each call that reaches the library, by name."""
    calls, bound = [], _ops.bound

    def spied_on(*plain):
        def call(*arrays):
            calls.append(dict(zip(_ops._BACKWARD, arrays, strict=False)))
            return bound(*plain)(*arrays)

        return call

    for module in (_ops, _eager):
        monkeypatch.setattr(module, "bound", spied_on)
    return calls


def leaves(device, length=LENGTH, dtype=torch.bfloat16):
    shapes = [(2, length, 4, 32), (2, length, 2, 32), (2, length, 2, 16), (4,)]
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def ids(size, device, length=LENGTH):
    return (torch.arange(length, device=device) // size).expand(2, -1)


def layer(q, k, v, sinks, mask):
    return ts.attention(q, k, v, mask, window=(50, None), softcap=20.0, sinks=sinks)


def results(function, tensors, *rest):
    out = function(*tensors, *rest)
    return out, *torch.autograd.grad(out, tensors, torch.ones_like(out))


def assert_same(function, expected, tensors, *rest):
    actual = results(function, tensors, *rest)
    torch.testing.assert_close(actual, results(expected, tensors, *rest), rtol=0, atol=0)


def compiled(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("modified", [False, True])
def test_the_operators_pass_opcheck(device, packed, modified):
    q, k, v, sinks = leaves(device, 24)
    mask = ts.Mask.documents(ids(10, device, 24))
    options = _ops.Options(mask._token, left=7, softcap=5.0)
    if packed:
        q, k, v, sinks = (*(x[0].detach().requires_grad_() for x in (q, k, v)), None)
        options = _ops.Options(cu_seqlens_q=torch.tensor([0, 5, 24], device=device), causal=True)
    if modified:
        slopes, seed = torch.rand(4, device=device), torch.tensor(5, device=device)
        options = options._replace(alibi_slopes=slopes, seed=seed, dropout=0.2)
    bias = torch.randn(4, 1, 24, device=device).requires_grad_() if modified > packed else None
    given = by_name(_ops.Inputs(q, k, v, sinks, bias), options)
    which = {"for_backward": True, "with_max_logit": modified}
    torch.library.opcheck(operators.attention, (), given | which)
    given = {
        name: x.detach() if name in _ops.Inputs._fields and x is not None else x
        for name, x in given.items()
    }
    out, lse, residual, _ = operators.attention(**given, **which)
    given |= {"out": out, "lse": lse, "out_residual": residual, "with_d_bias": modified}
    given |= {"d_out": torch.randn_like(out), "d_lse": torch.randn_like(lse)}
    torch.library.opcheck(operators.attention_backward, (), given)


def test_the_mask_operator_passes_opcheck(device):
    arguments = ("documents", '[["tensor"],{}]', [ids(10, device)], [])
    # The remaining check wants equal results from two calls, but each issues a new token.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(operators.build_mask, arguments, test_utils=checks)


def test_a_new_mask_compiles_nothing(device):
    function, counter = compiled(layer)
    masks = [
        ts.Mask.documents(ids(20, device)),
        ts.Mask.documents(ids(33, device), causal=False),
        ts.Mask.global_window(LENGTH, 4, 9, device),
        pickle.loads(pickle.dumps(ts.Mask.padding(ids(30, "cpu") > 0))).to(device),
    ]
    for mask in masks:
        assert_same(function, layer, leaves(device), mask)
    assert counter.frame_count == 1


def test_masks_are_built_inside_a_graph_at_any_length(device):
    def step(q, k, v, sinks, documents):
        length = q.shape[1]
        band = ts.Mask.band(length, length, -1, window=(40, 0), device=q.device)
        return layer(q, k, v, sinks, ts.Mask.documents(documents, causal=False) & band)

    function, counter = compiled(step, dynamic=True)
    for size, length in ((20, 96), (33, 96), (25, 70)):
        assert_same(function, step, leaves(device, length), ids(size, device, length))
    assert counter.frame_count == 1


def test_a_mask_leaves_its_graph_whole(device):
    build, _ = compiled(lambda documents: ts.Mask.documents(documents))
    first, second = build(ids(20, device)), build(ids(33, device))
    assert (first.batch, first.kv_len, first.device.type) == (2, LENGTH, device)
    for mask, size in ((first, 20), (second, 33)):
        assert torch.equal(mask.to_dense(), ts.Mask.documents(ids(size, device)).to_dense())


def test_the_other_functions_compile(device):
    def both(q, k, v, sinks, offsets, indices):
        packed = ts.attention_varlen(q[0], k[0], v[0], offsets, causal=True, sinks=sinks)
        return packed, ts.flashmask_attention(q, k, v, indices, causal=True)

    indices = (ids(20, device)[:, None, :, None] + 1) * 20
    arguments = (*leaves(device), torch.tensor([0, 30, LENGTH], device=device), indices)
    torch.testing.assert_close(compiled(both)[0](*arguments), both(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    "mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.gpu)]
)
def test_inductor(device, mode):
    def step(q, k, v, sinks, mask, keep):
        return layer(2 * q, k, v, sinks, mask & ts.Mask.padding(keep)) * 2

    function = torch.compile(step, fullgraph=True, mode=mode)
    for size in (20, 33, 41, 15):
        torch.compiler.cudagraph_mark_step_begin()
        mask = ts.Mask.documents(ids(size, device))
        assert_same(function, step, leaves(device), mask, ids(size, device) != 1)


def test_a_graph_keeps_its_mask_until_the_backward_pass_and_no_longer():
    tensors, mask = leaves("cpu"), ts.Mask.documents(ids(20, "cpu"))
    function, _ = compiled(layer)
    expected = results(function, tensors, mask)
    mask = ts.Mask.documents(ids(20, "cpu"))
    out, number = function(*tensors, mask), mask._token.clone()
    del mask
    gc.collect()
    gradients = torch.autograd.grad(out, tensors, torch.ones_like(out))
    torch.testing.assert_close(gradients, expected[1:], rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="no longer exists"):
        _mask_handle.referent_of(number)


def test_a_compiled_backward_pass_notices_copy_():
    tensors, mask = leaves("cpu"), ts.Mask.documents(ids(20, "cpu"))
    function, counter = compiled(layer)
    out = function(*tensors, mask)
    mask.copy_(ts.Mask.documents(ids(33, "cpu")))
    with pytest.raises(RuntimeError, match="overwritten by copy_"):
        out.sum().backward()
    assert_same(function, layer, tensors, mask)
    assert counter.frame_count == 1


def test_export():
    class Model(torch.nn.Module):
        def forward(self, q, k, v, sinks, documents):
            return layer(q, k, v, sinks, ts.Mask.documents(documents))

    program = torch.export.export(Model(), (*leaves("cpu"), ids(20, "cpu"))).module()
    assert_same(program, Model(), leaves("cpu"), ids(33, "cpu"))


def test_the_operator_takes_the_arguments_that_saved_programs_hold():
    def saved(q, k, v, sinks):
        options = None, None, None, False, 50, None, None, 20.0, True, "auto", "native"
        return torch.ops.tilesieve.attention(q, k, v, sinks, *options)[0]

    assert_same(saved, lambda *tensors: layer(*tensors, None), leaves("cpu"))


def test_fake_tensors():
    with FakeTensorMode():
        out, lse = ts.attention(*leaves("cpu")[:3], return_lse=True)
    assert (out.shape, lse.shape, lse.dtype) == ((2, LENGTH, 4, 16), (2, 4, LENGTH), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compile_it", [False, True])
def test_autocast(device, dtype, compile_it):
    def by_hand(q, k, v, sinks, mask):
        return layer(q.to(dtype), k.to(dtype), v.to(dtype), sinks, mask)

    def automatic(q, k, v, sinks, mask):
        with torch.autocast(device, dtype):
            return layer(q, k, v.to(dtype), sinks, mask)

    function = compiled(automatic)[0] if compile_it else automatic
    assert_same(function, by_hand, leaves(device, dtype=torch.float32), None)


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective", "compiled"])
def test_checkpointing(device, kind, library_calls):
    saved = [torch.ops.tilesieve.attention.default]
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)

    def step(*arguments):
        return checkpoint(layer, *arguments, **options)

    tensors, mask = leaves(device), ts.Mask.documents(ids(20, device))
    expected = results(layer, tensors, mask)[1:]
    library_calls.clear()
    (compiled(step)[0] if kind == "compiled" else step)(*tensors, mask).sum().backward()
    torch.testing.assert_close([x.grad for x in tensors], list(expected), rtol=0, atol=0)
    assert sum("d_out" not in call for call in library_calls) == (1 if kind == "selective" else 2)


@pytest.mark.parametrize("compile_it", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_outputs_residual_is_kept_for_a_backward_pass_alone(compile_it, dtype, library_calls):
    function, tensors = compiled(layer)[0] if compile_it else layer, leaves("cpu", dtype=dtype)
    out, *_ = results(function, tensors, None)
    with torch.no_grad():
        function(*tensors, None)
    written, read, unneeded = (
        call["out_residual"] if call.get("saved") is None else call["saved"]
        for call in library_calls
    )
    assert unneeded is None
    if dtype == torch.float32:
        assert written is read is None
    else:
        assert written.nbytes >= out.numel()
        assert read.data_ptr() == written.data_ptr()


@pytest.mark.parametrize("value_dim", [1, 13, 16])
@pytest.mark.parametrize("packed", [False, True])
def test_gradients_do_not_depend_on_whether_lse_is_returned(device, value_dim, packed):
    tensors = [
        torch.randn(1, 3, 1, dim, device=device, dtype=torch.half)[0 if packed else slice(1)]
        for dim in (8, 8, value_dim)
    ]
    offsets = [torch.tensor([0, 3], device=device)] if packed else []
    attend = ts.attention_varlen if packed else ts.attention
    tensors = [x.requires_grad_() for x in tensors]
    assert_same(attend, lambda *a: attend(*a, return_lse=True)[0], tensors, *offsets)


def test_options_that_compare_equal_are_still_checked():
    q = torch.ones(1, 4, 1, 8)
    ts.attention(q, q, q, causal=True, scale=1.0)
    with pytest.raises(TypeError, match="causal"):
        ts.attention(q, q, q, causal=1.0, scale=1.0)
    for scale in (True, [1.0]):
        with pytest.raises(TypeError, match="scale must be a number"):
            ts.attention(q, q, q, causal=True, scale=scale)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_lazily_negated_inputs(requires_grad):
    q, k = torch.randn(1, 9, 1, 8), torch.randn(1, 9, 1, 8, requires_grad=requires_grad)
    assert torch.equal(ts.attention(q, k, torch._neg_view(k)), ts.attention(q, k, -k))


def test_function_transforms_are_refused():
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.vmap(lambda x: ts.attention(x, x, x))(torch.ones(2, 1, 4, 1, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("compile_it", [False, True])
def test_a_captured_training_step_sees_new_documents(compile_it):
    def step(q, k, v, sinks, documents):
        return layer(q, k, v, sinks, ts.Mask.documents(documents))

    function = compiled(step)[0] if compile_it else step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        tensors, documents = leaves("cuda"), ids(20, "cuda").contiguous()
        results(function, tensors, documents)
        with torch.cuda.graph(graph, stream=stream):
            captured = results(function, tensors, documents)
        for size in (33, 11):
            documents.copy_(ids(size, "cuda"))
            graph.replay()
            torch.testing.assert_close(captured, results(step, tensors, documents), rtol=0, atol=0)
