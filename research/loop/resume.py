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
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.metrics import read_metrics
from treadle.research.sections import TYPE, flatten, without


def stored_experiment(folder: RunFolder) -> dict[str, Any] | None:
    """The folder's config, unless it never took a step: then there is nothing to resume, or to lose."""
    stored = folder.stored_config()
    begun = stored and ((folder.path / "checkpoints").exists() or read_metrics(folder.path))
    return stored if begun else None


def stored_tokenizer(config: Config, folder: RunFolder) -> Tokenizer | None:
    """The run's own copy of a tokenizer that is not on this machine, so that a resume needs no network."""
    name, stored = config.data.tokenizer, stored_experiment(folder)
    if not stored or name != stored["data"]["tokenizer"] or name == "byte" or Path(name).exists():
        return None
    return load_tokenizer(folder.path) if (folder.path / "tokenizer").is_dir() else None


def with_stored_precision(config: Config, folder: RunFolder) -> Config:
    """`auto` is resolved once, so a run keeps its precision on other hardware."""
    stored = stored_experiment(folder)
    return replace(config, precision=stored["precision"]) if stored and config.precision == "auto" else config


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


def check_same_experiment(folder: RunFolder, config: Config, data: dict[str, Any], *, extend: bool) -> None:
    """`data` is the corpus's identity. With `extend`, `steps` may grow."""
    stored = stored_experiment(folder)
    if stored is None:
        return
    changed = differences(stored, config.to_dict())
    if extend and config.steps > stored["steps"]:
        del changed["steps"]
    lines = [f"  {key}: {old} → {new}" for key, (old, new) in changed.items()]
    stored_data = (folder.stored_facts() or {}).get("data", data)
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
