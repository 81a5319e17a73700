"""Whether a config goes on with the experiment that a run folder holds."""

import functools
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.chat import earlier
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.keys import FREE
from treadle.research.config import Config
from treadle.research.runs.checkpoints import SAVED, saved_steps
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.metrics import read_metrics
from treadle.research.sections import TYPE, flatten, without
from treadle.research.training.schedule import ScheduleConfig


def stored_experiment(folder: RunFolder) -> dict[str, Any] | None:
    """The folder's config, unless it never took a step: then there is nothing to resume, or to lose."""
    stored = folder.stored_config()
    begun = stored and ((folder.path / "checkpoints").exists() or read_metrics(folder.path))
    if not stored or not begun:
        return None
    defaults = Config().to_dict()
    return defaults | stored | {key: defaults[key] | stored.get(key, {}) for key in ("data", "schedule")}


def stored_tokenizer(config: Config, folder: RunFolder) -> Tokenizer | None:
    """The run's own copy of a tokenizer that is not on this machine, so that a resume needs no network."""
    name, stored = config.data.tokenizer, stored_experiment(folder)
    if not stored or name != stored["data"]["tokenizer"] or name == "byte" or Path(name).exists():
        return None
    return load_tokenizer(folder.path) if (folder.path / "tokenizer").is_dir() else None


def with_stored_choices(config: Config, folder: RunFolder, *, extend: bool) -> Config:
    """`config` with what the run settled once: its precision, and on an extension its warm-up."""
    stored = stored_experiment(folder)
    if not stored:
        return config
    if config.precision == "auto":
        config = replace(config, precision=stored["precision"])
    extended = "schedule.warmup_steps" in (stored.get("derived") or [])
    if config.schedule.warmup_steps is None and (extended or (extend and config.steps > stored["steps"])):
        config = replace(config, schedule=replace(config.schedule, warmup_steps=_warmup_run(stored)))
    return config


def _warmup_run(stored: dict[str, Any]) -> int:
    schedule = ScheduleConfig(
        warmup=stored["schedule"]["warmup"], warmup_steps=stored["schedule"]["warmup_steps"]
    )
    return schedule.warmup_length(stored["steps"])


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """What a config's dictionary says of the experiment: by dotted key, the values that are not defaults.

    A key that a run does not store was added after it began, with a default that changes nothing.
    """
    defaults = _defaults()
    return {key: value for key, value in _fixed(config).items() if value != defaults.get(key)}


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys in which two configs' dictionaries describe different experiments, with both values."""
    old, new = _defaults() | settings(before), _defaults() | settings(now)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _fixed(config: dict[str, Any]) -> dict[str, Any]:
    # A class is the same one whether its file runs as a script or is imported.
    return {
        key: str(value).rpartition(":")[2] if key.endswith(f".{TYPE}") else value
        for key, value in flatten(without(FREE, Config, config)).items()
        if key != "derived"
    }


@functools.cache
def _defaults() -> dict[str, Any]:
    return _fixed(Config().to_dict())


def check_same_experiment(folder: RunFolder, config: Config, data: dict[str, Any], *, extend: bool) -> int:
    """`data` is the corpus's identity. With `extend`, `steps` may grow. Returns the stored `steps`."""
    stored = stored_experiment(folder)
    if stored is None:
        return config.steps
    _check_checkpoints_remain(folder, stored["steps"])
    changed = differences(stored, config.to_dict())
    if extend and config.steps > stored["steps"]:
        del changed["steps"]
    if config.schedule.warmup_steps == _warmup_run(stored):
        changed.pop("schedule.warmup_steps", None)
    lines = [f"  {key}: {old} → {new}" for key, (old, new) in changed.items()]
    stored_data = (folder.stored_facts() or {}).get("data", {})
    if not stored_data.keys() >= {"tokenizer", "train", "validation"}:
        raise InputError(
            f"{folder.path} has lost the data's hashes in facts.json, so a resume might be on other data. "
            "Restore that file. If you are sure of the data, copy it from a new run of this command."
        )
    lines += [
        f"  data.{part}: not the same content as before ({stored['data'][part] or 'the default'})"
        for part in ("tokenizer", "train", "validation")
        if stored_data[part] != data[part]
    ]
    if lines:
        raise InputError(
            f"{folder.path} holds a different experiment:\n" + "\n".join(lines) + "\n"
            f"{earlier.advice(stored_data, data)}"
            "To start afresh, choose another --out. To train longer, raise steps and add --extend. "
            f"To branch from its weights, use --init-from {shlex.quote(str(folder.path))} with another --out."
        )
    return stored["steps"]


def _check_checkpoints_remain(folder: RunFolder, steps: int) -> None:
    """A run that died before its first save starts again. One whose checkpoints were deleted must not."""
    if saved_steps(folder.path):
        return
    # Runs of the first release have no SAVED file, but their metrics show whether they finished.
    last = [row for row in read_metrics(folder.path) if row["step"] == steps]
    ended_well = last and not any(row.get("skipped") or row.get("eval_loss", 0) is None for row in last)
    died_saving = (folder.path / "checkpoints").exists() and not any("eval_loss" in row for row in last)
    if (folder.path / SAVED).exists() or (ended_well and not died_saving):
        raise InputError(
            f"The checkpoints of {folder.path} are gone, and starting again would overwrite its metrics. "
            "Restore checkpoints/ to go on. To start afresh, choose another --out or delete the whole folder."
        )
