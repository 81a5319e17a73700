"""What should be settled before a job holds many GPUs. `launch` calls this too, so it does not import JAX."""

import shlex
from pathlib import Path

from treadle.data.config import DataConfig
from treadle.data.corpus import unprepared_bytes
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError

RAW_TEXT_LIMIT = 10**9
"""Bytes of raw text that a job on several hosts will prepare by itself."""


def refuse_unprepared(data: DataConfig, tokenizer: Tokenizer | None = None) -> None:
    """Raises with the `prepare` commands if there is too much raw text. It also fetches the tokenizer."""
    raw = unprepared_bytes(data, tokenizer)
    if raw <= RAW_TEXT_LIMIT:
        return
    train = [source.path for source in data.train.values()] if isinstance(data.train, dict) else [data.train]
    validation = data.validation.values() if isinstance(data.validation, dict) else [data.validation]
    options = ["--tokenizer", data.tokenizer, *["--skip-bad"] * data.skip_bad]
    options += ["--text-field", data.text_field] if data.text_field else []
    paths = [path for path in (*train, *validation) if path and not Path(path, "manifest.json").is_file()]
    commands = [
        shlex.join(["treadle", "prepare", path, "--out", f"prepared/{number}", *options])
        for number, path in enumerate(dict.fromkeys(paths), 1)
    ]
    raise InputError(
        f"Several hosts would idle while {raw / 1e9:.3g} GB of raw text is prepared (the limit is "
        f"{RAW_TEXT_LIMIT / 1e9:g} GB). Prepare it first, then train on the result:\n  "
        + "\n  ".join(commands)
    )
