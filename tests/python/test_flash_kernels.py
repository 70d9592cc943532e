"""tilesieve as PyTorch's flash attention implementation."""

import copy

import pytest
import torch
from torch.nn import attention, functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import tilesieve.integrations.torch  # noqa: F401
from drop_in_support import (
    assert_drops_a_quarter,
    assert_near,
    assert_near_with_gradients,
    each_sequence,
    gaussians,
    never_waiting,
    offsets_of,
)
from tilesieve import _ops


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Activates tilesieve, and lists the passes that it runs."""
    names = []

    def spy(name):
        original = getattr(_ops, f"{name}_into")
        monkeypatch.setattr(_ops, f"{name}_into", lambda *x: (names.append(name), original(*x)))

    spy("forward"), spy("backward")
    attention.activate_flash_attention_impl("tilesieve")
    yield names
    attention.restore_flash_attention_impl()


def flash(*tensors, **options):
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(*tensors, **options)


def exact(*tensors, **options):
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*(x.double() for x in tensors), **options)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (9, 0), (9, 4)])
def test_varlen_attn(device, window, passes):
    rows, keys = [30, 1, 145], [50, 33, 145]
    q, k, v = leaves = gaussians(device, (sum(rows), 4, 64), *[(sum(keys), 2, 64)] * 2)
    given = offsets_of(rows, device), offsets_of(keys, device), 145, 145
    with never_waiting(device):
        options = {"scale": 0.2, "window_size": window, "return_aux": AuxRequest(lse=True)}
        out, lse = varlen_attn(*leaves, *given, **options)
    apart = q.split(rows), k.split(keys), v.split(keys)
    want, want_lse = each_sequence(*apart, softmax_scale=0.2, window_size=window)
    assert_near(lse, torch.cat(want_lse, 1))
    assert_near_with_gradients(out, torch.cat(want), leaves)
    assert passes == ["forward", "backward"]


@pytest.mark.parametrize("dim", [64, 20])  # which SDPA pads on a GPU
@pytest.mark.parametrize(("kv_len", "causal"), [(70, True), (90, False)])
def test_sdpa(device, dim, kv_len, causal, passes):
    leaves = gaussians(device, (2, 4, 70, dim), *[(2, 2, kv_len, dim)] * 2)
    options = {"is_causal": causal, "enable_gqa": True}
    assert_near_with_gradients(flash(*leaves, **options), exact(*leaves, **options), leaves)
    assert passes == ["forward", "backward"]


@pytest.mark.parametrize("kind", ["top-left", "boolean", "additive"])
def test_what_only_the_cpus_flash_path_takes(kind, passes):
    leaves, values = gaussians("cpu", (2, 4, 70, 16), *[(2, 4, 90, 16)] * 2), torch.randn(70, 90)
    options = {"attn_mask": {"top-left": None, "boolean": values > 0, "additive": values}[kind]}
    options["is_causal"] = kind == "top-left"
    assert_near_with_gradients(flash(*leaves, **options), exact(*leaves, **options), leaves)
    assert passes == ["forward", "backward"]


def test_float64_stays_with_pytorch(passes):
    leaves = [x.double() for x in gaussians("cpu", *[(1, 2, 9, 8)] * 3)]
    assert_near_with_gradients(
        flash(*leaves, is_causal=True), exact(*leaves, is_causal=True), leaves
    )
    assert passes == []


def gpus_operator(*tensors, **options):
    """What SDPA's flash path calls on a GPU."""
    return torch.ops.aten._scaled_dot_product_flash_attention(*tensors, **options)[0]


def test_causal_lower_right(device, passes):
    leaves = gaussians(device, (2, 4, 70, 64), *[(2, 4, 90, 64)] * 2)
    if device == "cuda":
        out = flash(*leaves, attn_mask=causal_lower_right(70, 90))
    else:
        out = gpus_operator(*leaves, is_causal=True)
    visible = torch.ones(70, 90, dtype=torch.bool, device=device).tril(20)
    assert_near_with_gradients(out, exact(*leaves, attn_mask=visible), leaves)
    assert passes == ["forward", "backward"]


