"""Each framework's arrays go in and come back as its own. One that is not installed is skipped.

This file needs no PyTorch: `pytest --noconftest` runs it in any framework's environment.
"""

import numpy as np
import pytest

import tilesieve as ts


def from_jax(values, dtype):
    return pytest.importorskip("jax.numpy").asarray(values, dtype)


def from_paddle(values, dtype):
    return pytest.importorskip("paddle").to_tensor(values).astype(dtype)


def from_cupy(values, dtype):
    if dtype in ("float32", "bfloat16"):
        pytest.skip("CuPy has no bf16, and a GPU takes no fp32")
    return pytest.importorskip("cupy").asarray(values, dtype)


def from_numpy(values, dtype):
    return values.astype(
        pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    )


def to_numpy(array):
    floats = array.astype("float32")
    return floats.get() if type(array).__module__.startswith("cupy") else np.asarray(floats)


def by_definition(q, k, v, visible):
    scores = np.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    weights = np.where(visible, np.exp(scores), 0)
    sums = weights.sum(-1, keepdims=True)
    return np.einsum("bhij,bjhd->bihd", weights / sums, v), np.log(sums[..., 0])


every_framework = pytest.mark.parametrize(
    "convert", [from_numpy, from_jax, from_paddle, pytest.param(from_cupy, marks=pytest.mark.gpu)]
)


@every_framework
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3), ("bfloat16", 2e-2)]
)
def test_attention_returns_the_callers_kind(convert, dtype, tolerance):
    values, ids = np.random.default_rng(0).normal(size=(3, 2, 50, 2, 64)), np.arange(50) // 20
    q, k, v = (convert(x, dtype) for x in values)
    out, lse = ts.attention(q, k, v, ts.Mask.documents(convert(ids, "int32")), return_lse=True)
    assert (type(out), type(lse), out.dtype) == (type(q), type(q), q.dtype)
    expected = by_definition(*map(to_numpy, (q, k, v)), np.tril(ids[:, None] == ids))
    np.testing.assert_allclose(to_numpy(out), expected[0], atol=tolerance)
    np.testing.assert_allclose(to_numpy(lse), expected[1], atol=1e-3)

    packed = ts.attention_varlen(
        q[0], k[0], v[0], convert(np.r_[0:50:20, 50], "int32"), causal=True
    )
    assert type(packed) is type(q)
    np.testing.assert_allclose(to_numpy(packed), expected[0][0], atol=tolerance)


@every_framework
def test_empty_arrays(convert):
    q = convert(np.zeros((2, 0, 2, 64)), "float16")
    assert tuple(ts.attention(q, q, q).shape) == (2, 0, 2, 64)


def test_jax_transformations_are_refused():
    jax, q = pytest.importorskip("jax"), from_jax(np.ones((1, 4, 1, 8)), "float32")
    for transform in (jax.jit, jax.grad):
        with pytest.raises(TypeError, match="q is being traced by JAX"):
            transform(lambda x: ts.attention(x, x, x).sum())(q)


def test_paddle_gradients_are_refused():
    paddle, q = pytest.importorskip("paddle"), from_paddle(np.ones((1, 4, 1, 8)), "float32")
    q.stop_gradient = False
    with pytest.raises(TypeError, match="q needs a gradient"):
        ts.attention(q, q, q)
    with paddle.no_grad():
        np.testing.assert_array_equal(ts.attention(q, q, q).numpy(), q.numpy())
