"""Runs every architecture of Transformers with tilesieve, on the CPU, against its eager attention.

    python tools/sweep_transformers.py [--jobs N] [--results FILE] [ARCHITECTURE ...]

Each case is the same, refused (a ValueError that names tilesieve), or different: another result,
or any other error. The exit status is 1 if one differs. Architectures in FILE are not run again.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import multiprocessing
import resource
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from transformers import masking_utils

import tilesieve.integrations.transformers  # noqa: F401
import tiny_models
from tiny_models import BATCH, LENGTH

TOLERANCE = 1e-3  # relative; a wrong mask gives 0.01 or more
_MOST_SECONDS, _MOST_BYTES = 10, 4 << 30
LENGTHS = [[8, 12], [15, 5]]
POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
OFFSETS = torch.tensor([0, 8, 20, 35, 40], dtype=torch.int32)

Run = Callable[[Any], torch.Tensor]


def _forward(model: Any, **given: Any) -> torch.Tensor:
    torch.manual_seed(2)
    outputs = model(**given)
    for name in ("logits", "last_hidden_state", "logits_per_text"):
        if isinstance(getattr(outputs, name, None), torch.Tensor):
            return getattr(outputs, name)  # type: ignore[no-any-return]
    return next(x for x in outputs.values() if torch.is_tensor(x) and x.is_floating_point())


def _padding(side: slice) -> torch.Tensor:
    keep = torch.ones(BATCH, LENGTH, dtype=torch.long)
    keep[1, side] = 0
    return keep


def _padded(model: Any, given: dict[str, Any], keep: torch.Tensor) -> torch.Tensor:
    out = _forward(model, **given, attention_mask=keep)
    return out[keep.bool()] if out.shape[:2] == keep.shape else out


def _generate(model: Any, given: dict[str, Any], **options: Any) -> torch.Tensor:
    given = {name: x for name, x in given.items() if name != "decoder_input_ids"}
    if "input_ids" in given:
        given["attention_mask"] = _padding(slice(4))
    options |= {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    out = model.generate(**given, **options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(out.logits)


@contextlib.contextmanager
def _eager_keeps_documents_apart(causal_only: bool) -> Iterator[None]:
    """Eager attention ignores offsets, and in many models positions too. So tell its masks."""
    documents = masking_utils.packed_sequence_mask_function((POSITIONS == 0).cumsum(1))

    def builder(**given: Any) -> Any:
        if not (causal_only and "allow_is_bidirectional_skip" in given):
            given["mask_function"] = masking_utils.and_masks(given["mask_function"], documents)
            given["allow_is_bidirectional_skip"] = False
        return masking_utils.eager_mask(**given)

    with mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, eager=builder):
        yield


def _masked(model: Any, given: dict[str, Any], causal_only: bool) -> torch.Tensor:
    with _eager_keeps_documents_apart(causal_only):
        return _forward(model, **given)


def _alone(model: Any, given: dict[str, Any]) -> torch.Tensor:
    ids, positions = (
        x.view(1, -1).split(OFFSETS.diff().tolist(), 1) for x in (given["input_ids"], POSITIONS)
    )
    each = [
        _forward(model, input_ids=x, position_ids=p) for x, p in zip(ids, positions, strict=True)
    ]
    return torch.cat(each, 1).view(BATCH, LENGTH, -1)


def _cases(model: Any, given: dict[str, Any]) -> Iterator[tuple[str, Run, list[Run]]]:
    """Each with what eager attention runs for it, if not the same. Any of those is right."""
    yield "plain", partial(_forward, **given), []
    if "input_ids" in given:
        yield "padded", partial(_padded, given=given, keep=_padding(slice(-5, None))), []
    if list(given) == ["input_ids"]:
        positions = given | {"position_ids": POSITIONS}
        offsets = positions | {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
        for name, packed in (("packed by positions", positions), ("packed by offsets", offsets)):
            masked = partial(_masked, given=packed, causal_only=packed is positions)
            yield name, partial(_forward, **packed), [masked, partial(_alone, given=given)]
    if model.can_generate():
        yield "generating", partial(_generate, given=given), []
        yield "static cache", partial(_generate, given=given, cache_implementation="static"), []


def _attempt(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except TimeoutError:
        raise
    except Exception as error:
        return error


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _judge(ours: Any, eager: Any, run: Run, references: list[Run]) -> list[str] | None:
    """The verdict and its reason, or None for a case that eager attention cannot run either."""
    want = _attempt(partial(references[0], eager))
    if isinstance(want, Exception) or not want.isfinite().all():
        return None
    got = ours if isinstance(ours, Exception) else _attempt(partial(run, ours))
    if isinstance(got, Exception):
        refused = isinstance(got, ValueError) and "tilesieve" in str(got)
        return ["refused" if refused else "different", _describe(got)]
    error = float((got - want).norm() / want.norm()) if got.shape == want.shape else torch.inf
    if error <= TOLERANCE:
        return ["same", f"{error:.1e}"]
    second = _judge(ours, eager, run, references[1:]) if references[1:] else None
    return second if second and second[0] == "same" else ["different", f"{error:.1e}"]


@torch.no_grad()
def _sweep(name: str) -> dict[str, list[str]]:
    for kind, recipe in tiny_models.candidates(name):
        eager = _attempt(partial(tiny_models.build, kind, recipe, "eager"))
        problem = eager
        if not isinstance(eager, Exception):
            given = tiny_models.inputs(eager)
            problem = _attempt(partial(_forward, eager, **given))
        if not isinstance(problem, Exception):
            break
    else:
        raise problem
    ours = _attempt(partial(tiny_models.build, kind, recipe, "tilesieve"))
    if not isinstance(ours, Exception):
        ours.load_state_dict(eager.state_dict())
    cases = _cases(eager, given)
    verdicts = {case: _judge(ours, eager, run, others or [run]) for case, run, others in cases}
    return {case: verdict for case, verdict in verdicts.items() if verdict}


def sweep(name: str) -> dict[str, Any]:
    """One architecture's verdicts, or why no tiny model of it runs under eager attention."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = _attempt(partial(_sweep, name))
    if isinstance(cases, Exception):
        return {"architecture": name, "cases": {}, "unbuilt": _describe(cases)}
    return {"architecture": name, "cases": cases}


