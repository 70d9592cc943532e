"""A trace as a file: our own, which can be read back, and Perfetto's."""

from __future__ import annotations

import json
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from tilesieve._lab.files import read_json, write_atomically
from tilesieve._lab.traces import tensor_cores
from tilesieve._lab.traces.trace import KINDS, Lane, Span, Trace

FORMAT = "tilesieve trace"
FORMAT_VERSION = 1

_ABOUT = {"kernel": str, "problem": str, "device": str, "block": int}
_TIMES = ("seconds", "traced_seconds")
_MOST_CYCLES = 2**40
_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def write(path: Path, trace: Trace) -> None:
    numbers = {stage: number for number, stage in enumerate(trace.kinds)}
    about = {"format": FORMAT, "version": FORMAT_VERSION}
    about |= {key: getattr(trace, key) for key in (*_ABOUT, *_TIMES)}
    about["product_cycles"] = dict(trace.product_cycles)
    about["stages"] = [{"name": name, "kind": kind} for name, kind in trace.kinds.items()]
    lanes = (
        {
            "role": lane.role,
            "warp": lane.warp,
            "truncated": lane.truncated,
            "start": lane.spans[0].start,
            "stages": [numbers[span.stage] for span in lane.spans],
            "cycles": [span.cycles for span in lane.spans],
        }
        for lane in trace.lanes
    )
    head = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in about.items())
    body = ",\n".join(f"  {_compact(lane)}" for lane in lanes)
    write_atomically(path, f'{{\n{head} "lanes": [\n{body}\n ]\n}}\n')


def _field(entry: object, key: str, expected: type, where: str = "") -> Any:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not expected:
        raise ValueError(f"`{where}{key}` must be {_TYPE_NAMES[expected]}")
    if isinstance(value, str) and not value.isprintable():
        raise ValueError(f"`{where}{key}` holds a character that cannot be printed")
    return value


def _counts(values: list[Any], limit: int, where: str) -> list[int]:
    for value in values:
        if type(value) is not int or not 0 <= value < limit:
            raise ValueError(f"`{where}` holds {value!r:.40}; expected 0 to {limit - 1}")
    return values


def _seconds(content: dict[str, Any], key: str) -> float:
    value = content.get(key)
    if not isinstance(value, int | float) or not 0 < value <= _MOST_CYCLES:
        raise ValueError(f"`{key}` must be a positive number")
    return float(value)


def _kinds(stages: list[Any]) -> dict[str, str]:
    kinds = {}
    for number, stage in enumerate(stages):
        name, kind = (_field(stage, key, str, f"stages[{number}].") for key in ("name", "kind"))
        if kind not in KINDS or not name or name in kinds:
            raise ValueError(f"`stages[{number}]` needs a name of its own, and a kind of {KINDS}")
        kinds[name] = kind
    return kinds


def _lane(entry: object, names: list[str], where: str) -> Lane:
    stages = _counts(_field(entry, "stages", list, where), len(names), f"{where}stages")
    cycles = _counts(_field(entry, "cycles", list, where), _MOST_CYCLES, f"{where}cycles")
    (start,) = _counts([_field(entry, "start", int, where)], _MOST_CYCLES, f"{where}start")
    if len(stages) != len(cycles) or not stages:
        raise ValueError(f"`{where}stages` has {len(stages)} entries, and `cycles` {len(cycles)}")
    times = pairwise(accumulate(cycles, initial=start))
    return Lane(
        _field(entry, "role", str, where),
        _field(entry, "warp", int, where),
        [Span(names[stage], *ends) for stage, ends in zip(stages, times, strict=True)],
        _field(entry, "truncated", bool, where),
    )


def _trace(content: object) -> Trace:
    if isinstance(content, dict) and "traceEvents" in content:
        raise ValueError("this is a file for Perfetto; name the one that `trace -o` saved")
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("this is no trace that `tilesieve trace -o` saved")
    if (version := _field(content, "version", int)) != FORMAT_VERSION:
        raise ValueError(f"the trace has version {version}; this tilesieve reads {FORMAT_VERSION}")
    kinds = _kinds(_field(content, "stages", list))
    lanes = [
        _lane(entry, list(kinds), f"lanes[{number}].")
        for number, entry in enumerate(_field(content, "lanes", list))
    ]
    if len({lane.warp for lane in lanes}) < len(lanes):
        raise ValueError("two lanes have the same `warp`")
    products = content.get("product_cycles", {})
    if not isinstance(products, dict):
        raise ValueError("`product_cycles` must give each product's cycles by name")
    _counts(list(products.values()), _MOST_CYCLES, "product_cycles")
    trace = Trace(
        **{key: _field(content, key, expected) for key, expected in _ABOUT.items()},
        seconds=_seconds(content, "seconds"),
        traced_seconds=_seconds(content, "traced_seconds"),
        kinds=kinds,
        lanes=lanes,
        product_cycles=products,
    )
    return trace if products else tensor_cores.counted(trace, from_first_release=True)


def read(path: Path) -> Trace:
    content = read_json(path)
    try:
        return _trace(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def write_for_perfetto(path: Path, trace: Trace) -> None:
    """The Trace Event format, with a cycle as a nanosecond. Its times are in microseconds."""

    def naming(what: str, thread: int, name: str) -> dict[str, object]:
        return {"ph": "M", "name": what, "pid": 1, "tid": thread, "args": {"name": name}}

    events = [naming("process_name", 0, f"{trace.title} (1 ns is 1 cycle)")]
    for thread, lane in enumerate(trace.lanes, 2):  # thread 1 would be taken for the main one
        events.append(naming("thread_name", thread, trace.name_of(lane)))
        events += [
            {"ph": "X", "name": span.stage, "cat": trace.kinds[span.stage], "pid": 1}
            | {"tid": thread, "ts": span.start / 1000, "dur": span.cycles / 1000}
            for span in lane.spans
        ]
    body = ",\n".join(map(_compact, events))
    write_atomically(path, f'{{"displayTimeUnit":"ns","traceEvents":[\n{body}\n]}}\n')
