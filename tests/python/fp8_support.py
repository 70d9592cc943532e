"""Operands and a float64 reference for the FP8 tests."""

import math

import torch

from oracle import device_of
from tilesieve.fp8._products import Call
from tilesieve.fp8._quantize import scale_shape

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


def amid_nans(values, backend):
    """`values` at its exact size, with NaN on either side."""
    size = values.numel() * values.element_size()
    memory = torch.full((size + 512,), 255, dtype=torch.uint8, device=device_of(backend))
    return memory[256 : 256 + size].view(values.dtype).view(values.shape).copy_(values)


def operand(shape, scaling, backend, dtype=E4M3):
    """Gaussian values, and scales under which a product's elements are near 1."""
    scale = (torch.rand(scale_shape(shape, scaling)) + 0.5) / (8 * max(shape[-1], 1) ** 0.25)
    return amid_nans((8 * torch.randn(shape)).to(dtype), backend), amid_nans(scale, backend)


def dequantized(values, scale):
    values = values.cpu().double()
    scale = torch.as_tensor(scale).cpu().double()
    for axis in (-2, -1) if scale.dim() >= 2 else ():
        if scale.shape[axis] not in (1, values.shape[axis]) or values.shape[axis] == 0:
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return values * scale


def product(a, b, scale_a, scale_b, bias=None, activation=None):
    y = dequantized(a, scale_a) @ dequantized(b, scale_b).mT
    return ACTIVATIONS[activation](y if bias is None else y + bias.cpu().double())


def assert_near(got, expected, tolerance=1e-3):
    """By relative L2 error, and no single element far off."""
    assert got.shape == expected.shape
    error = got.cpu().double() - expected
    assert error.norm() <= tolerance * expected.norm()
    if expected.numel():
        typical = expected.norm() / math.sqrt(expected.numel())
        assert (error.abs() <= 10 * tolerance * (typical + expected.abs())).all()


def bits(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def explain(a, b, scale_a, scale_b, out_dtype="bfloat16", **fields):
    call = Call(a, b, None, scale_a, scale_b)._replace(**fields)
    return call.explain(call.empty_output(out_dtype))
