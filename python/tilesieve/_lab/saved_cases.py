"""Attention calls as folders of `.npy` files, written by us or by a user."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilesieve._arrays import Array
from tilesieve._lab import reference
from tilesieve._lab.files import read_bytes, read_json, write_atomically
from tilesieve._lab.trial import Arrays, from_device
from tilesieve._lab.workloads.cases import require_dtype

FORMAT_VERSION = 1
_MANIFEST = "case.json"
_INPUTS = ("q", "k", "v", "indices", "sinks", "d_out")
_RESULTS = ("out", "lse", "d_q", "d_k", "d_v", "d_sinks")


def dtype_of(call: reference.Case) -> str:
    return next(name for name, stored in reference.STORAGE.items() if call.q.dtype == stored)


def save(folder: Path, call: reference.Case) -> None:
    """The inputs, bf16 as the float32 of equal value, and the whole float64 reference."""
    inputs = {name: array for name in _INPUTS if (array := getattr(call, name)) is not None}
    arrays = {n: reference.to_float(a) if a.dtype == np.uint16 else a for n, a in inputs.items()}
    arrays |= reference.expect(call).values
    for name, array in arrays.items():
        data = io.BytesIO()
        np.save(data, array)
        write_atomically(folder / f"{name}.npy", data.getvalue())
    manifest = {"dtype": dtype_of(call), "causal": call.causal, "arrays": list(arrays)}
    write_atomically(folder / _MANIFEST, json.dumps({"version": FORMAT_VERSION} | manifest) + "\n")


def find(folder: Path) -> list[Path]:
    """`folder` if it holds a case, or else those of its subfolders that do."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; expected one with q.npy, k.npy and v.npy")
    if (folder / "q.npy").exists():
        return [folder]
    if folders := sorted(path.parent for path in folder.glob("*/q.npy")):
        return folders
    raise ValueError(f"neither {folder} nor a folder in it holds q.npy, k.npy and v.npy")


@dataclass(frozen=True)
class Loaded:
    call: reference.Case
    expected: Arrays  # the results that the folder holds
    rounded: bool  # whether the inputs lost digits on their way into the dtype


def _read_array(path: Path) -> reference.Array:
    data = read_bytes(path)
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, SyntaxError) as error:
        raise ValueError(f"{path} is not an array as numpy.save writes it ({error})") from None
    wanted, kinds = ("integers", "iu") if path.stem == "indices" else ("floats", "f")
    if array.dtype.kind not in kinds or array.size == 0:
        raise ValueError(f"{path} holds {array.size} values of {array.dtype}; expected {wanted}")
    return np.require(array, array.dtype.newbyteorder("="), "C")


def _read_manifest(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        return {}
    manifest = read_json(path)
    types = {"version": int, "dtype": str, "causal": bool, "arrays": list}
    if not isinstance(manifest, dict) or any(
        not isinstance(value, types.get(key, ())) for key, value in manifest.items()
    ):
        raise ValueError(f'{path}: expected an object such as {{"dtype": "bf16", "causal": true}}')
    if (version := manifest.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"{path}: version is {version}; this tilesieve reads {FORMAT_VERSION}")
    return manifest


def _with_four_axes(array: reference.Array, path: Path) -> reference.Array:
    if not 2 <= array.ndim <= 4:
        raise ValueError(f"{path} has shape {array.shape}; expected [B,S,H,D], [S,H,D] or [S,D]")
    return {2: array[None, :, None], 3: array[None], 4: array}[array.ndim]


def _in_dtype(array: reference.Array, dtype: str, path: Path) -> reference.Array:
    with np.errstate(over="ignore"):
        if dtype == "bf16":
            stored = from_device(Array.from_numpy(array, "bfloat16"))
        else:
            stored = array.astype(reference.STORAGE[dtype])
    if not np.isfinite(reference.to_float(stored)).all():
        raise ValueError(f"{path} holds values that are not finite in {dtype}")
    return stored


def load(folder: Path, dtype: str | None, wide_dtype: str, backward: bool) -> Loaded:
    """Unless a dtype is named, float16 files run as they are and wider ones in `wide_dtype`."""
    manifest = _read_manifest(folder / _MANIFEST)
    paths = {name: folder / f"{name}.npy" for name in _INPUTS + _RESULTS}
    present = manifest.get("arrays", [name for name in paths if paths[name].exists()])
    wanted = {"q", "k", "v"} | {name for name in paths if name in present}
    if not backward:
        wanted = {name for name in wanted if not name.startswith("d_")}
    elif "d_out" not in wanted:
        raise ValueError(f"--backward needs {paths['d_out']}")
    arrays = {name: _read_array(paths[name]) for name in paths if name in wanted}

    by_file = "fp16" if arrays["q"].dtype == np.float16 else wide_dtype
    dtype = require_dtype(dtype or manifest.get("dtype", by_file))
    inputs: dict[str, Any] = {}
    rounded = False
    for name in ("q", "k", "v", "d_out")[: 3 + backward]:
        given = _with_four_axes(arrays[name], paths[name])
        inputs[name] = _in_dtype(given, dtype, paths[name])
        rounded |= not np.array_equal(reference.to_float(inputs[name]), given)
    if "sinks" in arrays:
        inputs["sinks"] = arrays["sinks"].astype(np.float32)
    if "indices" in arrays:
        saturated = arrays["indices"].astype(np.float64).clip(-(2**31), 2**31 - 1)
        inputs["indices"] = np.array(saturated, np.int32, ndmin=4)
        if "causal" not in manifest:
            raise ValueError(
                f'{paths["indices"]} needs {{"causal": true}} or false in {_MANIFEST} beside it'
            )
    try:
        call = reference.Case(**inputs, causal=manifest.get("causal", False))
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None

    expected = {name: arrays[name] for name in _RESULTS if name in arrays}
    for name, array in expected.items():
        shape = call.shapes()[name.removeprefix("d_")]
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(f"{paths[name]} has shape {array.shape}; expected {shape}")
        expected[name] = array.reshape(shape)
    return Loaded(call, expected, rounded)
