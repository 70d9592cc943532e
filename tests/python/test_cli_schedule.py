"""The pipeline model, and `tilesieve schedule`."""

import json
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilesieve._lab.schedule import UNIT_OF, UNITS, Pipeline, predict
from tilesieve.cli import main

COSTS = ["--qk", "10", "--softmax", "12", "--pv", "10", "--rescale", "2"]


def test_overlap_hides_the_vector_unit(capsys):
    assert main(["schedule", *COSTS, "--tiles", "100", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    serial, overlapped = result["depths"][:2]
    assert serial["total"] == 100 * 34 - 2
    assert (serial["score_buffers"], overlapped["score_buffers"]) == (1, 2)
    assert overlapped["per_tile"] == pytest.approx(20, rel=0.01)
    assert result["best_depth"] == result["depth"] == 1


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.fixed_dictionaries({stage: st.integers(0, 20) for stage in UNIT_OF}),
    st.integers(1, 6),
    st.integers(0, 4),
    st.integers(1, 3),
    st.integers(0, 5),
)
def test_every_schedule_is_feasible(costs, tiles, depth, warpgroups, latency):
    slots = predict(Pipeline(costs, tiles, depth, warpgroups, latency)).slots
    at = {(slot.warpgroup, slot.stage, slot.tile): slot for slot in slots}
    assert len(at) == len(slots) == warpgroups * (4 * tiles - 1)
    for unit in UNITS:
        spans = sorted((slot.start, slot.end) for slot in slots if UNIT_OF[slot.stage] == unit)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
    for group in range(warpgroups):
        for tile in range(tiles):
            chains = [[("qk", tile), ("softmax", tile), ("pv", tile)]]
            chains += [[("pv", tile - 1), ("rescale", tile), ("pv", tile)]] * (tile > 0)
            for earlier, later in (pair for chain in chains for pair in pairwise(chain)):
                assert at[(group, *earlier)].end + latency <= at[(group, *later)].start


def test_text_and_picture(tmp_path, capsys):
    assert main(["schedule", *COSTS, "--tiles", "3", "-o", str(tmp_path / "s.svg")]) == 0
    matrix = capsys.readouterr().out.splitlines()[1]
    assert "".join(filter(str.isalnum, matrix)) == "matrixQ0Q1P0Q2P1P2"
    assert ElementTree.parse(tmp_path / "s.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("cost", ["-1", "nan", "inf"])
def test_a_bad_cost(capsys, cost):
    assert main(["schedule", *COSTS, "--pv", cost]) == 2
    assert "--pv is" in capsys.readouterr().err
