"""What a worker does for a session: checks a method on a case, and times it.

Here `tilesieve` may be another build, of which only the public names can be relied on.
"""

from __future__ import annotations

import gc
import importlib.metadata
import importlib.util
import warnings
from functools import cache, partial

import torch
from torch import Tensor

import tilesieve as ts
from tilesieve._lab.bench import steady
from tilesieve._lab.bench.contenders import Contender, indices_of
from tilesieve._lab.bench.entry import Entry, Platform
from tilesieve._lab.bench.methods import BASELINE, OPTIONAL_PEERS
from tilesieve._lab.bench.reference import Reference
from tilesieve._lab.bench.results import FAILED, OK, SKIPPED, WRONG, Measurement
from tilesieve._lab.bench.worker import describe_error
from tilesieve._lab.workloads.cases import Case

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PEERS_PACKAGES = ("flash-attn-3", "flash-attn-4", "nvidia-cudnn-frontend")
_ballast: list[steady.Ballast] = []

# PyTorch says this when a process's first backward pass begins with a matrix product.
warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def find_platform(backend: str) -> Platform:
    from tilesieve._lab import machine  # uses private names; no other build is asked

    peers = tuple(name for name, module in OPTIONAL_PEERS.items() if _is_installed(module))
    software = f"tilesieve {ts.__version__} {backend}; PyTorch {torch.__version__}"
    if not machine.is_on_gpu(backend):
        name = f"{machine.cpu_name()}, {torch.get_num_threads()} threads"
        return Platform(backend, "cpu", name, machine.free_host_bytes(), software, peers)
    software += f"; cuDNN {torch.backends.cudnn.version()}"
    for package in _PEERS_PACKAGES:
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            software += f"; {package} {found.version}"
    free_bytes, _ = torch.cuda.mem_get_info()
    return Platform(backend, "cuda", torch.cuda.get_device_name(), free_bytes, software, peers)


def list_backends() -> list[str]:
    return ts.backends()


@cache
def _inputs(case: Case, device: str) -> dict[str, Tensor]:
    """The same in every worker."""
    generator = torch.Generator(device).manual_seed(0)
    gaussian = partial(torch.randn, generator=generator, dtype=_DTYPES[case.dtype], device=device)
    inputs = {name: gaussian(shape) for name, shape in case.shapes.items()}
    if case.sinks:
        inputs["sinks"] = torch.linspace(0, 6, case.heads, device=device)
    return inputs


@cache
def _reference(case: Case, device: str, backward: bool) -> Reference:
    reference = Reference(case, _inputs(case, device), backward)
    torch.cuda.empty_cache()  # its float64 scores, while other workers need the memory
    return reference


@cache
def _contender(entry: Entry) -> Contender:
    inputs = _inputs(entry.case, entry.platform.device)
    return Contender(entry.method, entry.case, inputs, entry.platform.backend, entry.backward)


def release(after_compiling: bool = False) -> None:
    """Give back the memory of the cases so far. Compiled kernels stay."""
    for kept in (_contender, _reference, _inputs):
        kept.cache_clear()
    if after_compiling:  # a compiler's traces may hold tensors in cycles
        gc.collect()
    torch.cuda.empty_cache()


def check(entry: Entry) -> Measurement:
    """Raises only if a fault has spoilt the device, which takes a new process."""
    device = entry.platform.device
    try:
        error, fault = _reference(entry.case, device, entry.backward).check(_contender(entry))
    except (torch.OutOfMemoryError, MemoryError):
        return Measurement(SKIPPED, note="does not fit in memory")
    except Exception as failure:
        steady.Stamp(device).wait()
        return Measurement(FAILED, note=describe_error(failure))
    finally:
        torch.cuda.empty_cache()
    version = f"tilesieve {ts.__version__}" * (entry.method == BASELINE)
    return Measurement(WRONG if fault else OK, error=error, note=fault or version)


def _call(entry: Entry, which: str) -> steady.Call:
    contender = _contender(entry)
    return contender.forward if which == "forward" else contender.step


def keep_card_busy(busy: bool) -> None:
    if busy and not _ballast:
        _ballast.append(steady.Ballast("cuda"))
    while _ballast and not busy:
        _ballast.pop().end()


def _make_room(device: str) -> None:
    """For the next turn, which may be another process's. Freeing idles the card, so only if due."""
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        if free < total / 4:
            torch.cuda.empty_cache()


def get_ready(entry: Entry) -> None:
    """Plan, load and allocate all that a turn needs."""
    device = entry.platform.device
    _call(entry, "step" if entry.backward else "forward")()
    if device == "cuda":
        steady.matrix_product(device)()
    steady.Stamp(device).wait()
    _make_room(device)


def is_short(entry: Entry, which: str) -> bool:
    return steady.is_short(_call(entry, which), entry.platform.device)


def take_turn(entry: Entry, which: str, between_products: bool) -> float:
    milliseconds = steady.time_steadily(
        _call(entry, which), entry.platform.device, between_products
    )
    _make_room(entry.platform.device)
    return milliseconds


def planning_microseconds(entry: Entry) -> float:
    """What a new mask adds to a forward call, which has one KV head so as not to drown it."""
    case, device = entry.case, entry.platform.device
    build = partial(ts.Mask.from_row_indices, indices_of(case, device), case.pattern.causal)
    q, k, v = (_inputs(case, device)[name][:1] for name in "qkv")
    one_head = q[:, :, : case.heads // case.kv_heads], k[:, :, :1], v[:, :, :1]
    attend = partial(ts.attention, *one_head, backend=entry.platform.backend)
    return steady.time_added(lambda: attend(build()), partial(attend, build()), device) * 1e3
