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
    """`config` with what the run settled once: its precision, its gates, and on an extension its warm-up."""
    stored = stored_experiment(folder)
    if not stored:
        return config
    if config.precision == "auto":
        config = replace(config, precision=stored["precision"])
    if (
        stored["model"].get("normalize_gates") is not None
        and getattr(config.model, "normalize_gates", 0) is None
    ):
        config = replace(
            config, model=replace(config.model, normalize_gates=stored["model"]["normalize_gates"])
        )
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


def check_same_frozen(folder: RunFolder, fingerprints: dict[str, str]) -> None:
    """An objective's frozen models are read from where they lie, and may have trained on meanwhile."""
    stored = (folder.stored_facts() or {}).get("frozen", {}) if stored_experiment(folder) else {}
    for name in (name for name, now in fingerprints.items() if stored.get(name, now) != now):
        raise InputError(
            f"The objective's {name} has other weights than {folder.path} began with. Restore them, or "
            "choose another --out. To pin a run that is still training, name a copy of it."
        )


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
