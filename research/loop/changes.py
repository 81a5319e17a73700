"""How two configs differ, whether they share a past, and how one goes on from a step with changes."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.errors import InputError
from treadle.keys import FREE
from treadle.migrations import idle_keys
from treadle.research.config.run import SURGERY, TOKENIZER, Config, can_change, in_force
from treadle.research.config.run import under as under
from treadle.research.config.sections import TYPE, assign, flatten, from_tree, to_tree, without
from treadle.research.loop.corpus import mixtures
from treadle.research.training.optimizer import ScheduleConfig

_RATE = ("steps", "schedule", "optim.lr")
_SKIPS = ("skip_batches", "rewinds")
# Their entries come and go, so they are replaced whole.
_WHOLE = ("batch_size", "skip_batches", "history", "rewind", "data.train", "optim.groups", SURGERY)


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """What a config's dictionary says of the experiment: by dotted key, the values that are not defaults.

    A key that a run does not store was added after it began, with a default that changes nothing.
    """
    defaults, idle = _defaults(), idle_keys(config)
    chosen = {key: value for key, value in _fixed(config).items() if value != defaults.get(key)}
    return {key: value for key, value in chosen.items() if key not in idle}


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys in which two configs' dictionaries describe different experiments, with both values."""
    old, new = _defaults() | settings(before), _defaults() | settings(now)
    changed = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
    for whole in ("batch_size", "skip_batches"):  # A schedule reads best in one piece.
        if any(under(key, whole) for key in changed):
            changed = {key: pair for key, pair in changed.items() if not under(key, whole)}
            changed[whole] = (_value(before, whole), _value(now, whole))
    return changed


