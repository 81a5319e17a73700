"""Fills in what an older release did not store, so that a stored run goes on as it began.

A key that is added to the config needs a row here if its default is not what earlier releases did, or if
it lies in a section that may be absent, such as `objective` or `lora`.
"""

import copy
from typing import Any

ADDED: dict[str, Any] = {
    "data.max_lost": 1.0,
    "data.score_leaked": True,
    "data.strict": False,
    "eval.delimiter": "",
    "model.longrope.by_text": False,
    "rewind.settle": 0,
}
"""By dotted key: the value that a stored config without that key stands for."""

ADDED_TO_OBJECTIVES: dict[str, dict[str, Any]] = {
    "dpo": {"exact_policy": False, "auxiliary": True},
    "grpo": {"exact_policy": False, "auxiliary": True, "max_ties": 0}
    | {"chat": False, "concurrency": 0, "mask_truncated": False, "share_prompts": False},
    "distill": {"chat": False, "on_policy": False, "rollout_temperature": 1.0},
}
"""The same for the keys of each built-in objective, by its name."""

ADDED_WITH_OWN_PARTS: dict[str, Any] = {"optimizer_view": "stored"}
"""The same for keys that matter only where the model or the optimizer has a class of the user's."""

ADDED_WITH_INIT_FROM: dict[str, Any] = {"init_replays": True}
"""And for those that matter only to a run that starts from a trained model."""


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A copy of a stored config of any release, in today's keys."""
    config = copy.deepcopy(stored)
    _unname_our_sections(config.get("model"))
    if "data.max_lost" in missing(config):  # The same release began to note who chose the rate.
        _mark_the_rate(config)
    if missing(config):
        _fill(config)
        history = config.get("history")
        for entry in history.values() if isinstance(history, dict) else ():
            if isinstance(entry, dict):  # It may hold a whole section, which the same release stored.
                _fill(entry)
    _keep_a_lone_gate(config.get("model"))
    config.pop("fallback", None)  # A second layout, which the run did not use.
    return config


def missing(stored: dict[str, Any]) -> dict[str, Any]:
    """The added keys that a stored config lacks, each with the value that it stands for."""
    lacking = {}
    for key, value in _rows(stored).items():
        section, name = _place(stored, key)
        if section and name not in section:
            lacking[key] = value
    return lacking


def released_values(stored: dict[str, Any]) -> dict[str, Any]:
    """The added keys in which an upgraded config does what the releases before them did."""
    held = {}
    for key, value in _rows(stored).items():
        section, name = _place(stored, key)
        if name in section and section[name] == value:
            held[key] = value
    return held


def idle_keys(config: dict[str, Any]) -> set[str]:
    """The added keys that have no effect on this config, whatever a sweep has set them to."""
    return {*ADDED_WITH_OWN_PARTS, *ADDED_WITH_INIT_FROM} - _rows(config).keys()


def _fill(config: dict[str, Any]) -> None:
    for key, value in missing(config).items():
        section, name = _place(config, key)
        section[name] = value


def _mark_the_rate(config: dict[str, Any]) -> None:
    """Earlier releases trained the model of `init_from` at any rate, and did not note who chose it."""
    chosen = config.get("init_overrides", [])
    if config.get("init_from") and isinstance(chosen, list):
        config["init_overrides"] = [*chosen, "optim.lr"]


def _unname_our_sections(model: Any) -> None:
    """In `pattern` and `prefix`, a section such as `delta` was stored as if its class were the user's."""
    lists = [model.get(name) for name in ("prefix", "pattern")] if isinstance(model, dict) else []
    for entry in (entry for entries in lists if isinstance(entries, list) for entry in entries):
        for section in entry.values() if isinstance(entry, dict) else ():
            if isinstance(section, dict) and str(section.get("type")).startswith("treadle.research.model."):
                del section["type"]


def _keep_a_lone_gate(model: Any) -> None:
    """Format 1 scaled even a lone gate to 1."""
    if (
        isinstance(model, dict)
        and "balance_loss" in model
        and model.get("experts")
        and model.get("top_k") == 1
    ):
        model.setdefault("normalize_gates", True)


def _rows(config: dict[str, Any]) -> dict[str, Any]:
    objective = config.get("objective")
    name = str(objective.get("name")) if isinstance(objective, dict) else ""
    rows = ADDED | {f"objective.{key}": value for key, value in ADDED_TO_OBJECTIVES.get(name, {}).items()}
    is_whole = "steps" in config and "seed" in config and "data" in config  # An entry of `history` is not.
    has_own = is_whole and names_a_class([config.get("model"), config.get("optim")])
    if has_own:
        rows |= ADDED_WITH_OWN_PARTS
    return rows | ADDED_WITH_INIT_FROM if config.get("init_from") else rows


def names_a_class(tree: Any) -> bool:
    if isinstance(tree, dict):
        return "type" in tree or names_a_class(list(tree.values()))
    return isinstance(tree, list) and any(map(names_a_class, tree))


def _place(config: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The section that holds a dotted key, and the key's name in it.

    The section is empty if it is absent, or is of the user's own class, which need not have our keys.
    """
    *parents, name = key.split(".")
    section = config
    for parent in parents:
        inner = section.get(parent)
        section = inner if isinstance(inner, dict) else {}
    is_foreign = "type" in section and parents != ["objective"]
    return ({} if is_foreign else section), name
