"""The benchmark masks against their definitions, and their pair counts."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.packings import built_in_packing, short_document_lengths


def owners(lengths):
    return np.repeat(np.arange(len(lengths)), lengths)


def definitions(packing):
    """Each mask but the random one as a boolean matrix, from its description in words."""
    n = packing.total
    i, j = np.ogrid[:n, :n]
    document, short = owners(packing.lengths), owners(short_document_lengths(n))
    position = np.concatenate([np.arange(length) for length in packing.lengths])
    answer = []  # 0 in the question
    for number, length in enumerate(packing.lengths):
        count = 2 + number % 5
        each = length // (count + 1)
        answer.extend(owners([length - count * each, *[each] * count]))
    answer = np.array(answer)
    past, together, window = j <= i, document[i] == document[j], max(n // 16, 1)
    in_prefix = position < np.array(packing.prefixes)[document]
    return {
        "full": np.ones((n, n), bool),
        "causal": past,
        "sliding_window": past & (j > i - window),
        "causal_document": past & together,
        "document": together,
        "share_question": past & together & ((answer[j] == 0) | (answer[j] == answer[i])),
        "global_sliding_window": (np.minimum(i, j) < 16) | (abs(i - j) <= window),
        "causal_blockwise": past & (together | (document[i] == document[-1])),
        "prefix_lm_document": together & (past | in_prefix[j]),
        "prefix_lm_causal": past | (j < n // 2),
        "qk_sparse": past & ~(together & np.array(packing.dropped)[document[j]]),
        "short_documents": past & (short[i] == short[j]),
    }


@pytest.mark.parametrize("length", [1, 2, 7, 129, 1000])
@pytest.mark.parametrize("number", [0, 2, 4])
def test_masks_match_their_definitions(length, number):
    packing = built_in_packing(length, number)
    for name, expected in definitions(packing).items():
        pattern = masks.pattern_of(name, packing)
        assert np.array_equal(pattern.visible(np.arange(length)), expected), name
        assert pattern.visible_pairs() == expected.sum(), name


def test_eviction_takes_half_of_the_keys_in_the_second_half():
    evicted_at = masks.pattern_of("random_eviction", built_in_packing(1000)).columns[0]
    assert (evicted_at < 1000).sum() == 500
    assert (evicted_at >= np.maximum(500, np.arange(1000) + 1)).all()


def test_the_suite_has_not_changed():
    """Figures from different versions are comparable only while the indices stay the same."""
    hasher = hashlib.sha256()
    for length in (8192, 32768, 131072):
        for name in masks.SPARSE:
            hasher.update(masks.pattern_of(name, built_in_packing(length)).indices.tobytes())
    assert hasher.hexdigest()[:16] == "0fc40be24fc628be"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.integers(1, 24),
    st.integers(1, 24),
    st.sampled_from([(True, 0), (True, 1), (True, 2), (False, 0), (False, 2), (False, 4)]),
    st.integers(0, 2**32),
)
def test_counts_are_exact_for_any_indices(q_len, kv_len, form, seed):
    causal, columns = form
    indices = np.random.default_rng(seed).integers(-4, 30, (kv_len, columns), np.int32)
    pattern = masks.Pattern(q_len, kv_len, causal, indices if columns else None)
    visible = pattern.visible(np.arange(q_len))
    tiles = np.pad(visible, [(0, -q_len % 4), (0, -kv_len % 4)])
    expected = tiles.reshape(len(tiles) // 4, 4, -1, 4).sum(axis=(1, 3))
    assert np.array_equal(pattern.pairs_by_tile(4), expected)
    assert pattern.visible_pairs() == visible.sum()
