"""What a session and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass

from tilesieve._lab.workloads.cases import Case


@dataclass(frozen=True)
class Platform:
    backend: str
    device: str  # as PyTorch spells it
    name: str
    free_bytes: int
    software: str
    optional_peers: tuple[str, ...]  # those that are installed


@dataclass(frozen=True)
class Entry:
    """One method on one case."""

    method: str
    case: Case
    platform: Platform
    backward: bool
