"""What each mask shows, and what can be done with one."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mask_cases
import tilesieve as ts
from mask_cases import MASKS
from tilesieve import Mask


def assert_shows(mask, rule, q_len):
    dense = mask.to_dense(q_len)
    assert dense.shape == (mask.batch, mask.heads, q_len, mask.kv_len)
    assert (dense.dtype, dense.device) == (torch.bool, mask.device)
    i, j = (torch.arange(n, device=dense.device) for n in (q_len, mask.kv_len))
    assert torch.equal(dense, rule(i[:, None], j).expand(dense.shape))


def picture(mask):
    return ["".join(".x"[seen] for seen in row) for row in mask.to_dense()[0, 0].tolist()]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("length", [0, 1, 33, 1100])
def test_constructors(device, name, length):
    assert_shows(*MASKS[name](2, length, device), length)


@pytest.mark.parametrize("mean", [2, 1500, 10**9])
def test_short_and_long_documents(device, mean):
    assert_shows(*mask_cases.documents(1, 4100, device, causal=False, mean=mean), 4100)


def test_pictures():
    ids = [7, 7, 7, 7, 3]
    assert picture(Mask.documents(ids)) == ["x....", "xx...", "xxx..", "xxxx.", "....x"]
    assert picture(Mask.shared_prefix(ids, [0, 1, 2, 2, 0]))[2:] == ["x.x..", "x.xx.", "....x"]
    assert picture(Mask.prefix_lm(ids, [1, 1, 0, 1, 0]))[:3] == ["xx...", "xx...", "xxx.."]
    assert picture(Mask.blockwise([0, 1, 2])) == ["x..", ".x.", "xxx"]
    assert picture(Mask.from_position_ids([4, 5, 5, 7], False)) == ["xx..", "xx..", "..x.", "...x"]
    assert picture(Mask.global_window(4, 1, 0)) == ["xxxx", "xx..", "x.x.", "x..x"]
    assert picture(Mask.band(2, 5, 1)) == ["xx...", "xxx.."]


extremes = st.sampled_from([-(2**63), -(2**31), -1, 2**26, 2**31 - 1, 2**32 + 1, 2**63 - 1])


@settings(max_examples=60)
@given(data=st.data(), form=st.sampled_from(mask_cases.ROW_INDEX_FORMS), q_len=st.integers(0, 9))
def test_any_row_index_is_legal(device, data, form, q_len):
    causal, n = form
    bounds = st.lists(st.integers(0, 9) | extremes, min_size=n, max_size=n)
    indices = torch.tensor([[data.draw(st.lists(bounds, min_size=1, max_size=6))]], device=device)
    rule = mask_cases.row_indices_rule(indices, causal, q_len)
    assert_shows(Mask.from_row_indices(indices, causal), rule, q_len)


@pytest.mark.parametrize("offset", [-(2**70), -2, 3, 2**63 - 1])
def test_a_band_at_any_offset(device, offset):
    mask = Mask.band(4, 9, offset, device=device)
    assert_shows(mask, lambda i, j: j - i <= max(-99, min(offset, 99)), 4)


def test_a_band_at_an_offset_in_memory(device):
    mask = Mask.band(4, 9, torch.tensor(3, device=device), (1, None))
    assert_shows(mask, lambda i, j: j >= i + 2, 4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_integers_of_any_width_and_stride(device, dtype):
    numbers = mask_cases.run_numbers(3, 200, device, 20)
    mask = Mask.documents(numbers.to(dtype).T.contiguous().T, False)
    assert_shows(mask, lambda i, j: mask_cases.same(numbers, i, j), 200)


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_padding_by_zeros_and_ones(device, dtype):
    keep = torch.tensor([[1, 0, -0.0, 1]], device=device).to(dtype)
    assert Mask.padding(keep).to_dense(1).flatten().tolist() == [True, False, False, True]


def test_eviction_for_each_head(device):
    evicted_at = torch.randint(0, 50, (2, 3, 40), device=device)
    assert_shows(
        Mask.eviction(evicted_at), lambda i, j: (j <= i) & (i < evicted_at[:, :, None]), 40
    )


def test_intersections_broadcast(device):
    a, in_a = mask_cases.row_indices(1, 30, 40, device, causal=True, n=1, heads=2)
    b, in_b = mask_cases.row_indices(3, 30, 40, device, causal=False, n=2, heads=6)
    for mask in (a & b, b & a):
        assert (mask.batch, mask.heads, mask.q_len) == (3, 6, None)
        assert_shows(mask, lambda i, j: in_a(i, j).repeat_interleave(3, 1) & in_b(i, j), 30)
    assert (a & Mask.band(30, 40, 0, device=device)).q_len == 30


def test_attributes(device):
    mask = Mask.documents(torch.zeros(3, 10, dtype=torch.int32, device=device))
    assert (mask.batch, mask.heads, mask.q_len, mask.kv_len) == (3, 1, 10, 10)
    assert torch.empty(0, device=mask.device).device == mask.device
    assert mask.device.type == device
    assert "kv_len=10" in repr(mask)
    assert mask.to(device) is mask
    assert Mask.padding([[1, 0]]).q_len is None


def test_a_mask_is_a_snapshot(device):
    ids = torch.tensor([[0, 0, 1]], device=device)
    mask = Mask.documents(ids)
    ids.zero_()
    assert picture(mask) == ["x..", "xx.", "..x"]


def test_copy_overwrites_in_place(device):
    mask, _ = mask_cases.documents(2, 100, device)
    other, rule = mask_cases.shared_prefix(2, 100, device)
    assert mask.copy_(other) is mask
    other.copy_(mask_cases.documents(2, 100, device)[0])
    assert_shows(mask, rule, 100)


@pytest.mark.gpu
def test_moving_between_devices():
    mask, rule = mask_cases.prefix_lm(2, 100, "cpu")
    on_gpu = mask.to("cuda")
    assert torch.equal(on_gpu.to_dense().cpu(), mask.to_dense())
    assert_shows(on_gpu.to(torch.device("cpu")), rule, 100)
    with pytest.raises(ValueError, match=r"mask\.to"):
        pickle.dumps(on_gpu)
    with pytest.raises(ValueError, match=r"cpu.*cuda:0.*mask\.to"):
        mask & on_gpu


@pytest.mark.parametrize("name", MASKS)
def test_cpu_masks_pickle(name):
    mask, rule = MASKS[name](2, 70, "cpu")
    for twin in (pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)):
        assert repr(twin) == repr(mask)
        assert_shows(twin, rule, 70)


def test_the_stored_form_is_stable():
    header = b"TSMK" + np.array([3, 1, 1, -1, 1, 0, 1, 0, 0], "<i4").tobytes()
    rows = np.array([0, 0, 2**26, 2**26], "<i4").tobytes()
    checksum = 0xCBF29CE484222325
    for byte in header + rows:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    stored = pickle.dumps(Mask.padding([[1]]))
    assert header + rows + checksum.to_bytes(8, "little") in stored
    assert b"tilesieve._" not in stored


def stored_by_the_first_release(name):
    return (Path(__file__).parent / "data" / f"mask_{name}.pickle").read_bytes()


def test_pickles_of_the_first_release_open():
    intervals = pickle.loads(stored_by_the_first_release("intervals_v1"))
    assert torch.equal(intervals.to_dense(), Mask.documents([0, 0, 0, 1, 1]).to_dense())
    bitmaps, i = pickle.loads(stored_by_the_first_release("bitmaps_v2")), torch.arange(70)
    assert torch.equal(bitmaps.to_dense()[0, 0], (i[:, None] - i) % 3 == 0)


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (0, 0, "not a stored mask"),
        (1, 4, "version 4"),
        (5, 9, "damaged"),
        (6, 2, "damaged"),
        (9, -4, "damaged"),
    ],
)
def test_a_damaged_pickle_without_a_checksum(word, value, message):
    stored = bytearray(stored_by_the_first_release("intervals_v1"))
    start = stored.index(b"TSMK") + 4 * word
    stored[start : start + 4] = value.to_bytes(4, "little", signed=True)
    with pytest.raises(ValueError, match=message):
        pickle.loads(stored)


@pytest.mark.parametrize("bitmaps", [False, True])
def test_any_flipped_bit_or_cut_is_refused(bitmaps):
    mask = Mask.from_dense(torch.arange(7)[:, None] % 2 == 0) if bitmaps else Mask.blockwise([0, 1])
    assert mask.has_bitmaps == bitmaps
    stored, _ = mask.__getstate__()
    number = int.from_bytes(stored, "little")
    flips = [(number ^ 1 << bit).to_bytes(len(stored), "little") for bit in range(8 * len(stored))]
    sampled = flips[:400] + flips[400::61]
    for damaged in sampled + [stored[:-cut] for cut in (1, 8, 16, len(stored) - 33)]:
        with pytest.raises(ValueError, match="stored mask"):
            Mask.__new__(Mask).__setstate__((damaged, False))


def ints(*shape):
    return torch.zeros((), dtype=torch.int32).expand(shape)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ts.Mask(), TypeError, "constructors"),
        (lambda: Mask.from_row_indices(ints(1, 1, 8, 4), True), ValueError, r"1 or 2.*8, 4\]"),
        (lambda: Mask.from_row_indices(ints(1, 1, 8, 1), False), ValueError, "2 or 4"),
        (lambda: Mask.from_row_indices(ints(8, 1), True), ValueError, r"indices.*\[8, 1\]"),
        (lambda: Mask.from_row_indices(ints(1, 1, 8, 1).float(), True), TypeError, "float32"),
        (lambda: Mask.from_row_indices(ints(1, 1, 8, 1), "no"), TypeError, "causal"),
        (lambda: Mask.documents(ints(1, 2**24 + 1)), ValueError, r"ids's length.*2\^24"),
        (lambda: Mask.documents(ints(2**30, 2**20)), ValueError, "too large"),
        (lambda: Mask.documents(ints(1, 1, 4)), ValueError, r"ids must have shape"),
        (lambda: Mask.documents([[0, 1], [0]]), ValueError, "rows of ids"),
        (lambda: Mask.documents(["a", "b"]), TypeError, "ids"),
        (lambda: Mask.documents([2**70]), TypeError, "ids"),
        (lambda: Mask.documents(None), TypeError, "ids.*NoneType"),
        (lambda: Mask.shared_prefix(ints(2, 8), ints(2, 9)), ValueError, r"part.*8\].*9\]"),
        (lambda: Mask.prefix_lm(ints(2, 8), ints(1, 8)), ValueError, "is_prefix"),
        (lambda: Mask.from_cu_seqlens([0, 5, 3], 8), ValueError, "entry 2 is 3, after 5"),
        (lambda: Mask.from_cu_seqlens([4, 4], 8), ValueError, "could be lengths"),
        (lambda: Mask.from_cu_seqlens([0, 9], 8), ValueError, "at most 8"),
        (lambda: Mask.from_cu_seqlens([], 8), ValueError, r"sequences \+ 1"),
        (lambda: Mask.from_cu_seqlens([0, 8], 8.0), TypeError, "length"),
        (lambda: Mask.from_cu_seqlens([0, 8], 8, cu_seqlens_k=[0, 4, 8]), ValueError, "seqlens_k"),
        (lambda: Mask.padding([[0.0, -np.inf]]), ValueError, "additive"),
        (lambda: Mask.band(-1, 4, 0), ValueError, "q_len.*-1"),
        (lambda: Mask.band(4, 4, 0.5), TypeError, "q_offset"),
        (lambda: Mask.band(4, 4, ints(2, 2)), ValueError, "q_offset"),
        (lambda: Mask.band(4, 4, 0, (-1, 0)), ValueError, "None"),
        (lambda: Mask.band(4, 4, 0, device="tpu"), ValueError, "'tpu'"),
        (lambda: Mask.band(4, 4, 0, device="cuda:99"), ValueError, "cuda:99"),
        (lambda: Mask.global_window(8, -1, 2), ValueError, "global_tokens"),
        (lambda: Mask.padding([[1]]).to_dense(), ValueError, "needs q_len"),
        (lambda: Mask.documents([1]).to_dense(2), ValueError, "1 rows.*2"),
        (lambda: Mask.documents([1]) & Mask.documents([1, 2]), ValueError, "lengths"),
        (lambda: Mask.documents(ints(2, 4)) & Mask.documents(ints(3, 4)), ValueError, "batches"),
        (lambda: Mask.documents([1]) & True, TypeError, "unsupported operand"),
        (lambda: Mask.documents([1]).copy_(Mask.documents([1, 2])), ValueError, "same shape"),
        (lambda: Mask.documents([1]).copy_(Mask.documents([1], False)), ValueError, "not causal"),
        (lambda: Mask.documents([1]).copy_(ints(1)), TypeError, "Mask"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
