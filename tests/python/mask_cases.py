"""A random mask from each constructor, with the rule that it stands for (see oracle.py)."""

import torch

import tilesieve as ts


def pairwise(values, i, j):
    """`values` [batch, length] at rows and at keys, to broadcast as [batch, 1, rows, keys]."""
    return values[:, None, i], values[:, None, None, j]


def run_numbers(batch, length, device, mean=60):
    """Numbers the tokens' runs, of about `mean` tokens each."""
    return (torch.rand(batch, length, device=device) < 1 / mean).cumsum(1)


def same(numbers, i, j):
    at_row, at_key = pairwise(numbers, i, j)
    return at_row == at_key


def positions_in(numbers):
    return torch.arange(numbers.shape[1], device=numbers.device) - torch.searchsorted(
        numbers, numbers
    )


def row_indices_rule(indices, causal, q_len):
    def rule(i, j):
        r = indices[:, :, None, j].unbind(-1)
        if len(r) == 1:
            hidden = i >= r[0]
        elif len(r) == 4:
            hidden = ((r[0] <= i) & (i < r[1])) | ((r[2] <= i) & (i < r[3]))
        else:
            hidden = (r[0] <= i) & (i < r[1]) if causal else (i >= r[0]) | (i < r[1])
        return ~(hidden | (causal & (j > i + indices.shape[2] - q_len)))

    return rule


def row_indices(batch, q_len, kv_len, device, *, causal, n, heads=1, stretch=1):
    """Bounds of every kind, reversed and out of range too, alike for `stretch` keys on end."""
    shape = (batch, heads, -(-kv_len // stretch), n)
    indices = torch.randint(-q_len // 4, q_len + q_len // 4 + 2, shape, device=device)
    indices = indices.repeat_interleave(stretch, 2)[:, :, :kv_len].int().contiguous()
    return ts.Mask.from_row_indices(indices, causal), row_indices_rule(indices, causal, q_len)


def documents(batch, length, device, *, causal=True, mean=60):
    numbers = run_numbers(batch, length, device, mean)
    mask = ts.Mask.documents(numbers % 2, causal)  # equal ids in separate runs stay separate
    return mask, lambda i, j: same(numbers, i, j) & ((j <= i) | (not causal))


def position_ids(batch, length, device):
    numbers = run_numbers(batch, length, device)
    mask = ts.Mask.from_position_ids(positions_in(numbers).int())
    return mask, lambda i, j: same(numbers, i, j) & (j <= i)


def cu_seqlens(batch, length, device):
    offsets = torch.tensor(
        [0, length // 5, length // 5, length // 2, length * 9 // 10], device=device
    )
    numbers = torch.bucketize(torch.arange(length, device=device), offsets, right=True)[None]
    mask = ts.Mask.from_cu_seqlens(offsets.int(), length)
    return mask, lambda i, j: same(numbers, i, j) & (j <= i) & (i < offsets[-1])


def shared_prefix(batch, length, device):
    numbers = run_numbers(batch, length, device, 90)
    part = positions_in(numbers) // 17

    def rule(i, j):
        of_row, of_key = pairwise(part, i, j)
        return same(numbers, i, j) & (j <= i) & ((of_key == 0) | (of_key == of_row))

    return ts.Mask.shared_prefix(numbers, part), rule


def prefix_lm(batch, length, device):
    numbers = run_numbers(batch, length, device)
    position = positions_in(numbers)
    leading = position < numbers % 3 * 11
    mask = ts.Mask.prefix_lm(numbers, leading | (position > 40))  # later marks are no prefix
    return mask, lambda i, j: same(numbers, i, j) & ((j <= i) | pairwise(leading, i, j)[1])


def blockwise(batch, length, device):
    numbers = run_numbers(batch, length, device)
    last = numbers == numbers[:, -1:]
    mask = ts.Mask.blockwise(numbers)
    return mask, lambda i, j: (j <= i) & (same(numbers, i, j) | pairwise(last, i, j)[0])


def global_window(batch, length, device):
    mask = ts.Mask.global_window(length, 5, (30, 7), device=device)
    return mask, lambda i, j: (i < 5) | (j < 5) | ((i - 30 <= j) & (j <= i + 7))


def eviction(batch, length, device):
    evicted_at = torch.randint(0, 2 * length + 1, (batch, length), device=device)
    return ts.Mask.eviction(evicted_at), lambda i, j: (j <= i) & (i < evicted_at[:, None, None, j])


def padding(batch, length, device):
    keep = run_numbers(batch, length, device, 20) % 3 != 1
    return ts.Mask.padding(keep), lambda i, j: keep[:, None, None, j]


def band(batch, length, device):
    offset = torch.randint(-20, 40, (batch,), device=device)

    def rule(i, j):
        position = i + offset[:, None, None, None]
        return (position - 70 <= j) & (j <= position + 3)

    return ts.Mask.band(length, length, offset, (70, 3)), rule


def intersection(batch, length, device):
    (a, in_a), (b, in_b) = padding(batch, length, device), band(1, length, device)
    c, in_c = documents(batch, length, device)
    return a & b & c, lambda i, j: in_a(i, j) & in_b(i, j) & in_c(i, j)


def _square_row_indices(causal, n):
    return lambda batch, length, device: row_indices(
        batch, length, length, device, causal=causal, n=n, stretch=23
    )


ROW_INDEX_FORMS = [(True, 1), (True, 2), (False, 2), (False, 4)]

# Each takes (batch, length, device).
MASKS = {
    **{f"row_indices_{c}_{n}".lower(): _square_row_indices(c, n) for c, n in ROW_INDEX_FORMS},
    "documents": documents,
    "two_way_documents": lambda *where: documents(*where, causal=False),
    "position_ids": position_ids,
    "cu_seqlens": cu_seqlens,
    "shared_prefix": shared_prefix,
    "prefix_lm": prefix_lm,
    "blockwise": blockwise,
    "global_window": global_window,
    "eviction": eviction,
    "padding": padding,
    "band": band,
    "intersection": intersection,
}
