"""Scoring and generation, taking turns with lm-evaluation-harness's own model and with transformers."""

import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import (
    PAUSE,
    answering,
    start_on_one_device,
    take_turns,
    timed,
    twin_command,
)
from treadle.research.inference.language_model import LanguageModel
from treadle.research.inference.loading import load
from treadle.research.inference.prompts import encode_prompt
from treadle.terminal import say

JOBS = {"choices": 0, "one": 1, "sixteen": 16}  # With the prompts that each continues.
PROMPT_TOKENS = 32
HARNESS_BATCH = {"cpu": 16, "gpu": 64}
_TEXT = (
    "the a man woman child dog table water room then and with into from while takes holds puts shows turns "
    "small large red open hand ball road paper door light slowly again her his their on of to in is"
)


def questions(count: int) -> list[tuple[str, str]]:
    """Random words: contexts of 20 to 90, each with four choices of 7 to 52 that are alike in length."""
    random, pairs = np.random.default_rng(0), []
    for _ in range(count):
        context, usual = _words(random, random.integers(20, 91)), random.integers(10, 41)
        pairs += [(context, " " + _words(random, round(usual * random.uniform(0.7, 1.3)))) for _ in range(4)]
    return pairs


def bench(
    model: str, jobs: Sequence[str], *, turns: int, items: int, tokens: int, clock: str
) -> dict[str, Any]:
    """Each job's median seconds by `clock`, "wall" or "cpu", and how far the two sides' results agree."""
    if unknown := [job for job in jobs if job not in JOBS]:
        raise InputError(f"There is no job {unknown[0]}. Use {', '.join(JOBS)}.")
    start_on_one_device()
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    needs = ["transformers", "lm_eval", "accelerate"] if "choices" in jobs else ["transformers"]
    command = twin_command(model.removeprefix("hf:"), device, script="inference_twin.py", needs=needs)
    lm, reports = load(model), {}
    with answering(command) as ask:
        for name in jobs:
            say(f"Timing {name}", "bold")
            job, ours, agreement = _generation(lm, JOBS[name], tokens) if JOBS[name] else _choices(lm, items)
            reports[name] = _turns(ours, partial(ask, json.dumps(job)), agreement, turns, clock)
    return {"model": model, "device": jax.devices()[0].device_kind, "clock": clock, "jobs": reports}


def _choices(lm: LanguageModel, items: int) -> tuple[Any, ...]:
    pairs = questions(items)

    def agreement(ours: list[tuple[float, bool]], theirs: list[float]) -> dict[str, float]:
        return {"largest_difference": max(abs(a - b) for (a, _), b in zip(ours, theirs, strict=True))}

    job = {"pairs": pairs, "batch_size": HARNESS_BATCH[jax.default_backend()]}
    return job, partial(lm.score, pairs), agreement


def _generation(lm: LanguageModel, count: int, tokens: int) -> tuple[Any, ...]:
    random = np.random.default_rng(1)
    encoded = [encode_prompt(_words(random, PROMPT_TOKENS), lm.tokenizer) for _ in range(count)]
    prompts = [ids[:PROMPT_TOKENS] for ids, _ in encoded]

    def agreement(ours: list[Any], theirs: list[list[int]]) -> dict[str, float]:
        same = sum(a.tokens == b[: len(a.tokens)] for a, b in zip(ours, theirs, strict=True))
        return {"same_texts": same, "texts": count, "tokens": sum(len(sample.tokens) for sample in ours)}

    job = {"prompts": prompts, "tokens": tokens, "ends": sorted(encoded[0][1])}
    return job, partial(lm.sample, prompts, max_tokens=tokens, temperature=0), agreement


def _turns(
    ours: Callable[[], Any], theirs: Callable[[], Any], agreement: Any, turns: int, clock: str
) -> dict[str, Any]:
    results = {}

    def our_turn() -> None:
        results["ours"] = ours()

    def their_turn() -> float:
        answer = theirs()
        results["theirs"] = answer["results"]
        return answer[clock]

    times = take_turns({"ours": timed(our_turn, clock), "theirs": their_turn}, turns, pause=PAUSE)
    ratios = times["theirs"].over(times["ours"])
    return {
        "seconds": times["ours"].median,
        "reference_seconds": times["theirs"].median,
        "first_seconds": times["ours"].first,
        "ratio": statistics.median(ratios),
        "ratio_range": [ratios[0], ratios[-1]],
    } | agreement(results["ours"], results["theirs"])


def _words(random: np.random.Generator, count: Any) -> str:
    return " ".join(random.choice(_TEXT.split(), count))
