"""What running a case of the ground truth gives."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilesieve._lab import reference
from tilesieve._lab.reference import Verdict


@dataclass(frozen=True)
class Run:
    hashes: dict[str, str]  # of `inputs`, and of each result
    check: Callable[[], list[Verdict]]  # against the float64 reference, which takes longer


def digest(*arrays: reference.Array | None) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        if array is not None:
            hasher.update(np.ascontiguousarray(array).tobytes())
    return hasher.hexdigest()[:16]
