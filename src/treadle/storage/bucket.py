"""Storage in a bucket, where objects are written whole and nothing can be renamed."""

import contextlib
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from treadle.storage import Location, cache_folder, each_at_once, storage_of
from treadle.storage.interface import Fence, LeaseFile, Storage, partial_name
from treadle.storage.lease import this_system
from treadle.storage.stores import Stat
from treadle.storage.url import Url

_WRITTEN_LAST = ("config.json", "adapter_config.json", "tokenizer.json")  # In the order of their importance.


class Bucket(Storage):
    remote = True
    lease_seconds = 30.0

    def version(self, status: Stat) -> str:
        return status.version

    def listed(self, path: Url) -> Url:
        return path.listed()

    def files(self, folder: Url) -> list[Url]:
        return list(folder.files())

    def is_taken(self, path: Url) -> bool:
        return path.exists()  # Some stores go on listing a folder for a while after its last object is gone.

    def read_range(self, file: Url, start: int, size: int) -> bytes:
        return file.read_range(start, size)

    def write_whole(self, path: Url, content: bytes) -> None:
        path.write_bytes(content)

    def open_partial(self, scratch: Url, cleanup: ExitStack) -> BinaryIO:
        return cleanup.enter_context(
            tempfile.TemporaryFile()
        )  # It has no name, so even a kill leaves nothing.

    def finish_partial(self, file: BinaryIO, path: Url) -> None:
        path.upload(file)

    def staging(self, out: Url) -> Path:
        return cache_folder("staging") / partial_name(out.name)

    def publish(self, staged: Path, out: Url) -> None:
        """The files without which nothing loads come last."""
        files = storage_of(staged).files(staged)
        last = [file for name in reversed(_WRITTEN_LAST) for file in files if file.name == name]

        def send(file: Path) -> None:
            (out / str(file.relative_to(staged))).upload(file)

        each_at_once(send, [file for file in files if file not in last], 4)
        for file in last:
            send(file)

    def copy_file(self, source: Location, target: Location) -> None:
        if isinstance(source, Path):
            target.upload(source)  # type: ignore[union-attr]
        elif isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            source.download(target)
        elif source.scheme == target.scheme:
            source.copy(target)
        else:
            target.write_bytes(source.read_bytes())

    def remove_tree(self, folder: Url) -> None:
        folder.rmtree()

    def remove_if_empty(self, folder: Url) -> None:
        """A folder goes with its last object."""

    def lease_file(self, path: Url) -> LeaseFile:
        return _Object(path)

    def fence(self, lease_path: Url, token: str) -> Fence:
        return _Conditions()


class _Object(LeaseFile):
    def __init__(self, url: Url) -> None:
        self._url = url

    def read_versioned(self) -> tuple[bytes, str]:
        return self._url.read_versioned()

    def write_if(self, data: bytes, version: str | None) -> str:
        return self._url.write_if(data, version)

    def holder_lives(self, record: dict[str, Any]) -> bool | None:
        is_ours = bool(record.get("system")) and record["system"] == this_system()
        return False if is_ours and not psutil.pid_exists(record["pid"]) else None

    def close(self, *, ours: bool) -> None:
        """The object stays: a delete cannot be conditional, and a late one would remove the next holder's."""


class _Conditions(Fence):
    """Each write is conditional on a version that was read before the lease was confirmed.

    A holder may stall with its request on the way. It fails once a successor has written that object.
    """

    def earlier(self) -> list[Any]:
        return []

    def cut_off(self, earlier: list[Any]) -> None:
        """A successor's own first write of each object does that."""

    def path(self, path: Url) -> Url:
        return path

    def version(self, path: Url) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return path.stat().version
        return None

    def write(self, path: Url, data: bytes, version: str | None) -> None:
        path.write_if(data, version)

    def close(self) -> None:
        """It keeps nothing."""


BUCKET = Bucket()
