"""Masks of any pattern: what they show, what can be done with them, and attention under them."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mask_cases
import oracle
import tilesieve as ts
from oracle import check, device_of, inputs
from tilesieve import Mask

seeds = st.integers(0, 2**31)
lengths = st.sampled_from([2, 63, 64, 65, 128]) | st.integers(2, 300)


def patchwork(shape, device="cpu", side=64):
    """Squares that are empty, whole or speckled."""
    *outer, rows, keys = shape
    density = torch.tensor([0, 0, 0.4, 1, 1])[
        torch.randint(5, (*outer, -(-rows // side), -(-keys // side)))
    ]
    density = density.repeat_interleave(side, -2).repeat_interleave(side, -1)
    return (torch.rand(shape) < density[..., :rows, :keys]).to(device)


def rule_of(dense):
    return lambda i, j: dense[:, :, i, j]


def most_hidden_runs(dense):
    hidden = torch.nn.functional.pad(~dense, (0, 0, 1, 0))
    return int((hidden[:, :, 1:] & ~hidden[:, :, :-1]).sum(2).max())


def assert_shows(mask, dense):
    assert (mask.batch, mask.heads, mask.kv_len) == (*dense.shape[:2], dense.shape[3])
    assert mask.device == dense.device
    assert torch.equal(mask.to_dense(dense.shape[2]), dense)


@settings(max_examples=40)
@given(seed=seeds, rows=lengths, keys=lengths, side=st.sampled_from([7, 64, 100]))
def test_from_dense_shows_its_input(device, seed, rows, keys, side):
    torch.manual_seed(seed)
    dense = patchwork((1 + seed % 2, 1 + seed % 3, keys, rows), device, side).transpose(2, 3)
    mask = Mask.from_dense(dense)
    assert_shows(mask, dense)
    assert mask.has_bitmaps == (most_hidden_runs(dense) > 2)


@pytest.mark.parametrize("name", mask_cases.MASKS)
def test_a_pattern_that_fits_intervals_becomes_intervals(device, name):
    dense = mask_cases.MASKS[name](2, 200, device)[0].to_dense(200)
    mask = Mask.from_dense(dense)
    assert_shows(mask, dense)
    assert mask.has_bitmaps == (most_hidden_runs(dense) > 2)


def test_other_forms_of_dense(device):
    dense = patchwork((1, 1, 70, 90), device, 9)
    assert_shows(Mask.from_dense(dense[0, 0].int()), dense)
    assert_shows(Mask.from_dense(dense.expand(2, 3, -1, -1)), dense.expand(2, 3, -1, -1))
    assert_shows(Mask.from_dense(dense.tolist()), dense.cpu())
    assert np.array_equal(Mask.from_dense(dense.cpu().numpy()).to_dense(), dense.cpu().numpy())


def test_one_row_stands_for_any_number(device):
    row = torch.rand(2, 3, 1, 50, device=device) < 0.5
    mask = Mask.from_dense(row)
    assert mask.q_len is None
    assert_shows(mask, row.expand(-1, -1, 7, -1))


@pytest.mark.parametrize("shape", [(0, 1, 5, 5), (1, 0, 5, 5), (1, 1, 0, 5), (2, 1, 5, 0)], ids=str)
def test_empty_patterns(device, shape):
    dense = torch.ones(shape, dtype=torch.bool, device=device)
    masks = [
        Mask.from_dense(dense),
        Mask.from_blocks(dense, *shape[2:], 1),
        Mask.from_function(lambda *_: True, *shape, device),
    ]
    two_runs = torch.zeros(1, shape[1], shape[3], 4, dtype=torch.int32, device=device)
    for mask in [*masks, masks[0] & Mask.from_row_indices(two_runs, False)]:
        assert_shows(mask, dense)


sides = st.sampled_from([1, 3, 32, 48, 64, 128, 200, 2**40])


@settings(max_examples=40)
@given(seed=seeds, rows=lengths, keys=lengths, block=st.tuples(sides, sides))
def test_from_blocks(device, seed, rows, keys, block):
    torch.manual_seed(seed)
    keep = torch.randint(-1, 2, (2, 2, -(-rows // block[0]), -(-keys // block[1]))).to(device)
    i, j = (torch.arange(n, device=device) for n in (rows, keys))
    dense = keep[:, :, i[:, None] // block[0], j // block[1]] != 0
    assert_shows(Mask.from_blocks(keep, rows, keys, block), dense)


@pytest.mark.parametrize(
    "shape", [(3, 5, 300, 400), (1, 2, 1100, 1000), (1, 1, 70, 17000)], ids=str
)
def test_from_function_goes_piece_by_piece(device, shape):
    offsets = torch.randint(9, shape[:2], device=device)
    pieces = []

    def visible(b, h, i, j):
        pieces.append(b.shape)
        return (i + 2 * j + offsets[b, h]) % 5 < 2

    mask = Mask.from_function(visible, *shape, device=device)
    assert set(pieces) == {()}
    assert device == "cuda" or len(pieces) >= np.prod(shape) / 2**20 > 1
    whole = torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")
    assert_shows(mask, visible(*whole))


def test_a_function_may_ignore_axes_and_may_raise(device):
    mask = Mask.from_function(lambda b, h, i, j: j % 2 == 0, None, None, 3, 4, device)
    assert mask.to_dense().tolist() == [[[[True, False, True, False]] * 3]]
    with pytest.raises(ZeroDivisionError):
        Mask.from_function(lambda *_: 1 // 0, 1, 1, 3, 4, device)


def test_a_regular_pattern_takes_few_bitmaps():
    dilated = Mask.from_function(lambda b, h, i, j: (i - j) % 2 == 0, 1, 1, 2048, 2048)
    assert dilated.has_bitmaps
    assert len(pickle.dumps(dilated)) < 4 * 32 * 32 + 3 * 512 + 200


def any_mask(name, batch, length, device):
    if name == "patchwork":
        return Mask.from_dense(patchwork((batch, 2, length, length), device, 50))
    return mask_cases.MASKS[name](batch, length, device)[0]


names = st.sampled_from(["patchwork", "patchwork", *mask_cases.MASKS])


@settings(max_examples=120)
@given(seed=seeds, length=lengths, chosen=st.lists(names, min_size=2, max_size=3))
def test_any_masks_intersect(device, seed, length, chosen):
    torch.manual_seed(seed)
    mask, *others = (any_mask(n, 1 + (seed >> i) % 2, length, device) for i, n in enumerate(chosen))
    dense = mask.to_dense(length)
    for other in others:
        mask, dense = mask & other, dense & other.to_dense(length)
    assert_shows(mask, dense)


bounds = st.integers(-5, 260) | st.sampled_from([64, 128, 2**24, 2**31 - 1])


@settings(max_examples=40)
@given(data=st.data(), causal=st.booleans())
def test_an_intersection_may_fit_any_number_of_rows(device, data, causal):
    def drawn(n, causal):
        keys = st.lists(st.lists(bounds, min_size=n, max_size=n), min_size=3, max_size=3)
        return Mask.from_row_indices(torch.tensor([[data.draw(keys)]], device=device), causal)

    a, b, c = drawn(4, False), drawn(4, False), drawn(2, causal)
    mask = a & b & c
    assert mask.q_len is None
    for rows in (2, 100, 500):
        assert_shows(mask, a.to_dense(rows) & b.to_dense(rows) & c.to_dense(rows))


def test_long_interval_masks_intersect_without_cells():
    length = 2**22  # as cells, too large to hold
    keep = torch.arange(length) % 3 > 0
    assert not (Mask.global_window(length, 4, 100) & Mask.padding(keep)).has_bitmaps


def test_copy_takes_any_pattern_of_the_shape(device):
    shape = (1, 1, 200, 130)
    mask = Mask.from_dense(patchwork(shape, device, 5))
    q, k, v = inputs("sm90" if device == "cuda" else "cpu", 1, 200, 130, heads=1)
    for dense in (patchwork(shape, device, 9), torch.ones(shape, device=device).tril() > 0):
        ts.attention(q, k, v, mask)
        other = Mask.from_dense(dense)
        assert_shows(mask.copy_(other), dense)
        torch.testing.assert_close(ts.attention(q, k, v, mask), ts.attention(q, k, v, other))
    with pytest.raises(ValueError, match=r"one run.*bitmaps"):
        other.copy_(mask)


def many_cells(device):
    """A mask with one bitmap, and a pattern of its shape with more than that has room for."""
    few = torch.eye(64, dtype=torch.bool).repeat(70, 70)
    many = torch.randint(2, (1, 1, *few.shape), dtype=torch.bool)
    return Mask.from_dense(few.to(device)), many.to(device)


def test_copy_makes_room(device):
    mask, many = many_cells(device)
    assert_shows(mask.copy_(Mask.from_dense(many)), many)


@pytest.mark.gpu
def test_a_graph_sees_new_bitmaps():
    mask, many = many_cells("cuda")
    q, k, v = inputs("sm90", 1, mask.q_len, heads=1)
    ts.attention(q, k, v, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ts.attention(q, k, v, mask)
        with pytest.raises(ValueError, match="cannot be captured"):
            Mask.from_dense(many)
    other = Mask.from_dense(patchwork(many.shape, "cuda", 128))
    mask.copy_(other)
    graph.replay()
    assert torch.equal(out, ts.attention(q, k, v, other))
    with pytest.raises(ValueError, match="has room for"):
        mask.copy_(Mask.from_dense(many))


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(64, 64), (128, 192)], ids=str)
def test_a_graph_builds_its_blocks(block):
    length = 700
    i = torch.arange(length, device="cuda")
    keep = torch.ones(1, 2, -(-length // block[0]), -(-length // block[1]), device="cuda").bool()
    q, k, v = inputs("sm90", 1, length, heads=2)

    def step():
        return ts.attention(q, k, v, Mask.from_blocks(keep, length, length, block))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for density in (0.3, 0.7):
        keep.copy_(torch.rand(keep.shape) < density)
        graph.replay()
        dense = Mask.from_dense(keep[:, :, i[:, None] // block[0], i // block[1]])
        torch.testing.assert_close(out, ts.attention(q, k, v, dense), rtol=0, atol=1e-2)
        assert torch.equal(out, step())


@pytest.mark.parametrize("name", ["random", "none", "all"])
def test_whole_blocks_work_like_any_mask(device, name):
    """On a GPU they have bitmaps even where intervals would do."""
    rows, keys = 150, 650
    density = {"random": 0.5, "none": 0, "all": 1}[name]
    keep = torch.rand(2, 2, 3, 6, device=device) < density
    dense = keep.repeat_interleave(64, 2).repeat_interleave(128, 3)[..., :rows, :keys]
    mask = Mask.from_blocks(keep, rows, keys, (64, 128))
    keep.logical_not_()  # the mask is a snapshot
    assert mask.has_bitmaps == (device == "cuda")
    assert_shows(mask, dense)
    assert_shows(pickle.loads(pickle.dumps(mask.to("cpu"))).to(device), dense)
    speckles = patchwork(dense.shape, device, 9)
    assert_shows(mask & Mask.from_dense(speckles), dense & speckles)
    assert_shows(Mask.from_dense(speckles).copy_(mask), dense)


def test_bitmaps_move_and_pickle(device):
    dense = patchwork((2, 2, 100, 150), side=11)
    moved = Mask.from_dense(dense).to(device)
    assert_shows(moved, dense.to(device))
    assert_shows(pickle.loads(pickle.dumps(moved.to("cpu"))), dense)


def stored_words():
    """Five rows of one key, which the odd ones cannot see."""
    header = [int.from_bytes(b"TSMK", "little"), 2, 1, 1, 5, 1, 0, 0]
    return np.array([*header, 1, 3, 2, *[0] * 128, *[-1] * 128, ~0b10101, *[-1] * 127], "<i4")


def restored(words):
    mask = Mask.__new__(Mask)
    mask.__setstate__((words.tobytes(), False))
    return mask


def test_the_stored_form_of_bitmaps_is_stable():
    mask = restored(stored_words())
    assert mask.to_dense().flatten().tolist() == [True, False, True, False, True]
    assert stored_words()[2:].tobytes() in pickle.dumps(mask)


@pytest.mark.parametrize(
    ("word", "value"), [(4, 65), (7, 1), (8, 0), (8, 2), (9, 2**31 - 1), (10, 3), (10, -1), (11, 1)]
)
def test_damaged_bitmaps(word, value):
    words = stored_words()
    words[word] = value
    with pytest.raises(ValueError, match="damaged"):
        restored(words)


@settings(max_examples=40)
@given(seed=seeds, name=names, causal=st.booleans(), left=st.none() | st.integers(0, 200))
def test_taking_rows_and_heads(device, seed, name, causal, left):
    torch.manual_seed(seed)
    mask = any_mask(name, 2, 300, device)
    i = torch.arange(300, device=device)
    rows = i[(seed >> i // 64) % 2 == 1]
    lag = i[:, None] - i
    dense = mask.to_dense(300)
    in_band = (lag >= (0 if causal else -300)) & (lag <= (300 if left is None else left))
    assert_shows(mask._take_rows(rows, 300, causal, (left, None)), (dense & in_band)[:, :, rows])
    heads = [mask.heads - 1, 0, 0]
    assert_shows(mask._take_heads(heads), dense[:, heads])


@pytest.mark.parametrize("dims", [64, 128, (192, 128), 256], ids=str)
def test_every_kernel_variant(backend, dims):
    rows, keys = (1100, 1300) if device_of(backend) == "cuda" else (290, 400)
    dense = patchwork((1, 1, rows, keys), device_of(backend), 128)
    dense[..., 100:140, :70] = patchwork((40, 70), side=3)
    mask = Mask.from_dense(dense)
    assert mask.has_bitmaps
    check(backend, *inputs(backend, 1, rows, keys, 2, 1, dims), mask, rule_of(dense))


@settings(max_examples=10)
@given(
    seed=seeds,
    rows=st.sampled_from([3, 20]) | lengths,
    keys=lengths,
    mask_heads=st.sampled_from([1, 2, 4]),
    causal=st.booleans(),
    window=st.sampled_from([None, (70, 9)]),
)
def test_attention_under_any_pattern(backend, seed, rows, keys, mask_heads, causal, window):
    torch.manual_seed(seed)
    dense = patchwork((1 + seed % 2, mask_heads, rows, keys), device_of(backend), 40)
    tensors = inputs(backend, 2, rows, keys, heads=4, kv_heads=2)
    mask = Mask.from_dense(dense)
    check(backend, *tensors, mask, rule_of(dense), causal=causal, window=window, slack=2)


def test_packed_heads_and_split_keys(backend):
    dense = patchwork((1, 1, 27, 1500), device_of(backend), 13)
    check(backend, *inputs(backend, 1, 27, 1500, 4, 1), Mask.from_dense(dense), rule_of(dense))


def test_live_tiles_far_apart(backend):
    """The backward pass looks for a row block's next live tile 32 tiles at a time."""
    keys = 70 * 128
    keep = torch.zeros(1, 1, 6, 70, dtype=torch.bool, device=device_of(backend))
    keep[..., ::2, [0, 31, 32, 69]] = keep[..., 1, [1, 66]] = True
    mask = Mask.from_blocks(keep, 192, keys, (32, 128))
    assert mask.has_bitmaps
    tensors = inputs(backend, 1, 192, keys, heads=1)
    check(backend, *tensors, mask, lambda i, j: keep[:, :, i // 32, j // 128])


def scattered_blocks(device, heads, down, across):
    """No two visible blocks touch. The last rows see none."""
    h, i, j = torch.meshgrid(*map(torch.arange, (heads, down, across)), indexing="ij")
    return (((h + 2 * i + j) % 5 == 0) & (i < down - 1))[None].to(device)


@pytest.mark.parametrize(("dims", "causal"), [(64, True), (128, False)])
def test_scattered_blocks_of_64(backend, dims, causal):
    keep = scattered_blocks(device_of(backend), 2, 8, 11)
    mask = Mask.from_blocks(keep, 470, 680, 64)
    assert mask.has_bitmaps
    tensors = inputs(backend, 1, 470, 680, heads=2, kv_heads=1, dims=dims)
    check(backend, *tensors, mask, lambda i, j: keep[:, :, i // 64, j // 64], causal=causal)


@pytest.mark.parametrize("hopper", ["sim", pytest.param("sm90", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("pickled", [False, True])
def test_hopper_skips_each_hidden_block_of_64(hopper, pickled):
    keep = scattered_blocks(device_of(hopper), 1, 8, 11)
    mask = Mask.from_blocks(keep, 512, 704, 64)
    mask = pickle.loads(pickle.dumps(mask.to("cpu"))).to(keep.device) if pickled else mask
    q, k, v = inputs(hopper, 1, 512, 704, heads=1)
    clean = ts.attention(q, k, v, mask, backend=hopper)
    # A weight of zero would not keep this out, only not multiplying at all.
    v[:, ~keep[0, 0, 0].repeat_interleave(64)] = torch.nan
    assert torch.equal(ts.attention(q, k, v, mask, backend=hopper)[:, :64], clean[:, :64])


@pytest.mark.parametrize("with_indices", [False, True])
def test_flashmask_block_mask(fast_backend, with_indices):
    device = device_of(fast_backend)
    q, k, v = inputs(fast_backend, 2, 700)
    keep = torch.randint(2, (2, 2, 6, 6), dtype=torch.int32, device=device)
    indices = torch.randint(700, (2, 1, 700, 2), device=device) if with_indices else None
    visible = oracle.visibility(q, k, lambda i, j: keep[:, :, i // 128, j // 128] != 0, True)
    if with_indices:
        visible = visible & Mask.from_row_indices(indices, True).to_dense(700)
    out = ts.flashmask_attention(q, k, v, indices, causal=True, block_mask=keep)
    oracle.assert_accurate({"out": out}, q, k, v, visible, torch.zeros_like(out))
    with pytest.raises(ValueError, match=r"block_mask must have shape \[batch, heads, 6, 6\]"):
        ts.flashmask_attention(q, k, v, block_mask=keep[:, :, :5])


def flags(*shape):
    return torch.ones((), dtype=torch.bool).expand(shape)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Mask.from_dense(torch.zeros(4, 4)), TypeError, r"visible.*float32.*mask == 0"),
        (lambda: Mask.from_dense(flags(2, 4, 4)), ValueError, r"visible.*\[2, 4, 4\]"),
        (lambda: Mask.from_dense(None), TypeError, "visible"),
        (lambda: Mask.from_dense(flags(2, 2**24 + 1)), ValueError, "visible's number of keys"),
        (lambda: Mask.from_dense(flags(2**24, 2**24)), ValueError, "too large"),
        (lambda: Mask.from_blocks(flags(2, 2), 300, 256), ValueError, r"keep.*3, 2\].*\[2, 2\]"),
        (lambda: Mask.from_blocks(flags(1, 1), 4, 4, 0), ValueError, "block must be at least 1"),
        (lambda: Mask.from_blocks(flags(1, 1), 4, 4, (1, 2, 3)), ValueError, "block.*pair"),
        (lambda: Mask.from_blocks(flags(1, 1), 4, 4, 1.5), TypeError, "block"),
        (lambda: Mask.from_blocks(flags(1, 1), -4, 4), ValueError, "q_len"),
        (lambda: Mask.from_function(3, 1, 1, 4, 4), TypeError, "fn must be a function"),
        (lambda: Mask.from_function(max, -1, 1, 4, 4), ValueError, "batch"),
        (lambda: Mask.from_function(max, 1, 1, 4, 2**25), ValueError, "kv_len"),
        (lambda: Mask.from_function(lambda *_: None, 1, 1, 4, 4), TypeError, "fn's result"),
        (lambda: Mask.from_function(lambda b, h, i, j: i / 2, 1, 1, 4, 4), TypeError, "booleans"),
        (lambda: Mask.from_function(lambda *_: flags(3), 1, 1, 4, 4), ValueError, "broadcast"),
        (lambda: Mask.from_dense(flags(4, 4)) & Mask.blockwise([1]), ValueError, "lengths"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
