"""`Mask.tree` and `pack_prefixes`."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilesieve as ts
from oracle import inputs

PARENTS, LENGTHS = [-1, 0, 1, 1, 0, -1, 5], [70, 30, 1, 45, 64, 0, 90]


def expected(parents, lengths, length):
    """By the definition: a row sees the nodes that it reaches by following parents."""
    reaches = torch.eye(len(parents) + 1, dtype=torch.bool)
    reaches[-1] = False  # the node of the tokens past the last
    for node, parent in enumerate(parents):
        reaches[node] |= reaches[parent]
    nodes = torch.repeat_interleave(torch.tensor([*lengths, length - sum(lengths)]))
    return reaches[nodes[:, None], nodes].tril()


@st.composite
def forests(draw):
    parents, path = [], [-1]
    for node in range(draw(st.integers(0, 12))):
        path = path[: draw(st.integers(1, len(path)))]
        parents.append(path[-1])
        path.append(node)
    return parents, [draw(st.integers(0, 5)) for _ in parents]


@settings(max_examples=60)
@given(forests(), st.integers(0, 3))
def test_a_token_sees_its_ancestors(forest, spare):
    length = sum(forest[1]) + spare
    mask = ts.Mask.tree(*forest, length if spare else None)
    assert not mask.has_bitmaps
    assert torch.equal(mask.to_dense()[0, 0], expected(*forest, length))


def test_a_batch_of_trees(device):
    parents, lengths = [PARENTS, [-1, 0, 0, 2, 2, 2, -1]], [LENGTHS, [5, 0, 9, 100, 3, 0, 0]]
    mask = ts.Mask.tree(*(torch.tensor(x, device=device) for x in (parents, lengths)))
    for entry in range(2):
        want = expected(parents[entry], lengths[entry], 300)
        assert torch.equal(mask.to_dense()[entry, 0].cpu(), want)


def test_attention_over_a_tree_is_that_of_its_paths(backend):
    q, k, v = (x[:1] for x in inputs(backend, q_len=300))
    out = ts.attention(q, k, v, ts.Mask.tree(PARENTS, LENGTHS).to(q.device), backend=backend)
    nodes = torch.arange(300).split(LENGTHS)
    for path in ([0, 1, 2], [0, 1, 3], [0, 4], [6]):
        rows = torch.cat([nodes[n] for n in path])
        alone = ts.attention(q[:, rows], k[:, rows], v[:, rows], causal=True, backend=backend)
        torch.testing.assert_close(out[:, rows], alone, rtol=0.02, atol=0.02)


BAD = {
    "its own parent": ([-1, 1], [2, 2], "node 1 has the parent 1"),
    "a later parent": ([1, -1], [2, 2], "node 0 has the parent 1"),
    "breadth first": ([-1, 0, 0, 1], [1, 1, 1, 1], "depth-first.*node 3 has the parent 1"),
    "below -1": ([-1, -2], [2, 2], "node 1 has the parent -2"),
    "a negative length": ([-1, 0], [-1, 2], "at least 0.*node 0 has -1"),
    "too many tokens": ([-1, 0], [3, 2], "at most 4"),
    "wild": ([2**40, -(2**63), 5], [2**62, 2**62, -(2**63)], "node 0"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_trees_are_named(name, device):
    *tree, message = BAD[name]
    tree = [torch.tensor(x, device=device) for x in tree]
    with pytest.raises(ValueError, match=message):
        ts.Mask.tree(*tree, 4).to("cpu")


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="shape of parents"):
        ts.Mask.tree([-1, 0], [4])
    with pytest.raises(TypeError, match="lengths must hold integers"):
        ts.Mask.tree([-1], [4.0])
    with pytest.raises(ValueError, match="node 0 has -3"):
        ts.Mask.tree([-1], [-3])


def test_a_tree_is_built_in_a_compiled_graph():
    q = torch.randn(1, 300, 1, 16)

    def attend(parents, lengths):
        return ts.attention(q, q, q, ts.Mask.tree(parents, lengths, 300))

    tree = torch.tensor(PARENTS), torch.tensor(LENGTHS)
    assert torch.equal(torch.compile(attend, backend="eager", fullgraph=True)(*tree), attend(*tree))


@pytest.mark.gpu
def test_a_replayed_graph_builds_a_new_tree():
    q, k, v = inputs("sm90", q_len=300)
    parents, lengths = (torch.tensor(x, device="cuda") for x in (PARENTS, LENGTHS))
    ts.attention(q, k, v, ts.Mask.tree(parents, lengths, 300))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ts.attention(q, k, v, ts.Mask.tree(parents, lengths, 300))
    lengths.copy_(lengths.flip(0))
    graph.replay()
    assert torch.equal(out, ts.attention(q, k, v, ts.Mask.tree(parents, lengths)))


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(-1, 1), max_size=6), max_size=7))
def test_each_prefix_is_stored_once(sequences):
    packed = ts.pack_prefixes(sequences)
    prefixes = {tuple(s[: n + 1]) for s in sequences for n in range(len(s))}
    assert packed.tokens.shape == packed.position_ids.shape == (1, len(prefixes))
    visible = packed.mask.to_dense()[0, 0]
    for sequence, indices in zip(sequences, packed.indices, strict=True):
        assert packed.tokens[0, indices].tolist() == sequence
        assert packed.position_ids[0, indices].tolist() == list(range(len(sequence)))
        for position, row in enumerate(indices):
            assert torch.equal(visible[row].nonzero()[:, 0], indices[: position + 1])


def test_results_are_of_the_kind_of_the_sequences(device):
    rows = [[7, 8, 9], [7, 8, 1]]
    packed = ts.pack_prefixes(torch.tensor(rows, dtype=torch.int32, device=device))
    assert packed.mask.device == packed.tokens.device == packed.indices[1].device
    assert (packed.tokens.device.type, packed.tokens.dtype) == (device, torch.int64)
    arrays = pickle.loads(pickle.dumps(ts.pack_prefixes(np.array(rows, np.uint16))))
    assert isinstance(arrays.tokens, np.ndarray)
    assert torch.equal(arrays.to(device).tokens, packed.tokens)


def test_bad_sequences_are_named():
    with pytest.raises(ValueError, match=r"sequences\[0\] must have one axis"):
        ts.pack_prefixes([1, 2, 3])
    with pytest.raises(TypeError, match=r"sequences\[1\] must hold integers"):
        ts.pack_prefixes([[1], [1.5]])
