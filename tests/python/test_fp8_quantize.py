import copy

import pytest
import torch

import tilesieve as ts
from fp8_support import (
    E4M3,
    E5M2,
    amid_nans,
    assert_near,
    bits,
    dequantized,
    operand,
    product,
)
from oracle import device_of

SCALINGS = ["tensor", "row", "group", "block"]


def expected_scale(x, scaling, dtype):
    magnitudes = x.cpu().float().abs().nan_to_num(0, 0, 0)
    if scaling == "tensor":
        largest = magnitudes.max()
    else:
        window = {"row": (1, x.shape[-1]), "group": (1, 128), "block": (128, 128)}[scaling]
        matrices = magnitudes.reshape(-1, *x.shape[-2:])
        largest = torch.nn.functional.max_pool2d(matrices, window, ceil_mode=True)
        largest = largest.reshape(*x.shape[:-2], *largest.shape[-2:])
    return torch.where(largest == 0, 1, (largest.double() / torch.finfo(dtype).max).float())


def expected_values(x, scale, dtype):
    largest = torch.finfo(dtype).max
    divisors = dequantized(torch.ones(x.shape), scale).float()
    return (x.cpu().float() / divisors).clamp(-largest, largest).to(dtype)


def check(x, scaling, backend, dtype=E4M3):
    values, scale = ts.fp8.quantize(x, scaling, dtype, backend=backend)
    assert torch.equal(scale.cpu(), expected_scale(x, scaling, dtype))
    assert (values.dtype, values.shape) == (dtype, x.shape)
    assert bits(values) == bits(expected_values(x, scale, dtype))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(
    ("shape", "x_dtype", "dtype"),
    [
        ((130, 264), torch.bfloat16, E4M3),
        ((2, 3, 129), torch.float16, E5M2),
        ((3, 17000), torch.float32, E4M3),
        ((1, 1), torch.bfloat16, E5M2),
    ],
    ids=str,
)
def test_the_bits_are_those_of_a_rounded_division(backend, scaling, shape, x_dtype, dtype):
    x = torch.randn(shape) * torch.randn(shape).mul(2).exp()
    check(amid_nans(x.to(x_dtype), backend), scaling, backend, dtype)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_many_regions(fast_backend, scaling):
    check(amid_nans(torch.randn(700, 4096).bfloat16(), fast_backend), scaling, fast_backend)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_strides(backend, scaling):
    x = torch.randn(3, 2, 8, 272).bfloat16().to(device_of(backend))
    for view in (x[0, 0].T, x[..., 1:], x[..., :136], x.permute(2, 1, 0, 3)[::2]):
        check(view, scaling, backend)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_zeros_get_a_scale_of_one(backend, scaling):
    x = torch.randn(130, 136)
    x[:128] = 0
    for case in (x, torch.zeros(4, 8)):
        check(case.to(device_of(backend)), scaling, backend)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.37, 1e-25])
def test_every_bf16_number_with_a_given_scale(backend, dtype, scale):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(64, 1024)
    values, used = ts.fp8.quantize(
        x.to(device_of(backend)), dtype=dtype, scale=scale, backend=backend
    )
    assert used.item() == pytest.approx(scale)
    assert torch.equal(values.float().isnan().cpu(), x.isnan())
    numbers = ~x.isnan()
    assert bits(values.cpu()[numbers]) == bits(expected_values(x, used, dtype)[numbers])


@pytest.mark.parametrize("scaling", SCALINGS)
def test_given_scales_are_used_and_returned(backend, scaling):
    x = torch.randn(130, 136).to(device_of(backend))
    _, scale = operand(x.shape, scaling, backend)
    values, returned = ts.fp8.quantize(x, scaling, scale=scale, backend=backend)
    assert returned is scale
    assert bits(values) == bits(expected_values(x, scale, E4M3))


def test_extremes_do_not_spoil_a_scale(backend):
    x = torch.tensor([[torch.inf, 448, -7], [torch.nan, 224, 1], [1e-44, 0, 0], [3e38, 1, -3e38]])
    values, scale = ts.fp8.quantize(x.to(device_of(backend)), backend=backend)
    assert scale.flatten().tolist() == pytest.approx([1, 0.5, 2**-126, 3e38 / 448], rel=1e-7, abs=0)
    expected = torch.tensor([[448, 448, -7], [torch.nan, 448, 2], [0, 0, 0], [448, 0, -448]])
    torch.testing.assert_close(values.float().cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0, 3, 8)], ids=str)
