"""The values of `precision`, and the errors that 8-bit ones may make on unit Gaussian inputs."""

from __future__ import annotations

RELATIVE_L2_LIMITS = {"int8": 0.015, "int8_fp8": 0.04}
LSE_LIMIT = 0.05
NAMES = ("native", *RELATIVE_L2_LIMITS)


def require_name(name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"--precision is {name!r}; expected one of {', '.join(NAMES)}")
    return name


def relative_l2_limit(precision: str, rows: int) -> float:
    """The limits bound a mean, from which a sample of few rows strays."""
    return RELATIVE_L2_LIMITS[precision] * (1 + 0.5 / float(max(rows, 1) ** 0.5))
