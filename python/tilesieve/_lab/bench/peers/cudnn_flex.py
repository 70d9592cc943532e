"""`cudnn.flex_attention`, which takes each row's intervals of keys and makes a plan of them."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilesieve._lab.bench.methods import OPTIONAL_PEERS
from tilesieve._lab.bench.peers.common import Attend, on_tokens, rule_on, varlen_options
from tilesieve._lab.workloads.cases import Case

_PAIRS_AT_ONCE = 1 << 27


def endpoints(case: Case, device: str, within_documents: bool) -> Tensor:
    """[ends, rows]: a row sees the keys [0, F0), [F1, F2) and so on. Its last end repeats."""
    rule, tokens = rule_on(case, device), torch.arange(case.q_len, device=device)
    changes = []
    for rows in tokens.split(max(_PAIRS_AT_ONCE // case.kv_len, 1)):
        # Key -1 counts as seen and the key past the last as hidden, which makes the count odd.
        seen = pad(pad(rule(rows[:, None], tokens), (1, 0), value=True), (0, 1), value=False)
        row, key = (seen[:, 1:] != seen[:, :-1]).nonzero().T
        changes.append(torch.stack([rows[row], key]))
    row, key = torch.cat(changes, dim=1)
    counts = torch.bincount(row, minlength=case.q_len)
    places = torch.arange(int(counts.max()), device=device)[:, None].minimum(counts - 1)
    ends: Tensor = key[counts.cumsum(0) - counts + places]
    if within_documents:
        lengths = torch.tensor(case.document_lengths, device=device)
        ends = (ends - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)).clamp(min=0)
    return ends.int()


def prepare(name: str, case: Case, qkv: Sequence[Tensor]) -> Attend:
    module = importlib.import_module(OPTIONAL_PEERS[name])
    device, varlen = qkv[0].device.type, name.endswith("varlen")
    mask = endpoints(case, device, varlen).repeat(1, 1, case.batch)
    plan = module.create_mask_plan(
        mask,
        *(x.detach().flatten(0, 1) if varlen else x.detach() for x in qkv),
        **(varlen_options(case, device) if varlen else {}),
        build_backward=qkv[0].requires_grad,
    )
    attend = partial(module.flex_attn_func, mask_plan=plan)
    return on_tokens(case, attend) if varlen else attend
