"""Checks and times the methods of one of the feature suite's cases."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial

import torch

from tilesieve._lab.bench import steady
from tilesieve._lab.bench.feature_calls import Call
from tilesieve._lab.bench.features import OUR_METHODS, Feature
from tilesieve._lab.bench.measure import keep_card_busy
from tilesieve._lab.bench.methods import OURS
from tilesieve._lab.bench.results import FAILED, OK, REFUSED, WRONG
from tilesieve._lab.bench.stopwatch import medians_in_turns
from tilesieve._lab.bench.worker import describe_error
from tilesieve._lab.workloads.cases import BACKWARD_COST


@dataclass
class Row:
    case: str
    method: str
    timed: str  # forward or step
    status: str = OK
    milliseconds: float | None = None
    tflops: float | None = None
    speed: float | None = None  # of ours: the fastest other method's time over this one
    plan_us: float | None = None
    error: float | None = None
    note: str = ""


def _checked(feature: Feature, method: str, backend: str, device: str) -> tuple[Row, Call | None]:
    row = Row(feature.name, method, "")
    try:
        with warnings.catch_warnings():  # PyTorch explains each back end that it turns down
            warnings.simplefilter("ignore")
            call = Call(method, feature.methods[method], backend, device)
            row.error, row.note = call.check(backward="step" in feature.passes)
    except (RuntimeError, TypeError, ValueError) as failure:
        row.status, row.note = FAILED if method in OUR_METHODS else REFUSED, describe_error(failure)
        return row, None
    return (replace(row, status=WRONG), None) if row.note else (row, call)


def _milliseconds(calls: dict[str, steady.Call], device: str, rounds: int) -> dict[str, float]:
    short = OURS in calls and steady.is_short(calls[OURS], device)
    watches = {name: partial(steady.time_steadily, calls[name], device, short) for name in calls}
    return medians_in_turns(watches, rounds)


def measure(feature: Feature, backend: str, device: str, rounds: int) -> list[Row]:
    """A row for each pass and method."""
    torch.manual_seed(0)
    keep_card_busy(device == "cuda")
    try:
        checked = {name: _checked(feature, name, backend, device) for name in feature.methods}
    finally:
        keep_card_busy(False)
    calls = {method: call for method, (_, call) in checked.items() if call}
    all_rows: list[Row] = []
    for timed in feature.passes:
        rows = {method: replace(row, timed=timed) for method, (row, _) in checked.items()}
        loops = {method: getattr(call, timed) for method, call in calls.items()}
        times = _milliseconds(loops, device, rounds)
        cost = 1 if timed == "forward" else 1 + BACKWARD_COST
        for method, time in times.items():
            rows[method].milliseconds = time
            rows[method].tflops = cost * calls[method].forward_operations() / time / 1e9
        if (ours := times.pop(OURS, None)) and times:
            rows[OURS].speed = min(times.values()) / ours
        if ours and timed == "forward" and feature.methods[OURS].block:
            call = calls[OURS]
            added = steady.time_added(call.forward_with_new_mask, call.forward, device)
            rows[OURS].plan_us = added * 1e3
        all_rows += rows.values()
    return all_rows
