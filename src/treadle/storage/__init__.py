"""Files and folders, on a disk or in a bucket.

A location is a `Path`, or a `Url` that has as much of `Path` as makes sense there. Whatever else the two do
differently is a method of `Storage`, which `storage_of` gives. Only a URL imports a bucket's libraries.
"""

import fnmatch
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

from treadle.errors import InputError
from treadle.storage.disk import Disk
from treadle.storage.interface import Storage

if TYPE_CHECKING:
    from treadle.storage.url import Url

T = TypeVar("T")
Location: TypeAlias = Union[Path, "Url"]
_URL = re.compile(r"(?i)[a-z][a-z\d+.-]+:/")  # pathlib and typer fold a URL's two slashes into one.
_DISK = Disk()


def is_url(path: object) -> bool:
    named = isinstance(path, os.PathLike) and not hasattr(path, "scheme")  # A Url refuses `os.fspath`.
    return bool(_URL.match(os.fspath(path) if named else str(path)))  # type: ignore[call-overload]


def locate(path: "str | os.PathLike[str] | Location") -> Location:
    """What a user's path or URL names."""
    if not is_url(path):
        return Path(path).expanduser()
    from treadle.storage.url import Url

    return path if isinstance(path, Url) else Url.parse(os.fspath(path))


def storage_of(location: Location) -> Storage:
    if isinstance(location, Path):
        return _DISK
    from treadle.storage.bucket import BUCKET

    return BUCKET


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


def each_at_once(work: Callable[[T], Any], items: Iterable[T], threads: int = 16) -> list[Any]:
    """The results of `work`, which waits on a store. After a failure, no more of it begins."""
    with ThreadPoolExecutor(threads, "treadle-store") as pool:
        return list(pool.map(work, items))


def cache_folder(name: str) -> Path:
    """The folder for one kind of cached thing, under $TREADLE_CACHE. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "treadle"
    return Path(os.environ.get("TREADLE_CACHE") or default).expanduser().absolute() / name


def listed(path: Location) -> Location:
    """`path`, such that what is derived from it knows names and sizes without a request each."""
    return storage_of(path).listed(path)


def first_entry(folder: Location, *, besides: Iterable[str] = ()) -> str | None:
    """The first name in `folder`. Hidden ones are locks, unfinished writes and desktop litter."""
    names = {entry.name for entry in folder.glob("[!.]*")} - {"lost+found", *besides}
    return next((name for name in sorted(names) if storage_of(folder).is_taken(folder / name)), None)


def read_range(file: Location, start: int, size: int) -> bytes:
    """Fewer bytes at the file's end."""
    return storage_of(file).read_range(file, start, size)


def write_whole(path: Location, content: str | bytes) -> None:
    """Replaces `path` in one move, so that a crash or a full disk leaves the old file or the new one."""
    storage_of(path).write_whole(path, content.encode() if isinstance(content, str) else content)


def copy_file(source: Location, target: Location) -> None:
    storage_of(source if storage_of(source).remote else target).copy_file(source, target)


def copy_tree(source: Any, target: Location, *, skip: str = "") -> None:
    """Files whose names match the pattern `skip` are left out."""
    files = [file for file in storage_of(source).files(source) if not fnmatch.fnmatchcase(file.name, skip)]
    each_at_once(lambda file: copy_file(file, target / str(file.relative_to(source))), files, 4)


def remove_tree(folder: Location) -> None:
    storage_of(folder).remove_tree(folder)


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
