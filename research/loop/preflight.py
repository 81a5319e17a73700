"""What should be settled before a job holds many GPUs. `launch` calls this on the login node."""

import shlex
from typing import Any

from treadle.data.chat.options import to_flags
from treadle.data.config import DataConfig
from treadle.data.corpus import unprepared_bytes
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.config.run import Config
from treadle.research.inference.origin import open_frozen
from treadle.research.loop import resume
from treadle.research.loop.corpus import data_options, whole_data
from treadle.research.loop.experiment import Experiment, resolve
from treadle.research.loop.trunk import check_same_trunk, forked, open_trunk
from treadle.research.runs.folder import RunFolder
from treadle.storage import Location, locate
from treadle.storage.outputs import check_outside_checkpoints

RAW_TEXT_LIMIT = 10**9
"""Bytes of raw text that a job on several hosts will prepare by itself."""


def get_ready(config: Config, out: Location, *, several_hosts: bool) -> None:
    """Downloads what training will need, and checks that its data exists."""
    check_outside_checkpoints(out)
    experiment = resolve(resume.as_begun(config, RunFolder(out)), out)
    config, tokenizer = experiment.config, experiment.tokenizer
    fetch_models(experiment)
    if several_hosts:
        refuse_unprepared_for(experiment)
    else:
        # It also finds each path and loads the tokenizer.
        unprepared_bytes(whole_data(config), tokenizer, **data_options(config))


def fetch_models(experiment: Experiment) -> None:
    if experiment.origin:
        experiment.origin.source.fetch()
    for source in open_frozen(experiment.config).values():
        source.fetch()


def get_branch_ready(checkpoint: str, changes: dict[str, Any], out: Location, *, several_hosts: bool) -> None:
    """Also makes the branch's folder, since the trunk may remove the checkpoint while the job is queued."""
    trunk = open_trunk(checkpoint, out)
    check_same_trunk(trunk, out)
    config = trunk.continued(changes)
    with forked(trunk, config, out):
        get_ready(config, locate(out), several_hosts=several_hosts)


def refuse_unprepared_for(experiment: Experiment) -> None:
    refuse_unprepared(whole_data(experiment.config), experiment.tokenizer, **data_options(experiment.config))


def refuse_unprepared(data: DataConfig, tokenizer: Tokenizer | None = None, images: Any = None) -> None:
    """Raises an InputError that gives the `prepare` commands, if there is too much raw text."""
    raw = unprepared_bytes(data, tokenizer, images)
    if raw <= RAW_TEXT_LIMIT:
        return
    named = (*data.sources.values(), *data.validation_sets.values())
    options = _prepare_flags(data, images=bool(images))
    paths = [
        path for path in named if isinstance(path, str) and not (locate(path) / "manifest.json").is_file()
    ]
    commands = [
        shlex.join(["treadle", "prepare", path, "--out", f"prepared/{number}", *options])
        for number, path in enumerate(dict.fromkeys(paths), 1)
    ]
    raise InputError(
        f"Several hosts would idle while {raw / 1e9:.3g} GB of raw text is prepared (the limit is "
        f"{RAW_TEXT_LIMIT / 1e9:g} GB). Prepare it first, then train on the result:\n  "
        + "\n  ".join(commands)
    )


def _prepare_flags(data: DataConfig, *, images: bool) -> list[str]:
    """The arguments with which `prepare` gives the tokens that the run would make itself."""
    flags = ["--tokenizer", data.tokenizer, *to_flags(data.chat)]
    values = [("--text-field", data.text_field), ("--image-field", data.images and data.images.field)]
    values += [("--ignore-field", name) for name in data.ignore_fields]
    for flag, value in values:
        flags += [flag, value] if value else []
    switches = {"--skip-bad": data.skip_bad, "--special-tokens": data.special_tokens, "--images": images}
    switches["--no-strict"] = not data.strict
    return flags + [flag for flag, is_on in switches.items() if is_on]
