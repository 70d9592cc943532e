"""Masks' functions and BlockMasks mean what they mean to FlexAttention."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import tilesieve as ts

LENGTH = 256
XY = torch.stack([torch.arange(LENGTH) // 16, torch.arange(LENGTH) % 16], 1)
IDS = torch.stack([torch.arange(LENGTH) // 50, torch.arange(LENGTH) // 90])


def assert_like_flex(fn, batch=2, heads=3, q_len=LENGTH, kv_len=LENGTH, device="cpu"):
    shape = batch, heads, q_len, kv_len, device
    assert torch.equal(ts.Mask.from_function(fn, *shape).to_dense(), create_mask(fn, *shape))


@pytest.mark.parametrize("name", ["all", "max", "chained", "slice"])
def test_functions_written_for_scalars(device, name):
    xy, ids = XY.to(device), IDS.to(device)
    functions = {
        "all": lambda b, h, i, j: ((xy[i] - xy[j]).abs() <= 3).all(),
        "max": lambda b, h, i, j: ((xy[i] - xy[j]).abs().max() <= h) & (j <= i),
        "chained": lambda b, h, i, j: ids[b][i] == ids[b][j],
        "slice": lambda b, h, i, j: xy[i][0] == xy[j][1],
    }
    assert_like_flex(functions[name], device=device)


def test_a_function_that_vmap_cannot_run():
    xy = XY.numpy()

    def near(axis):
        return lambda b, h, i, j: (np.abs(xy[i.numpy()] - xy[j.numpy()]) <= 3).all(axis)

    mask = ts.Mask.from_function(near(-1), 1, 1, LENGTH, LENGTH)
    assert torch.equal(mask.to_dense()[0, 0], ((XY[:, None] - XY).abs() <= 3).all(-1))
    with pytest.raises(ValueError, match="one result alone and another among"):
        ts.Mask.from_function(near(None), 1, 1, LENGTH, LENGTH)


def test_a_function_that_draws_random_numbers():
    mask = ts.Mask.from_function(lambda b, h, i, j: torch.rand((i + j).shape) < 0.5, 1, 1, 64, 64)
    assert 0.45 < mask.to_dense().float().mean() < 0.55


def attention_gym_masks(gym):
    causal, offsets = gym.causal_mask, torch.tensor([0, 30, 100, LENGTH])
    tree = gym.build_tree_ancestor_matrix([-1, *range(7), *range(8)], "cpu")
    top = torch.randint(4, (2, 3, 4, 2))
    return {
        "batchify_mask_mod": (causal, 64),
        "generate_block_diffusion_mask": (128, 16),
        "generate_dilated_sliding_window": (40, 3),
        "generate_doc_mask_mod": (causal, offsets),
        "generate_packed_causal_doc_mask_mod": (offsets,),
        "generate_vision_cross_attention_mask_mod": (torch.tensor([[0, 100], [90, 256]]), 128),
        "generate_global_sliding_window": (9, torch.arange(LENGTH) % 50 == 0),
        "generate_jetspec_tree_causal_mask_mod": (LENGTH - 16, tree),
        "generate_jetspec_training_mask_mod": (32, 16),
        "generate_natten": (16, 16, 5, 5),
        "generate_tiled_natten": (16, 16, 5, 5, 4, 4),
        "generate_morton_natten": (16, 16, 5, 5),
        "generate_prefix_lm_mask": (40,),
        "generate_shared_prefix_mask_mod": (offsets, torch.tensor([0, 0, 0])),
        "generate_sliding_window": (20,),
        "generate_sta_mask_mod_2d": ((16, 16), (12, 12), (4, 4)),
        "generate_sta_mask_mod_3d": ((4, 8, 8), (2, 6, 6), (2, 2, 2)),
        "generate_spatial_head_mask_mod": (16, 6, 40, 2, True, 8),
        "generate_temporal_head_mask_mod": (16, 6, 40, 2),
        "generate_vsa_mask_mod": (top, 64),
    }


def test_every_mask_of_attention_gym():
    gym = pytest.importorskip("attn_gym.masks")
    cases = attention_gym_masks(gym)
    assert {name for name in dir(gym) if name.startswith("generate_")} <= set(cases)
    assert_like_flex(gym.causal_mask)
    for name, arguments in cases.items():
        rows = 16 if "tree" in name else LENGTH
        assert_like_flex(getattr(gym, name)(*arguments), q_len=rows)


def by_document(b, h, i, j):
    return (IDS.to(i.device)[b, i] == IDS.to(i.device)[b, j]) & (j <= i)


def test_a_block_mask_stands_for_a_mask(device):
    blocks = create_block_mask(by_document, 2, None, 200, 250, device, BLOCK_SIZE=(32, 64))
    mask = ts.Mask.from_dense(create_mask(by_document, 2, 1, 200, 250, device))
    converted = ts.Mask.from_block_mask(blocks, 2, 3)
    assert (converted.heads, converted.has_bitmaps) == (1, False)
    for same in (converted, mask & blocks, blocks & mask):
        assert torch.equal(same.to_dense(), mask.to_dense())
    q, k = (torch.randn(2, n, 3, 16, device=device, dtype=torch.half) for n in (200, 250))
    expected = ts.attention(q, k, k, mask)
    assert torch.equal(ts.attention(q, k, k, blocks), expected)
    out = ts.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, k)), blocks)
    assert torch.equal(out.transpose(1, 2), expected)


def test_listed_blocks_count_as_in_flex_attentions_kernels():
    """Unlisted ones are hidden, full ones skip `mask_mod`, and it gets the call's own batch."""
    counts, partial, full = (
        torch.tensor(x, dtype=torch.int32)[None, None]
        for x in ([1, 1], [[0, 1], [1, 0]], [[1, 0], [0, 1]])
    )
    blocks = BlockMask.from_kv_blocks(
        counts, partial, counts * torch.tensor([1, 0]).int(), full, 128, by_document
    )
    expected = create_mask(by_document, 2, 1, LENGTH, LENGTH, "cpu").clone()
    expected[..., :128, 128:], expected[..., 128:, :128] = True, False
    assert torch.equal(ts.Mask.from_block_mask(blocks, 2, 5).to_dense(), expected)
