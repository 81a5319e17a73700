"""Paths and URLs, the cache folder, whole-or-nothing writes, and JSON files that carry a format version."""

import json
import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

from treadle.errors import InputError

if TYPE_CHECKING:
    from treadle.buckets.url import Url

T = TypeVar("T")
Location: TypeAlias = Union[Path, "Url"]
"""A local path, or a place in a bucket. `isinstance(location, Path)` tells which."""
_URL = re.compile(r"(?i)[a-z][a-z\d+.-]+:/")  # pathlib and typer fold a URL's two slashes into one.


def is_url(path: object) -> bool:
    named = isinstance(path, os.PathLike) and not hasattr(path, "scheme")  # A Url refuses `os.fspath`.
    return bool(_URL.match(os.fspath(path) if named else str(path)))  # type: ignore[call-overload]


def locate(path: "str | os.PathLike[str] | Location") -> Location:
    """What a user's path or URL names. Only a URL imports anything."""
    if not is_url(path):
        return Path(path).expanduser()
    from treadle.buckets.url import Url

    return path if isinstance(path, Url) else Url.parse(os.fspath(path))


def overlapped(work: Callable[..., T], items: Iterable, remote: bool, at_once: int = 16) -> Iterator[T]:
    """As `map`. For `remote` work, which mostly waits for a bucket, threads keep `at_once` items ahead."""
    if not remote:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(at_once) as pool:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == at_once:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def cache_folder(name: str) -> Path:
    """The folder for one kind of cached thing, under $TREADLE_CACHE. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "treadle"
    return Path(os.environ.get("TREADLE_CACHE") or default).expanduser().absolute() / name


def write_whole(path: Location, content: str | bytes) -> None:
    """Replaces `path` in one move, so that a crash or a full disk leaves the old file or the new one."""
    content = content.encode() if isinstance(content, str) else content
    if not isinstance(path, Path):
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Location, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Location, *, newest_format: int | None = None) -> dict[str, Any]:
    """The JSON object in `path`. With `newest_format`, a file whose "format" is newer is refused."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        value = json.loads(content)  # From bytes, json detects UTF-16 and a byte-order mark.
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
