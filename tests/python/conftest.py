import functools

import pytest
import torch
from hypothesis import HealthCheck, settings

import tilesieve as ts

pytest.register_assert_rewrite(
    "drop_in_support", "fp8_support", "oracle", "serving_support", "transformers_support"
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    return "sm90" in ts.backends() and torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has an empty tuning cache of its own, and never the user's."""
    path = tmp_path_factory.mktemp("tuning") / "cache" / "gemm.json"
    monkeypatch.setenv("TILESIEVE_CACHE", str(path))
    return path


GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm80")]


@pytest.fixture(params=["cpu", "sim", "sim80", *GPU_BACKENDS])
def backend(request, monkeypatch):
    """sim80 is the simulator on the source of sm80."""
    monkeypatch.setenv("TILESIEVE_SIM_KERNELS", "sm80" if request.param == "sim80" else "sm90")
    return "sim" if request.param == "sim80" else request.param


@pytest.fixture(params=["cpu", *GPU_BACKENDS])
def fast_backend(request):
    """For cases too large to simulate."""
    return request.param


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def masks_used(monkeypatch):
    """The mask of each call that the Transformers integration makes."""
    from tilesieve.integrations.transformers import _attention as module

    masks, attention = [], module.attention

    def spy(q, k, v, mask, **options):
        masks.append(mask)
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(module, "attention", spy)
    return masks
