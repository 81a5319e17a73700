"""Whether a config goes on with the experiment that a run folder holds."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.cache import earlier_tokens
from treadle.data.source import same_content
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.keys import field_types
from treadle.migrations import released_values
from treadle.parallel.cluster import group
from treadle.research.config.run import RATE, TOKENIZER, Config, with_rate_chosen
from treadle.research.config.sections import from_tree, spell
from treadle.research.inference.origin import STARTING
from treadle.research.loop import identity
from treadle.research.loop.changes import changes_to_past, continued, differences, left_at_default, under
from treadle.research.loop.corpus import mixtures
from treadle.research.loop.identity import HALTED, UNKNOWN
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.index import SAVED, saved_steps
from treadle.research.runs.metrics import read_metrics
from treadle.terminal import say

EARLIER_DATA = "earlier_data"
"""A key of the facts of a run that gains tokens: what `data` is under each earlier tokenizer."""
ADD_A_SOURCE = "To bring in other data, add a source beside the old one: data.train.NAME.path=PATH for each."


def stored_experiment(folder: RunFolder) -> dict[str, Any] | None:
    """The folder's config, unless it never took a step: then there is nothing to resume, or to lose."""
    stored = folder.stored_config()
    begun = stored and ((folder.path / "checkpoints").exists() or read_metrics(folder.path))
    if not stored or not begun:
        return None
    defaults = Config().to_dict()
    return defaults | stored | {"data": defaults["data"] | stored.get("data", {})}


def stored_tokenizer(config: Config, folder: RunFolder) -> Tokenizer | None:
    """The run's own copy of a tokenizer that is not on this machine, so that a resume needs no network."""
    name, stored = config.data.tokenizer, stored_experiment(folder)
    if not stored or name != stored["data"]["tokenizer"] or name == "byte" or Path(name).exists():
        return None
    return load_tokenizer(folder.path) if (folder.path / "tokenizer").is_dir() else None


def as_begun(config: Config, folder: RunFolder) -> Config:
    """`config` less the new defaults that the run began without, since its command cannot have named them."""
    kept = left_at_default(config, released_values(stored_experiment(folder) or {}))
    if not kept:
        return config
    say(f"The run keeps what it began with: {', '.join(f'{key}={spell(kept[key])}' for key in kept)}.")
    return config.override(kept)


def with_stored_choices(config: Config, folder: RunFolder, *, extend: bool) -> Config:
    """`config` with what the run has settled: its defaults, precision, gates, history and rewinds.

    A longer `steps` under `extend`, and another `rewind` policy, join the history at the run's step.
    """
    stored = stored_experiment(folder)
    if not stored:
        return config
    config = as_begun(config, folder)
    if RATE in stored["init_overrides"]:
        config = with_rate_chosen(config)
    if config.precision == "auto":
        config = replace(config, precision=stored["precision"])
    if (
        stored["model"].get("normalize_gates") is not None
        and getattr(config.model, "normalize_gates", 0) is None
    ):
        config = replace(
            config, model=replace(config.model, normalize_gates=stored["model"]["normalize_gates"])
        )
    step = group.once(lambda: _steps_taken(folder))
    config = _with_stored_history(config, stored, step)
    from_now = ["steps"] if extend and config.steps > stored["steps"] else []
    if config.to_dict()["rewind"] != stored["rewind"]:
        from_now.append("rewind")
    if not from_now or (step >= config.steps):
        return config
    before = replace(config, **{key: _stored_value(stored, key) for key in from_now})
    return continued(before, step, {key: getattr(config, key) for key in from_now})


