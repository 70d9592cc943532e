"""Checks the contenders of a case, then times them in turns."""

from __future__ import annotations

import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

import tilesieve as ts
from tilesieve._lab import machine
from tilesieve._lab.bench.contenders import Contender, indices_of
from tilesieve._lab.bench.reference import Reference
from tilesieve._lab.bench.results import FAILED, OK, SKIPPED, WRONG, Measurement
from tilesieve._lab.bench.session import Method, Platform
from tilesieve._lab.bench.suites import OPTIONAL_PEERS, OURS
from tilesieve._lab.bench.worker import describe_error
from tilesieve._lab.workloads.cases import Case

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MILLISECONDS_A_CONTENDER = 100
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 60
_HEAD_START_CYCLES = 2_000_000


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def find_platform(backend: str) -> Platform:
    peers = tuple(name for name, module in OPTIONAL_PEERS.items() if _is_installed(module))
    software = f"tilesieve {ts.__version__} {backend}; PyTorch {torch.__version__}"
    if not machine.is_on_gpu(backend):
        name = f"{machine.cpu_name()}, {torch.get_num_threads()} threads"
        return Platform(backend, "cpu", name, machine.free_host_bytes(), software, peers)
    software += f"; cuDNN {torch.backends.cudnn.version()}"
    free_bytes, _ = torch.cuda.mem_get_info()
    return Platform(backend, "cuda", torch.cuda.get_device_name(), free_bytes, software, peers)


@lru_cache(maxsize=1)
def _gaussians(
    shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype, device: str
) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]


def _inputs(case: Case, device: str) -> dict[str, Tensor]:
    tensors = _gaussians(tuple(case.shapes.values()), _DTYPES[case.dtype], device)
    inputs = dict(zip(case.shapes, tensors, strict=True))
    if case.sinks:
        inputs["sinks"] = torch.linspace(0, 6, case.heads, device=device)
    return inputs


def _wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


class _Stamp:
    """A moment in the device's work. Taking one never waits."""

    def __init__(self, device: str) -> None:
        self._seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device == "cuda" else None
        if self._event:
            self._event.record()

    def milliseconds_since(self, earlier: _Stamp) -> float:
        if self._event and earlier._event:
            self._event.synchronize()
            return float(earlier._event.elapsed_time(self._event))
        return (self._seconds - earlier._seconds) * 1e3


def _take_turn(contender: Contender, device: str) -> Callable[[], tuple[float, float]]:
    """Enqueue one step, and return what reads its forward and backward milliseconds."""
    start = _Stamp(device)
    out = contender.forward()
    middle = _Stamp(device)
    if contender.d_out is not None:
        contender.backward(out, contender.d_out)
    end = _Stamp(device)
    return lambda: (middle.milliseconds_since(start), end.milliseconds_since(middle))


def _time_in_turns(contenders: dict[str, Contender], method: Method) -> dict[str, np.ndarray]:
    """[rounds, 2] milliseconds for each. The order rotates, so all meet the same clock speeds."""
    device, names = method.platform.device, list(contenders)
    warm_up = [_take_turn(contender, device) for contender in contenders.values()]
    round_ms = sum(sum(read()) for read in warm_up)
    rounds = method.rounds
    if rounds is None:
        affordable = _MILLISECONDS_A_CONTENDER * len(names) / round_ms
        wanted = min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
        rounds = math.ceil(wanted / len(names)) * len(names)
    if device == "cuda":  # lets the host get ahead, so that launching stays out of the times
        torch.cuda._sleep(_HEAD_START_CYCLES)
    turns: dict[str, list[Callable[[], tuple[float, float]]]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            turns[name].append(_take_turn(contenders[name], device))
    return {name: np.array([read() for read in reads]) for name, reads in turns.items()}


def _planning_microseconds(case: Case, inputs: dict[str, Tensor], backend: str) -> float:
    """GPU time to build a mask and plan its forward pass: `copy_` renews a mask's plans."""
    indices, causal = indices_of(case, "cuda"), case.pattern.causal
    mask = ts.Mask.from_row_indices(indices, causal)
    q, k, v = (inputs[name][:1, :, :1] for name in "qkv")
    ts.attention(q, k, v, mask, backend=backend)
    times = []
    for _ in range(9):
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start = _Stamp("cuda")
        mask.copy_(ts.Mask.from_row_indices(indices, causal))
        times.append(_Stamp("cuda").milliseconds_since(start))
    return float(np.median(times)) * 1e3


def _failure(error: Exception, device: str) -> Measurement:
    _wait(device)  # raises if the fault has spoilt the device for the others too
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Measurement(SKIPPED, note="does not fit in memory")
    return Measurement(FAILED, note=describe_error(error))


def run_once(case: Case, name: str, method: Method) -> None:
    """Compile a contender, or learn that it crashes."""
    device = method.platform.device
    inputs = _inputs(case, device)
    _take_turn(Contender(name, case, inputs, method.platform.backend, method.backward), device)
    _wait(device)


def measure_case(case: Case, names: Sequence[str], method: Method) -> dict[str, Measurement]:
    device, backend = method.platform.device, method.platform.backend
    try:
        inputs = _inputs(case, device)
        reference = Reference(case, inputs, method.backward)
    except torch.OutOfMemoryError as error:
        return dict.fromkeys(names, _failure(error, device))

    measured, contenders, errors = {}, {}, {}
    for name in names:
        try:
            contender = Contender(name, case, inputs, backend, method.backward)
            errors[name], fault = reference.check(contender)
        except Exception as error:
            measured[name] = _failure(error, device)
            continue
        if fault:
            measured[name] = Measurement(WRONG, error=errors[name], note=fault)
        else:
            contenders[name] = contender
    if not contenders:
        return measured

    for name, times in _time_in_turns(contenders, method).items():
        forward_ms, backward_ms = (float(f"{time:.5g}") for time in np.median(times, axis=0))
        low, median, high = np.percentile(times.sum(axis=1), [25, 50, 75])
        plan_us, note = None, ""
        if name == OURS and device == "cuda" and case.pattern.indices is not None:
            try:
                plan_us = _planning_microseconds(case, inputs, backend)
            except Exception as error:
                note = f"planning was not timed: {_failure(error, device).note}"
        measured[name] = Measurement(
            OK,
            forward_ms,
            backward_ms if method.backward else None,
            spread=float((high - low) / median),
            plan_us=plan_us,
            error=errors[name],
            note=note,
        )
    return measured