def test_dropout(device, passes):
    def attend(*tensors):
        function = flash if device == "cuda" else gpus_operator
        return function(*(x.transpose(1, 2) for x in tensors), dropout_p=0.25).transpose(1, 2)

    assert_drops_a_quarter(attend, device)
    assert passes[:2] == ["forward", "backward"]


@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize("name", ["flash_attention", "flash_attention_for_cpu"])
def test_results_lie_as_the_compiler_expects(name, tokens_first):
    def layouts(device):
        shape = (2, 9, 4, 8) if tokens_first else (2, 4, 9, 8)
        leaves = [torch.ones(shape, device=device, requires_grad=True) for _ in range(3)]
        leaves = [x.transpose(1, 2) if tokens_first else x for x in leaves]
        results = getattr(torch.ops.aten, f"_scaled_dot_product_{name}")(*leaves)
        results += torch.autograd.grad(results[0], leaves, torch.ones_like(results[0]))
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in results]

    assert layouts("cpu") == layouts("meta")


@pytest.mark.gpu
def test_under_inductor(passes):
    torch.compiler.reset()
    leaves = gaussians("cuda", *[(2, 4, 200, 64)] * 3)
    out = torch.compile(flash, fullgraph=True)(*leaves, is_causal=True)
    assert_near_with_gradients(out, exact(*leaves, is_causal=True), leaves)
    assert passes == ["forward", "backward"]


def test_restoring_gives_pytorch_its_kernels_back(device, passes):
    leaves = gaussians(device, *[(2, 4, 70, 64)] * 3)
    attention.restore_flash_attention_impl()
    assert_near(flash(*leaves), exact(*leaves))
    assert passes == []
    attention.activate_flash_attention_impl("tilesieve")
    assert_near(flash(*leaves), exact(*leaves))
    assert passes == ["forward"]


def test_what_the_backward_operator_could_not_follow_is_refused():
    tensors = gaussians("cpu", *[(1, 9, 2, 8)] * 3)
    with pytest.raises(ValueError, match="takes no alibi_slopes"):
        torch.ops.aten._flash_attention_forward(
            *tensors, None, None, 9, 9, 0.0, False, False, alibi_slopes=torch.ones(2)
        )


def test_a_diffusers_transformer(device, passes):
    """No further from float64 than PyTorch's plain attention in the same precision is."""
    diffusers = pytest.importorskip("diffusers")
    from diffusers.models.attention_dispatch import attention_backend

    sizes = {
        "num_layers": 1,
        "num_single_layers": 1,
        "in_channels": 4,
        "axes_dims_rope": (8, 12, 12),
    }
    sizes |= {"attention_head_dim": 32, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(
        **sizes, joint_attention_dim=8, pooled_projection_dim=8
    )
    given = {
        "hidden_states": torch.randn(2, 150, 4),
        "encoder_hidden_states": torch.randn(2, 20, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.randint(9, (150, 3)),
        "txt_ids": torch.zeros(20, 3),
    }

    def results(backend, dtype):
        own = copy.deepcopy(model).to(device, dtype)
        with attention_backend(backend):
            out = own(**{name: x.to(device, dtype) for name, x in given.items()}).sample
        weights = [
            x for name, x in own.named_parameters() if name.endswith(("q.weight", "k.weight"))
        ]
        gradients = torch.autograd.grad(out.square().sum(), weights)
        return out.double(), torch.cat([x.flatten() for x in gradients]).double()

    plain, want = results("_native_math", torch.float16), results("_native_math", torch.float64)
    assert passes == []
    for got, usual, right in zip(results("_native_flash", torch.float16), plain, want, strict=True):
        assert (got - right).norm() < 2 * (usual - right).norm() < 0.05 * right.norm()
    assert passes == ["forward"] * 2 + ["backward"] * 2