def _with_stored_history(config: Config, stored: dict[str, Any], step: int) -> Config:
    """So that the command which began a run still resumes it, after an extension or a rewind."""
    given, rewinds = config.history or {}, _stored_value(stored, "rewinds")
    entries = (_stored_value(stored, "history") or {}).items()
    past = {at: entry | given.get(at, {}) for at, entry in entries if at <= step}
    config = replace(config, history=dict(sorted((given | past).items())) or None)
    if rewinds[: len(config.rewinds)] == config.rewinds:
        config = replace(config, rewinds=rewinds)
    pinned = [*(stored.get("derived") or []), *(key for entry in past.values() for key in entry)]
    if "schedule.warmup_steps" in pinned and getattr(config.schedule, "warmup_steps", 0) is None:
        kept = stored["schedule"].get("warmup_steps")
        config = replace(config, schedule=replace(config.schedule, warmup_steps=kept))
    return config


def _stored_value(stored: dict[str, Any], key: str) -> Any:
    return from_tree(field_types(Config)[key], stored[key], key)


def _steps_taken(folder: RunFolder) -> int:
    """The past that a resume must leave alone. Without a checkpoint, the metrics still record one."""
    return int(max(saved_steps(folder.path) or (row["step"] for row in read_metrics(folder.path)), default=0))


def check_same_experiment(
    folder: RunFolder, config: Config, *identities: dict[str, Any], extend: bool
) -> int:
    """Refuses what would alter the run's past, or what only a run that has begun may go on with.

    `identities` has the data's hashes under each tokenizer. Returns the stored `steps`.
    """
    stored = stored_experiment(folder)
    if stored is None:
        config.check_can_begin()
        return config.steps
    _check_checkpoints_remain(folder, stored["steps"])
    step = max(1, _steps_taken(folder))
    lines = [f"  {key}: {old} → {new}" for key, (old, new) in changes_to_past(stored, config, step).items()]
    facts = folder.stored_facts() or {}
    if not facts.get("data", {}).keys() >= {"tokenizer", "train", "validation"}:
        raise InputError(
            f"{folder.path} has lost the data's hashes in facts.json, so a resume might be on other data. "
            "Restore that file. If you are sure of the data, copy it from a new run of this command."
        )
    stored_data, data = comparable_data(facts, identities, config, step)
    altered = altered_data(stored_data, data, config, step)
    lines += [
        f"  data.{part}: not the same content as before ({stored['data'][part] or 'the default'})"
        for part in altered
    ]
    more = f"{ADD_A_SOURCE} " if "train" in altered else ""
    if lines and (begun := folder.stored_branch()) and begun["step"] == step:
        listed = "\n".join(lines)
        raise InputError(
            f"A branch at step {step:,} cannot make these changes:\n{listed}\n{more}Leave them out."
        )
    if lines:
        name = shlex.quote(str(folder.path))
        raise InputError(
            f"{folder.path} holds a different experiment:\n" + "\n".join(lines) + "\n"
            f"{earlier_tokens(stored_data, data)}{more}"
            "To start afresh, choose another --out. To train longer, raise steps and add --extend. "
            f"To change it from its last step on, use `treadle branch {name} KEY=VALUE --out NEW`. "
            f"To keep only its weights, use --init-from {name} with another --out."
        )
    unsaid = ["history", "steps", "schedule.warmup_steps"] if extend else ["history"]
    for key, (old, new) in differences(stored, config.to_dict()).items():
        if not under(key, *unsaid):
            say(f"After step {step:,}, {key} changes: {old} → {new}.")
    return stored["steps"]


