"""Successive halving, judged on cooldowns: where the rungs are, and which variants go on from each.

A loss in mid-schedule favours small rates, which have less noise to shed. So at a rung each trial stops, and
a short branch of it decays its rate to zero. A rung is decided once every trial in it has that branch's
score, and from those scores alone, so every worker comes to the same decision whenever it looks.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError
from treadle.research.config.run import TOKENIZER, Config, under
from treadle.research.config.sections import flatten
from treadle.research.loop.changes import settings
from treadle.research.training.optimizer import ScheduleConfig

SHARES = (0.08, 0.16, 0.32, 0.64)
"""Of a trial's steps, at each rung. With these and the cooldowns, 27 variants cost under a third."""
COOLDOWN = 0.25
"""A cooldown's length, as a share of the steps before its rung."""
FINALISTS = 2
"""A field this small is not halved."""
FEWEST_STEPS = 10
"""With fewer, two rungs would fall on one step."""
SCALES = {
    "dpo": (("loss", "beta", "gamma"), "eval_accuracy"),
    "distill": (("on_policy",), "a task's score"),
    "grpo": (("rewards", "reward_weights"), "one reward, as eval_reward/NAME"),
}
"""For each objective, the keys that set the scale of its loss, and a metric that does not depend on them."""


@dataclass(frozen=True)
class Rung:
    step: int
    cooldown: int
    """The steps of the branch that it is judged on."""


@dataclass(frozen=True)
class Score(Rung):
    """How a trial did at a rung."""

    value: float | None
    """The metric after the cooldown. None if the trial had passed the rung before the sweep pruned."""
    higher_is_better: bool = False


def rungs_of(start: int, steps: int) -> list[Rung]:
    """For a trial that trains from step `start`, which is 0 unless it is a branch, to `steps`."""
    lengths = [max(1, round(share * (steps - start))) for share in SHARES]
    return [Rung(start + length, max(1, round(COOLDOWN * length))) for length in lengths]


def fields(variants: int) -> list[int]:
    """How many variants come to each rung that there is, and then to the end, if none fails or ties."""
    sizes = [variants]
    while sizes[-1] > FINALISTS and len(sizes) <= len(SHARES):
        sizes.append(math.ceil(sizes[-1] / 2))
    return sizes


def cooldown_changes(config: Config, rung: Rung, metric: str) -> dict[str, Any]:
    """What makes a branch take the rate that the trial has at `rung` down to zero, in a straight line."""
    changes: dict[str, Any] = {
        "steps": rung.step + rung.cooldown,
        "optim.lr": float(config.learning_rate(rung.step)),
        "schedule": ScheduleConfig("linear", warmup_steps=0, decay_steps=rung.cooldown),
    }
    # Only its last step is of interest.
    changes |= {"eval.every": 0, "eval.tasks_every": 0, "checkpoint.every": 0, "checkpoint.keep_every": 0}
    changes |= {"samples": None, "wandb": None, "profile": None}
    return changes if "/" in metric else changes | {"eval.tasks": ()}


def survivors(scores: Mapping[str, list[Score | None]], pasts: Mapping[str, str]) -> list[str]:
    """The better half of the variants, in their order. `scores` has None for a trial that fell out earlier.

    Variants with the same past differ by rounding at most so far, so they share a score. A tie goes on.
    """
    values: dict[str, list[float]] = {}
    unjudged, judged = [], []
    for name, own in scores.items():
        reached = [score for score in own if score]
        if len(reached) < len(own):
            continue
        signed = [-s.value if s.higher_is_better else s.value for s in reached if s.value is not None]
        if len(signed) < len(own):
            unjudged.append(name)
        else:
            judged.append(name)
            values.setdefault(pasts[name], []).extend(signed)
    means = {name: statistics.fmean(values[pasts[name]]) for name in judged}
    places = max(FINALISTS, math.ceil((len(scores) - len(unjudged)) / 2))
    cut = max(sorted(means.values())[:places], default=math.inf)
    return [name for name in scores if name in unjudged or (name in means and means[name] <= cut)]


def past_of(config: Config, rung: Rung) -> str:
    """The same text for variants whose schedules part only after `rung`, as two lengths of decay may."""
    keys = {key: value for key, value in settings(config.to_dict()).items() if not _is_schedule(key)}
    steps = [*range(0, rung.step, max(1, rung.step // 100)), rung.step]
    return repr((sorted(keys.items()), [config.learning_rate(done) for done in steps]))


def _is_schedule(key: str) -> bool:
    return under(key.split(".", 2)[-1] if under(key, "history") else key, "schedule")


def check_prunable(configs: Mapping[str, Config], starts: Mapping[str, int], metric: str) -> None:
    """Refuses variants that a rung could not judge fairly. `starts` has the steps of the branches' trunks."""
    for name, config in configs.items():
        if (steps := config.steps - starts.get(name, 0)) < FEWEST_STEPS:
            raise InputError(
                f"{name} trains for {steps} step(s), and --prune needs {FEWEST_STEPS}. Raise steps."
            )
    measure = metric.removeprefix("eval_")
    instead = {TOKENIZER: "eval_bits_per_byte"} if measure == "loss" else {}
    trees = [flatten(config.to_dict()) for config in configs.values()]
    for objective, (keys, other) in SCALES.items():
        if measure in ("loss", "margin", "reward") and trees[0].get("objective.name") == objective:
            instead |= {f"objective.{key}": other for key in keys}
    for key, other in instead.items():
        if len({repr(tree.get(key)) for tree in trees}) > 1:
            raise InputError(
                f"The variants differ in {key}, so their losses are in different units. Prune by another "
                f"--metric: {other}."
            )


def check_no_sizes(ladder: object, cooldowns: object) -> None:
    if ladder is not None or cooldowns is not None:
        flag = "--cooldowns" if ladder is None else "--ladder"
        raise InputError(f"--prune would drop the small runs that {flag} fits its curve to. Leave one out.")


def check_same_validation(facts: Mapping[str, Mapping[str, Any]], metric: str) -> None:
    """`facts` has the hashes of each variant's data."""
    hashes = {name: sorted(own.get("data.validation", {}).values()) for name, own in facts.items()}
    first = next(iter(hashes))
    for name in hashes if metric == "eval_loss" else ():
        if hashes[name] != hashes[first]:
            raise InputError(
                f"{first} and {name} differ in validation data, so --prune cannot rank their losses. Give "
                "them all the same --val-data."
            )
