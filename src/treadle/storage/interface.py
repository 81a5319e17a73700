"""What a disk and a bucket do differently. `Disk` and `Bucket` implement it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO


class LeaseFile(ABC):
    """The small file in which a `Lease` is kept, and that only conditional writes change."""

    @abstractmethod
    def read_versioned(self) -> tuple[bytes, str]:
        """Its content and version. Raises FileNotFoundError if there is none."""

    @abstractmethod
    def write_if(self, data: bytes, version: str | None) -> str:
        """Writes if it has `version`, or for None is absent, and gives the new one. Else raises Conflict."""

    @abstractmethod
    def holder_lives(self, record: dict[str, Any]) -> bool | None:
        """Whether the process that wrote `record` is alive, or None where only time can tell."""

    @abstractmethod
    def close(self, *, ours: bool) -> None:
        """Ends this process's use of it. `ours` says that it holds our record, marked as released."""


class Fence(ABC):
    """Keeps a holder that stalled, and has lost its lease, from changing the folder that the lease is in."""

    @abstractmethod
    def earlier(self) -> list[Any]:
        """What `cut_off` must be given to stop every earlier holder."""

    @abstractmethod
    def cut_off(self, earlier: list[Any]) -> None: ...

    @abstractmethod
    def path(self, path: Any) -> Any:
        """The name by which to rename or remove `path`, once the lease is confirmed."""

    @abstractmethod
    def version(self, path: Any) -> str | None:
        """What `write` needs to know of `path` from before the lease is confirmed."""

    @abstractmethod
    def write(self, path: Any, data: bytes, version: str | None) -> None:
        """Replaces `path` once the lease is confirmed. Raises Conflict if a successor may have come since."""

    @abstractmethod
    def close(self) -> None: ...


class Storage(ABC):
    """Each method takes locations of its own kind, unless it says otherwise."""

    remote: bool
    """Whether each access is a request, which is slow and worth overlapping with others."""
    lease_seconds: float
    """How long a lease outlasts its holder's last sign of life, by default."""

    @abstractmethod
    def version(self, status: Any) -> Hashable:
        """From a file's `stat()`, a value that changes whenever the file does."""

    @abstractmethod
    def listed(self, path: Any) -> Any: ...

    @abstractmethod
    def files(self, folder: Any) -> list[Any]:
        """Every file below `folder`, by name."""

    @abstractmethod
    def is_taken(self, path: Any) -> bool:
        """Whether anything has this name, even a link that leads nowhere."""

    @abstractmethod
    def read_range(self, file: Any, start: int, size: int) -> bytes: ...

    @abstractmethod
    def write_whole(self, path: Any, content: bytes) -> None: ...

    @abstractmethod
    def open_partial(self, scratch: Any, cleanup: ExitStack) -> BinaryIO:
        """A local file to fill, for `finish_partial`. `cleanup` removes it if it is never finished."""

    @abstractmethod
    def finish_partial(self, file: BinaryIO, path: Any) -> None:
        """Makes `file` appear whole at `path`."""

    @abstractmethod
    def staging(self, out: Any) -> Path:
        """A new name for a local folder to fill, which `publish` then makes into `out`."""

    @abstractmethod
    def publish(self, staged: Path, out: Any) -> None:
        """Until it is done, nothing can be loaded from `out`."""

    @abstractmethod
    def copy_file(self, source: Any, target: Any) -> None:
        """One of the two may be on a disk."""

    @abstractmethod
    def remove_tree(self, folder: Any) -> None: ...

    @abstractmethod
    def remove_if_empty(self, folder: Any) -> None: ...

    @abstractmethod
    def lease_file(self, path: Any) -> LeaseFile: ...

    @abstractmethod
    def fence(self, lease_path: Any, token: str) -> Fence:
        """For the holder of the lease in `lease_path`, which `token` names."""


def partial_name(name: str) -> str:
    """A hidden name that no other writer has, for what will be `name` once it is whole."""
    return f".{name}.{uuid.uuid4().hex[:12]}.partial"
