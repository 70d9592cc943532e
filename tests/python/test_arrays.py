"""Arrays that are not PyTorch's, and life without PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tilesieve as ts
from oracle import FP32, inputs
from tilesieve import _devices, _native
from tilesieve._arrays import Array


def read_only(values):
    values.flags.writeable = False
    return values


def unaligned(values):
    return np.frombuffer(b"x" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


@pytest.mark.parametrize(
    "variant",
    [
        np.asarray,
        read_only,
        unaligned,
        np.asfortranarray,
        lambda x: x[:, ::-1].copy()[:, ::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
    ],
)
@pytest.mark.parametrize(("backend", "dtype"), [("cpu", FP32), ("sim", torch.float16)], ids=str)
def test_numpy_in_numpy_out(variant, backend, dtype):
    tensors, ids = inputs("cpu", q_len=40, dtype=dtype), np.arange(40, dtype=np.uint16) // 15
    options = {"mask": ts.Mask.documents(ids), "return_lse": True, "backend": backend}
    results = ts.attention(*(variant(x.numpy()) for x in tensors), **options)
    for result, expected in zip(results, ts.attention(*tensors, **options), strict=True):
        assert isinstance(result, np.ndarray)
        assert result.flags.writeable
        np.testing.assert_array_equal(result, expected.numpy(), strict=True)
    assert isinstance(options["mask"].to_dense(), np.ndarray)


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, tensor):
        self.__dlpack_device__ = tensor.__dlpack_device__
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


def test_any_dlpack_array(fast_backend):
    tensors = inputs(fast_backend)
    out = ts.attention(*map(Foreign, tensors), causal=True)
    assert torch.equal(torch.from_dlpack(out), ts.attention(*tensors, causal=True))


def test_gradients_need_tensors_throughout():
    q, k, v = inputs("cpu", dtype=FP32)
    with pytest.raises(TypeError, match="must all be PyTorch tensors"):
        ts.attention(q.requires_grad_(), k.numpy(), v)


def test_bfloat16_without_a_framework(device):
    values = torch.randn(3, 1, 50, 2, 64)
    out = ts.attention(*(Array.from_numpy(x.numpy(), "bfloat16", device) for x in values))
    expected = ts.attention(*values.bfloat16().to(device))
    np.testing.assert_array_equal(out.numpy(), expected.float().cpu().numpy())


@pytest.mark.gpu
def test_the_gpu_timer():
    assert _devices.gpu_seconds("cuda", lambda: torch.cuda._sleep(20_000_000)) > 0.005


def test_the_package_needs_no_torch():
    program = """
import sys
sys.modules["torch"] = None
import numpy as np, tilesieve as ts
q = np.ones((1, 3, 1, 4), np.float32)
mask = ts.Mask.band(3, 3, -1)
print(ts.attention(q, q, q, mask)[0, :, 0, 0].tolist(), mask.to_dense().sum())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[0.0, 1.0, 1.0] 3\n", done.stderr


def test_versions_and_back_ends():
    assert ts.__version__ == _native.library().version()
    assert ts.backends()[-2:] == ["cpu", "sim"]


def test_a_missing_library_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("TILESIEVE_LIBRARY_DIR", str(tmp_path))
    with pytest.raises(ImportError, match="TILESIEVE_LIBRARY_DIR"):
        _native.library_path("tilesieve_python")
