"""Includes and imports point one way. docs/architecture.md draws the layers."""

import ast
import functools
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# A part may include its own files, and those of any part in an earlier layer.
CPP_LAYERS = [
    {"tilesieve"},
    {"core"},
    {"hw"},
    {"mask"},
    {"attention", "gemm"},
    {"tune"},
    {"lab"},
    {"bindings"},
]
PYTHON_LAYERS = ["the API", "_lab", "cli", "__main__"]


def included_by(path, root):
    for name in re.findall(r'#include "(.+)"', path.read_text()):
        beside = path.parent / name
        yield str(beside.resolve().relative_to(root)) if beside.exists() else name


@functools.cache
def includes():
    """What each C++ file includes, all named from the top of their tree."""
    return {
        str(path.relative_to(root)): list(included_by(path, root))
        for root in (ROOT / "include", ROOT / "src")
        for path in root.rglob("*")
        if path.suffix in (".cpp", ".hpp", ".cu", ".cuh", ".h")
    }


def imported_by(node, modules):
    """Imports inside functions count; those for type checkers alone do not."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        for alias in node.names:
            inner = f"{node.module}.{alias.name}"
            yield inner if inner in modules else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child, modules)


@functools.cache
def imports():
    modules = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path
        for path in (ROOT / "python").rglob("*.py")
    }
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}
    return {
        name: sorted(set(imported_by(ast.parse(path.read_text()), modules)) & modules.keys())
        for name, path in modules.items()
    }


def edges(graph):
    return [(user, used) for user, all_used in graph.items() for used in all_used]


def cycle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return " -> ".join(reversed(error.args[1]))
    return None


def between_sibling_folders(graph):
    """A folder's own files are common to its subfolders, and may also dispatch to them."""
    folders = defaultdict(set)
    for user, used in edges(graph):
        ours, theirs = user.split("/")[:-1], used.split("/")[:-1]
        differing = (
            i for i, pair in enumerate(zip(ours, theirs, strict=False)) if len({*pair}) > 1
        )
        if (depth := next(differing, None)) is not None:
            folders["/".join(ours[: depth + 1])].add("/".join(theirs[: depth + 1]))
    return folders


def test_a_cycle_is_found():
    graph = {"a/x/1": ["a/y/deep/2"], "a/y/3": ["a/x/4", "a/5"], "a/5": ["a/x/1"]}
    assert cycle_in(graph) is None
    assert cycle_in(between_sibling_folders(graph)) in ("a/x -> a/y -> a/x", "a/y -> a/x -> a/y")


def test_includes_point_to_lower_layers():
    layer = {part: number for number, parts in enumerate(CPP_LAYERS) for part in parts}
    for user, used in edges(includes()):
        ours, theirs = user.split("/")[0], used.split("/")[0]
        assert ours == theirs or layer.get(theirs, -1) < layer[ours], (user, used)


def test_imports_point_to_lower_layers():
    def layer(module):
        return max(i for i, part in enumerate(PYTHON_LAYERS) if not i or part in module.split("."))

    assert [edge for edge in edges(imports()) if layer(edge[1]) > layer(edge[0])] == []


def test_no_folders_include_each_other():
    assert cycle_in(between_sibling_folders(includes())) is None


@pytest.mark.parametrize("graph", [includes, imports])
def test_no_files_form_a_cycle(graph):
    assert len(edges(graph())) > 100
    assert cycle_in(graph()) is None