def left_at_default(config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values`, by dotted key, that would replace a default of `config` and no choice of its own."""
    planned = {key for entry in (config.history or {}).values() for key in entry}
    replacing = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        section: Any = config
        for parent in parents:
            section = getattr(section, parent, None)
        if not hasattr(type(section), name) or key in planned:
            continue
        if getattr(section, name) == getattr(type(section), name) != value:
            replacing[key] = value
    return replacing


def continued(trunk: Config, step: int, changes: Mapping[str, Any], *, new_tokens: bool = False) -> Config:
    """The config that is `trunk` for `step` steps, and has `changes` from then on.

    Another `data.tokenizer` is the same one in another place, unless it has `new_tokens`.
    """
    for key in (key for key in changes if under(key, "history", "rewinds")):
        raise InputError(
            f"{key} is the record of the run's past, which a branch cannot change. Leave it out."
        )
    lengths = {key: value for key, value in changes.items() if under(key, "seq_len")}
    if isinstance(ramp := Config().override(lengths).seq_len, dict):
        others = {key: value for key, value in changes.items() if key not in lengths}
        config = continued(trunk, step, others | {"seq_len": in_force(ramp, step)}, new_tokens=new_tokens)
        for later in sorted(later for later in ramp if step < later < config.steps):
            config = continued(config, later, {"seq_len": ramp[later]})
        return config
    operates = any(under(key, SURGERY) for key in changes)
    # History names these keys wherever they take effect, though their values may look the same.
    marks = {
        SURGERY: {*trunk.surgeries, *([step] if operates else [])},
        TOKENIZER: {*trunk.changes_of(TOKENIZER), *([step] if new_tokens else [])},
    }
    eras = {start: era for start, era in trunk.eras.items() if start < step}
    for start, era in {max(start, step): era for start, era in trunk.eras.items()}.items():
        later = _with_same_warmup(era, era.override(changes), changes)
        if start > step and start in trunk.surgeries:
            later = replace(later, surgery=era.surgery)
        if start == step:
            _refuse_fixed(era, later, step, surgery=step in marks[SURGERY] and bool(later.surgery))
        if start == step and later.steps <= step:
            raise InputError(f"steps={later.steps} leaves nothing to train after step {step:,}. Raise steps.")
        if start < later.steps:
            eras[start] = later
    history = {}
    for (_, earlier), (start, later) in itertools.pairwise(eras.items()):
        entry = {key: _value(earlier.to_dict(), key) for key, steps in marks.items() if start in steps}
        entry |= _replaced(earlier.to_dict(), later.to_dict())
        history[start] = {key: value for key, value in entry.items() if key not in _SKIPS}
    newest = eras[max(eras)]
    past = {start: entry for start, entry in history.items() if entry}
    return replace(newest, history=past or None, skip_batches=_skips(trunk, newest, step)).override({})


def planned_changes(config: Config) -> list[int]:
    """The steps after which the config changes what is trained on, or how, and so may move the loss."""
    steps = {*config.growths}
    for (_, earlier), (step, later) in itertools.pairwise(config.phases.items()):
        if not all(under(key, "seed", "rewind") for key in differences(earlier.to_dict(), later.to_dict())):
            steps.add(step)
    for (_, before), (step, after) in itertools.pairwise(mixtures(config).items()):
        if before != after:
            steps.add(step)
    return sorted(steps)


def changes_to_past(stored: dict[str, Any], config: Config, step: int) -> dict[str, tuple[Any, Any]]:
    """Those `differences` from a stored config that would alter its first `step` steps."""
    changed = differences(stored, config.to_dict())
    surgery = bool(config.surgeries or stored.get(SURGERY))
    possible = (
        under(key, "history") or can_change(key, *two, surgery=surgery) for key, two in changed.items()
    )
    if not changed or not all(possible):
        return changed
    tree = to_tree(config)
    for key, value in _replaced(stored, config.to_dict()).items():
        assign(tree, key, value)
    before = from_tree(Config, tree)

    def past(by_step: Mapping[int, Any]) -> dict[int, Any]:
        return {start: value for start, value in by_step.items() if start < step}

    altered = [
        key
        for start in past(before.phases | config.phases)
        for key in differences(before.at(start).to_dict(), config.at(start).to_dict())
        if not under(key, *_RATE, *_SKIPS, "data.train")
    ]
    if any(
        before.learning_rate(done) != config.learning_rate(done) for done in range(min(step, config.steps))
    ):
        altered += _RATE
    # DiLoCo joins its workers at the last step, so there the end of the run is part of its past.
    ended = {one.at(step - 1).steps == step for one in (before, config)}
    if before.steps != config.steps <= step or (config.diloco and len(ended) > 1):
        altered += ["steps"]
    if past(before.skips) != past(config.skips):
        altered += _SKIPS
    if past(before.surgeries).keys() != past(config.surgeries).keys():
        altered += [SURGERY]
    if past(mixtures(before)) != past(mixtures(config)):
        altered += ["data.train"]
    blamed = {key: two for key, two in changed.items() if under(key, *altered)}
    return blamed or (changed if altered else {})


def _replaced(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The overrides that turn the experiment of `now` into that of `before`."""
    changed = differences(before, now)
    retyped = [key.removesuffix(f".{TYPE}") for key in changed if key.endswith(f".{TYPE}")]
    replaced = {}
    for key in changed:
        outer = itertools.accumulate(key.split(".")[:-1], "{}.{}".format)
        absent = [section for section in outer if None in (_value(before, section), _value(now, section))]
        wholes = [section for section in (*_WHOLE, *retyped, *absent) if under(key, section)]
        whole = min(wholes, key=len, default=key)
        value = _value(before, whole)
        replaced[whole] = {TYPE: None} | value if whole in retyped and value else value
    return replaced


def _refuse_fixed(era: Config, later: Config, step: int, *, surgery: bool) -> None:
    fixed = {
        key: f"{key} ({old} → {new})"
        for key, (old, new) in differences(era.to_dict(), later.to_dict()).items()
        if not can_change(key, old, new, surgery=surgery)
    }
    if fixed:
        other = "start a new run from the checkpoint's weights with `train --init-from`"
        if all(under(key, "model") for key in fixed):
            other = "give a `surgery` that makes the new weights (docs/guides/growth.md)"
        raise InputError(
            f"These cannot change from step {step:,} on: {', '.join(fixed.values())}. Leave them out, or "
            f"{other}."
        )


def _with_same_warmup(era: Config, later: Config, changes: Mapping[str, Any]) -> Config:
    """A warm-up that is a share of `steps` would begin again in a much longer run."""
    old, new = era.schedule, later.schedule
    named = {"schedule.warmup", "schedule.warmup_steps"} & flatten(changes).keys()
    ours = isinstance(old, ScheduleConfig) and isinstance(new, ScheduleConfig)
    if named or later.steps == era.steps or not ours or new.warmup_steps is not None:
        return later
    return replace(later, schedule=replace(new, warmup_steps=old.warmup_length(era.steps)))


def _skips(trunk: Config, branch: Config, step: int) -> dict[int, int] | None:
    """The trunk's skips up to `step` stay, whatever replaces the rest."""
    made = {at: batches for at, batches in (trunk.skip_batches or {}).items() if at <= step}
    for at, batches in (branch.skip_batches or {}).items():
        if at <= step and made.get(at) != batches:
            raise InputError(
                f"skip_batches names step {at:,}, which the checkpoint of step {step:,} has already taken. "
                "Branch from an earlier checkpoint."
            )
    return dict(sorted((made | (branch.skip_batches or {})).items())) or None


def _value(tree: Any, key: str) -> Any:
    """The default, if the config was stored before the key was added."""
    for name in key.split("."):
        if not isinstance(tree, dict) or name not in tree:
            return _defaults().get(key)
        tree = tree[name]
    return tree


def _fixed(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in flatten(_bare(without(FREE, Config, config))).items() if key != "derived"
    }


def _bare(tree: Any) -> Any:
    """A class is the same one whether its file runs as a script or is imported."""
    if isinstance(tree, dict):
        return {
            key: str(item).rpartition(":")[2] if key == TYPE else _bare(item) for key, item in tree.items()
        }
    return [_bare(item) for item in tree] if isinstance(tree, list) else tree


@functools.cache
def _defaults() -> dict[str, Any]:
    return _fixed(Config().to_dict())