def comparable_data(
    facts: dict[str, Any], identities: Sequence[dict[str, Any]], config: Config, step: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data's hashes in a run's `facts` and now, both under the tokenizer that took `step`."""
    later = sum(change >= step for change in config.changes_of(TOKENIZER))
    now = identities[max(len(identities) - 1 - later, 0)]
    same = (data for data in facts.get(EARLIER_DATA, ()) if data["tokenizer"] == now["tokenizer"])
    return next(same, facts["data"]), now


def altered_data(stored: dict[str, Any], now: dict[str, Any], config: Config, step: int) -> list[str]:
    """Sources and validation sets may be added, and a source that has given no row yet may be replaced."""
    drawn = {name for start, weights in mixtures(config).items() if start < step for name in weights}
    unused = stored["train"].keys() - drawn
    held_out = unused if config.data.validation is None else set()
    kept = {"train": drawn, "validation": stored["validation"].keys() - held_out}
    altered = ["tokenizer"] if stored["tokenizer"] != now["tokenizer"] else []
    return altered + [
        part
        for part, names in kept.items()
        if not all(same_content(stored[part].get(name), now[part].get(name)) for name in names)
    ]


def identity_from_now(
    folder: RunFolder, config: Config, *, accept: bool, base: str | None = None
) -> dict[str, Any]:
    """The facts that `identity` describes, for the steps to come. A new run has no `start` yet.

    It refuses a change that the user does not `accept`. Mending a function that halted the run needs no word.
    """
    now, step = identity.own_parts(config), max(saved_steps(folder.path), default=None)
    stored = folder.stored_facts() or {}
    if step is None:
        return now
    past = [change | {"step": min(change["step"], step)} for change in stored.get("changes", ())]
    other = [] if folder.stored_branch() else identity.other_start(config, stored.get("start"), base)
    other = [what for what in other if not any(what in change["what"] for change in past)]
    if other and config.wrapper:  # It holds the whole of its base.
        say(f"{config.init_from} has changed. The run keeps its own copy of the weights that it began with.")
        other = []
    mended = identity.functions_of(config) if stored.get(HALTED) else ()
    if (refused := identity.edits(stored, now, besides=mended) + other) and not accept:
        begun = folder.stored_branch()
        run = begun["trunk"] if begun and begun["step"] == step else folder.path
        raise InputError(
            f"Since {run} reached step {step:,}, this has changed: {', '.join(refused)}. "
            "To start afresh, train in another --out. To go on, undo the change, or add --accept-changes "
            "(in Python, accept_changes=True), which records it."
        )
    if changed := identity.edits(stored, now) + other:
        past.append({"step": step, "what": changed})
    kept = {key: stored[key] for key in ("start", UNKNOWN) if key in stored} | (
        {"changes": past} if past else {}
    )
    if "code" not in stored and (now["code"] or config.init_from):
        kept[UNKNOWN] = step
    return now | kept | {"tasks": stored.get("tasks", {}) | now["tasks"]}


def check_same_frozen(folder: RunFolder, fingerprints: dict[str, str]) -> None:
    """An objective's frozen models are read from where they lie, and may have trained on meanwhile."""
    stored = (folder.stored_facts() or {}).get("frozen", {}) if stored_experiment(folder) else {}
    for name in (name for name, now in fingerprints.items() if stored.get(name, now) != now):
        began = "its trunk" if folder.stored_branch() else folder.path
        if STARTING in (stored[name], fingerprints[name]):
            raise InputError(
                f"objective.{name} cannot be set or unset after {began} began. Leave it as it was."
            )
        raise InputError(
            f"The objective's {name} has other weights than {began} began with. Restore them, or "
            "start a new run. To pin a run that is still training, name a copy of it."
        )


def _check_checkpoints_remain(folder: RunFolder, steps: int) -> None:
    """A run that died before its first save starts again. One whose checkpoints were deleted must not."""
    if saved_steps(folder.path):
        return
    # Runs of the first release have no SAVED file, but their metrics show whether they finished.
    last = [row for row in read_metrics(folder.path) if row["step"] == steps]
    ended_well = last and not any(row.get("skipped") or row.get("eval_loss", 0) is None for row in last)
    validates = (folder.stored_facts() or {}).get("data", {}).get("validation")
    saving = validates or (folder.path / "checkpoints").exists()
    died_saving = saving and not any("eval_loss" in row for row in last)
    if (folder.path / SAVED).exists() or (ended_well and not died_saving):
        raise InputError(
            f"The checkpoints of {folder.path} are gone, and starting again would overwrite its metrics. "
            "Restore checkpoints/ to go on. To start afresh, choose another --out or delete the whole folder."
        )