def _sweep_within_limits(name: str) -> dict[str, Any]:
    """Some configs keep a size that no rule shrinks."""

    def stop(*_: Any) -> None:
        raise TimeoutError("it is not tiny")

    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS, 1)
    try:
        return sweep(name)
    except TimeoutError as error:
        return {"architecture": name, "cases": {}, "unbuilt": _describe(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _report(results: list[dict[str, Any]]) -> bool:
    counts: dict[str, Counter[str]] = {}
    for result in results:
        for case, (verdict, reason) in result["cases"].items():
            counts.setdefault(case, Counter())[verdict] += 1
            if verdict == "different":
                print(f"{result['architecture']}, {case}: {reason}")
    built = sum(bool(result["cases"]) for result in results)
    print(f"Transformers {transformers.__version__}: {built} of {len(results)} architectures run")
    print(f"{'':20}{'same':>10}{'refused':>10}{'different':>10}")
    for case, count in counts.items():
        print(f"{case:20}{count['same']:10}{count['refused']:10}{count['different']:10}")
    return built > 0 and not any(count["different"] for count in counts.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architectures", nargs="*", default=tiny_models.architectures())
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("sweep.jsonl"), help="a line for each")
    options = parser.parse_args()
    transformers.logging.set_verbosity(logging.CRITICAL)
    torch.set_num_threads(1)
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # A few default configs would download others.

    options.results.touch()
    lines = options.results.read_text().splitlines()
    results = {result["architecture"]: result for result in map(json.loads, lines)}
    wanted = [name for name in options.architectures if name not in results]
    with (
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as workers,
        options.results.open("a") as file,
    ):
        for done in as_completed(workers.submit(_sweep_within_limits, name) for name in wanted):
            result = done.result()
            results[result["architecture"]] = result
            print(json.dumps(result), file=file, flush=True)
    sys.exit(not _report([results[name] for name in options.architectures]))


if __name__ == "__main__":
    main()
