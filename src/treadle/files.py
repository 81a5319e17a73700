"""The cache folder, whole-or-nothing writes, and JSON files that carry a format version."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from treadle.errors import InputError


def cache_folder(name: str) -> Path:
    """The folder for one kind of cached thing, under $TREADLE_CACHE. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "treadle"
    return Path(os.environ.get("TREADLE_CACHE") or default).expanduser().absolute() / name


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces `path` in one move, so that a crash or a full disk leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, *, newest_format: int | None = None) -> dict[str, Any]:
    """The JSON object in `path`. With `newest_format`, a file whose "format" is newer is refused."""
    try:
        value = json.loads(path.read_bytes())  # From bytes, json detects UTF-16 and a byte-order mark.
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Fix or restore the file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Fix or restore the file.")
    if newest_format is not None:
        version = value.get("format")
        if not isinstance(version, int):
            raise InputError(f'{path} has no "format" number, so Treadle did not write it. Check the path.')
        if version > newest_format:
            raise InputError(
                f"{path} has format {version}, and this Treadle reads up to {newest_format}. Upgrade Treadle."
            )
    return value
