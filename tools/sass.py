"""Finds a kernel's main loops in its machine code."""

from __future__ import annotations

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")
BRANCH = re.compile(r"\bBRA\b.*\b0x([0-9a-f]+)$")
NEVER_FALLS_THROUGH = re.compile(r"(BRA 0x[0-9a-f]+|EXIT|BPT\.TRAP.*|RET\b.*)$")
TENSOR_PRODUCT = re.compile(r"\b[A-Z]G?MMA\b")
LOCAL_ACCESS = re.compile(r"\b(LDL|STL)\b")
FMA = re.compile(r"\bFFMA R\d+" + r", R(\d+)(?:\.reuse)?" * 3)

Graph = defaultdict[int, set[int]]


class Instruction(NamedTuple):
    address: int
    text: str


def listings_in(object_file: Path, *options: str) -> list[str]:
    """One for each function and architecture, starting with its symbol."""
    command = ["cuobjdump", "--dump-sass", *options, str(object_file)]
    return subprocess.check_output(command, text=True).split("Function : ")[1:]


def disassemble(object_file: Path, symbol: str) -> list[str]:
    """A listing for each architecture. Their addresses overlap, so they must stay apart."""
    listings = listings_in(object_file, "--function", symbol)
    if not listings:
        raise ValueError(f"{object_file} holds no machine code for {symbol}")
    return listings


def reachable(edges: Graph, starts: Iterable[int], barrier: int | None = None) -> set[int]:
    seen: set[int] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node != barrier and node not in seen:
            seen.add(node)
            pending += edges[node]
    return seen


def loops_of(code: list[Instruction]) -> list[set[int]]:
    """The addresses in each natural loop.

    A backward branch alone makes no loop: ptxas moves slow paths to the end, and they jump back.
    """
    successors: Graph = defaultdict(set)
    predecessors: Graph = defaultdict(set)
    targets = set()
    for index, (address, text) in enumerate(code):
        if branch := BRANCH.search(text):
            targets.add(int(branch[1], 16))
            successors[address].add(int(branch[1], 16))
        if index + 1 < len(code) and not NEVER_FALLS_THROUGH.match(text):
            successors[address].add(code[index + 1].address)
        for successor in successors[address]:
            predecessors[successor].add(address)

    entry = [code[0].address]
    live = reachable(successors, entry)
    loops = []
    for head in targets:
        dominated = live - reachable(successors, entry, barrier=head)
        if latches := predecessors[head] & dominated:
            loops.append({head} | reachable(predecessors, latches, barrier=head))
    return loops


def main_loop_code(listing: str) -> list[Instruction]:
    """The instructions in the innermost loops that issue tensor-core products.

    In a kernel without such products, every innermost loop is a main loop.
    """
    code = [Instruction(int(address, 16), text) for address, text in INSTRUCTION.findall(listing)]
    if not code:
        raise ValueError("the disassembly holds no instruction")
    products = {address for address, text in code if TENSOR_PRODUCT.search(text)}
    loops = [loop for loop in loops_of(code) if loop & products or not products]
    main_loops = [loop for loop in loops if not any(other < loop for other in loops)]
    return [line for line in code if any(line.address in loop for loop in main_loops)]


def main_loop_spills(listing: str) -> list[Instruction]:
    return [line for line in main_loop_code(listing) if LOCAL_ACCESS.search(line.text)]


def reads_one_bank(instruction: Instruction) -> bool:
    """Whether it is an FFMA of three even registers, or of three odd ones."""
    fma = FMA.search(instruction.text)
    return fma is not None and len({int(register) % 2 for register in fma.groups()}) == 1
