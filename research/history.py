"""A config's past. Its keys hold the newest values, and `history` holds the values that those replaced.

`{"500": {"optim.lr": 0.001}}` says that the rate was 0.001 until 500 steps were done. So each stretch of a
run is the stretch after it, with one entry's keys set.
"""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from treadle.errors import InputError
from treadle.research import sections

T = TypeVar("T")

# A key can change in mid-run if the weights and the optimizer's state keep their shapes and their meaning.
_CHANGEABLE = (
    *("steps", "seed", "batch_size", "skip_batches", "clip_norm", "schedule", "loss", "rewind", "rewinds"),
    *("data.train", "optim.groups", "model.dropout", "model.balance_loss", "model.capacity_factor"),
)
_CHANGEABLE_IF_FLOAT = ("optim.*", "objective.*")


def can_change(key: str, old: Any, new: Any) -> bool:
    """Whether a dotted key can go from one value to the other between two steps."""
    if any(key == each or key.startswith(f"{each}.") for each in _CHANGEABLE):
        return True
    return type(old) is type(new) is float and any(fnmatchcase(key, each) for each in _CHANGEABLE_IF_FLOAT)


def in_force(by_step: Mapping[int, T], done: int) -> T:
    """The entry that holds for the update after `done` others."""
    return by_step[max(step for step in by_step if step <= done)]


def eras(config: Any) -> dict[int, Any]:
    """By the steps that are done when it takes over: each config that the run follows, without a history."""
    found, now = {}, replace(config, history=None) if config.history else config
    for step, entry in sorted((config.history or {}).items(), reverse=True):
        if step >= now.steps:
            raise InputError(
                f"history has a change after step {step:,}, and steps={now.steps}. Raise steps, or set "
                "history=none to train with the newest values from the start."
            )
        found[step], now = now, _before(now, step, entry)
        if now.steps < step:
            raise InputError(f"history.{step} ends the run at steps={now.steps}. Make that {step} or more.")
    return dict(sorted((found | {0: now}).items()))


def _before(config: Any, step: int, entry: Mapping[str, Any]) -> Any:
    tree = sections.to_tree(config)
    try:
        for key, value in entry.items():
            sections.assign(tree, key, value)
        earlier = sections.from_tree(type(config), tree)
    except InputError as error:
        raise InputError(f"In history.{step}: {error}") from None
    old, new = (sections.flatten(sections.to_tree(each)) for each in (earlier, config))
    for key in (key for key in old | new if old.get(key) != new.get(key)):
        if key.startswith(("skip_batches", "rewinds")) or not can_change(key, old.get(key), new.get(key)):
            raise InputError(f"history.{step} cannot hold {key}, which has one value for the whole run.")
    return earlier
