"""Each peer is given the benchmark's mask, in its own form."""

import importlib.util

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tilesieve._lab.bench import measure
from tilesieve._lab.bench.entry import Entry
from tilesieve._lab.bench.methods import OPTIONAL_PEERS, can_express
from tilesieve._lab.bench.peers import common, cudnn_flex, flex
from tilesieve._lab.workloads import irregular, masks
from tilesieve._lab.workloads.cases import Case

LENGTH = 700
CASES = [Case(name, LENGTH, LENGTH) for name in masks.NAMES]
CASES.append(Case("sliding_window", LENGTH, LENGTH, window=128))


def visible(case):
    return torch.from_numpy(case.pattern.visible(np.arange(case.q_len)))


@pytest.mark.parametrize("name", [*masks.NAMES, *irregular.RULES])
def test_flexattention_gets_the_block_mask_that_pytorch_would_make(name):
    case = Case(name, 1500, 1500)
    ours = flex.block_mask(case, "cpu")
    theirs = create_block_mask(ours.mask_mod, None, None, 1500, 1500, "cpu")
    for mine, expected in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        if isinstance(mine, torch.Tensor):
            torch.testing.assert_close(mine, expected, check_stride=True)
        else:
            assert mine == expected


def test_closed_forms_are_the_masks():
    tokens = torch.arange(LENGTH)
    cases = [case for case in CASES if case.closed_form]
    assert len(cases) == 5
    for case in cases:
        assert case.closed_form(tokens[:, None], tokens).equal(visible(case)), case.mask


@pytest.mark.parametrize("peer", ["cuflex", "cuflex-varlen"])
def test_cudnn_gets_each_rows_intervals(peer, monkeypatch):
    monkeypatch.setattr(cudnn_flex, "_PAIRS_AT_ONCE", 300 * LENGTH)
    for case in (case for case in CASES if can_express(peer, case)):
        varlen = peer == "cuflex-varlen"
        ends = cudnn_flex.endpoints(case, "cpu", varlen)
        assert len(ends) in (1, 3, 5)
        assert (ends.diff(dim=0) >= 0).all()
        keys = torch.arange(LENGTH)
        if varlen:
            starts = common.offsets_of(case, "cpu")[:-1]
            keys = keys - starts.repeat_interleave(torch.tensor(case.document_lengths))[:, None]
        ends_passed = (ends[..., None] <= keys).sum(0)
        assert ((ends_passed % 2 == 0) & (keys >= 0)).equal(visible(case)), case.mask


@pytest.mark.parametrize("by_keys", [False, True])
def test_block_lists_of_oblong_blocks(by_keys):
    case = Case("prefix_lm_causal", LENGTH, LENGTH)
    padded = torch.nn.functional.pad(visible(case), (0, 4, 0, 68))
    pairs = padded.view(6, 128, 11, 64).sum((1, 3))
    pairs = pairs.T if by_keys else pairs
    lists = [each[0, 0] for each in common.block_lists(case, "cpu", 128, 64, by_keys)]
    whole = pairs == 128 * 64
    for counts, indices, expected in ((*lists[:2], (pairs > 0) & ~whole), (*lists[2:], whole)):
        listed = [row[:count].tolist() for row, count in zip(indices, counts, strict=True)]
        assert listed == [row.nonzero().flatten().tolist() for row in expected]


@pytest.mark.gpu
@pytest.mark.parametrize("peer", ["cuflex", "cuflex-varlen", "fa4"])
def test_the_real_peers_agree_with_the_reference(peer):
    if importlib.util.find_spec(OPTIONAL_PEERS[peer].split(".")[0]) is None:
        pytest.skip(f"{OPTIONAL_PEERS[peer]} is not installed")
    case = Case("share_question", 2048, 2048, batch=2, heads=4, kv_heads=2)
    measured = measure.check(Entry(peer, case, measure.find_platform("sm90"), backward=True))
    assert measured.status == "ok", measured.note