def test_empty(backend, scaling, shape):
    x = torch.empty(shape, device=device_of(backend))
    values, scale = ts.fp8.quantize(x, scaling, backend=backend)
    assert values.shape == shape
    assert (scale == 1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scaling": "column"}, ValueError, "scaling must be one of 'tensor'"),
        ({"dtype": "bf16"}, ValueError, "dtype must be one of 'e4m3', 'e5m2'"),
        ({"x": torch.ones(4, 8).int()}, TypeError, "x must be float32"),
        ({"x": torch.ones(8)}, ValueError, "x must have at least 2 axes"),
        ({"scale": torch.ones(8)}, ValueError, r"accepted shapes are: one value.*\[4, 1\]"),
        ({"scale": 0.0}, ValueError, "scale must be finite and not 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ts.fp8.quantize(**{"x": torch.ones(4, 8), **change})


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("shape", [(272,), (2, 5, 272)], ids=str)
def test_linear_follows_the_float_layer(fast_backend, scaling, shape):
    linear = torch.nn.Linear(272, 136).to(device_of(fast_backend), torch.bfloat16)
    x = torch.randn(shape).to(linear.weight)
    y = ts.fp8.Linear.from_float(linear, scaling=scaling)(x)
    assert y.dtype == torch.bfloat16
    assert_near(y, linear(x).detach().cpu().double(), 0.05)


@pytest.mark.parametrize("accumulate", ["precise", "fast"])
@pytest.mark.parametrize("rows", [(0, 0), (0, slice(0, 8, 2)), (slice(2), slice(2)), (0, slice(9))])
def test_linear_has_the_bits_of_quantizing_first(fast_backend, accumulate, rows):
    """On sm90, the product's kernel quantizes up to four evenly spaced rows itself."""
    linear = torch.nn.Linear(1552, 136).to(device_of(fast_backend), torch.bfloat16)
    layer = ts.fp8.Linear.from_float(linear, accumulate=accumulate)
    x = torch.randn(2, 9, 1552).to(linear.weight)[rows]
    values, scale = ts.fp8.quantize(x.reshape(-1, 1552))
    expected = ts.fp8.matmul(
        values, layer.weight, scale, layer.weight_scale, bias=layer.bias, accumulate=accumulate
    )
    assert bits(layer(x)) == bits(expected)


def test_linear_from_a_checkpoint_uses_its_input_scale():
    weight, scale = operand((24, 64), "tensor", "cpu")
    bias, x = torch.randn(24), torch.randn(5, 64)
    layer = ts.fp8.Linear.from_quantized(weight, scale, input_scale=0.002, bias=bias)
    saturated = expected_values(x, torch.tensor(0.002), E4M3)
    assert_near(layer(x), product(saturated, weight, 0.002, scale, bias))


def test_linear_keeps_its_weight_and_scales_through_casts_and_copies():
    layer = ts.fp8.Linear.from_float(torch.nn.Linear(32, 16))
    before = copy.deepcopy(layer.state_dict())
    torch.nn.Sequential(layer).to(torch.bfloat16).half()
    assert layer.bias.dtype == torch.float16
    for name in ("weight", "weight_scale"):
        assert getattr(layer, name).dtype == before[name].dtype
        assert bits(getattr(layer, name)) == bits(before[name])
    assert layer.to("meta").weight.is_meta


def test_linear_refuses_bad_scales():
    layer = ts.fp8.Linear.from_float(torch.nn.Linear(32, 16))
    with pytest.raises(ValueError, match=r"weight_scale has shape \[3\]; for weight of shape"):
        ts.fp8.Linear.from_quantized(layer.weight, torch.ones(3))


def test_torch_compile_keeps_one_graph(fast_backend):
    layer = ts.fp8.Linear.from_float(torch.nn.Linear(256, 16).to(device_of(fast_backend)))

    def block(x):
        xq, scale = ts.fp8.quantize(x, scale=0.01)
        return layer(x) + ts.fp8.gated_matmul(xq, layer.weight, layer.weight, scale, 0.5, 0.25)

    x = torch.randn(3, 256, device=device_of(fast_backend))
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
