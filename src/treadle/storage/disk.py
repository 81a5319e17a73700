"""Storage on a file system, which several hosts may share."""

import contextlib
import fcntl
import glob
import os
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from treadle.errors import Conflict
from treadle.storage.interface import Fence, LeaseFile, Storage, partial_name


class Disk(Storage):
    remote = False
    lease_seconds = 10.0

    def version(self, status: os.stat_result) -> tuple[int, int]:
        return status.st_mtime_ns, status.st_ctime_ns  # The second moves even when a copy keeps the first.

    def listed(self, path: Path) -> Path:
        return path

    def files(self, folder: Path) -> list[Path]:
        return sorted(path for path in folder.rglob("*") if path.is_file())

    def is_taken(self, path: Path) -> bool:
        return os.path.lexists(path)

    def read_range(self, file: Path, start: int, size: int) -> bytes:
        with file.open("rb") as opened:
            opened.seek(start)
            return opened.read(size)

    def write_whole(self, path: Path, content: bytes) -> None:
        with ExitStack() as cleanup:
            file = self.open_partial(path.parent, cleanup)
            file.write(content)
            self.finish_partial(file, path)

    def open_partial(self, scratch: Path, cleanup: ExitStack) -> BinaryIO:
        path = scratch / partial_name("file")
        cleanup.callback(path.unlink, missing_ok=True)
        return cleanup.enter_context(path.open("wb"))

    def finish_partial(self, file: BinaryIO, path: Path) -> None:
        file.flush()
        os.fsync(file.fileno())
        Path(file.name).replace(path)

    def staging(self, out: Path) -> Path:
        return out.with_name(partial_name(out.name))

    def publish(self, staged: Path, out: Path) -> None:
        staged.rename(out)

    def copy_file(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)

    def remove_tree(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def remove_if_empty(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            folder.rmdir()

    def lease_file(self, path: Path) -> LeaseFile:
        return _LockedFile(path)

    def fence(self, lease_path: Path, token: str) -> Fence:
        return _Gate(lease_path, token)


class _LockedFile(LeaseFile):
    """Its holder keeps a flock on it, which the kernel drops when a process dies.

    Lustre and NFS are often mounted so that a flock holds on one host only, or not at all. There, a write's
    condition can race with another's, and the `_Gate` is what keeps two holders from both committing.
    """

    _SIZE = 512  # Every record is padded to this, so that one write replaces it whole.

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, -1

    def read_versioned(self) -> tuple[bytes, str]:
        content = self._path.read_bytes()  # Opening anew makes NFS fetch it anew.
        return content, content.hex()

    def write_if(self, data: bytes, version: str | None) -> str:
        try:
            if version is None:
                self._open(os.O_CREAT | os.O_EXCL, fcntl.LOCK_EX)  # It waits only for a glance at the lock.
            else:
                if self._descriptor < 0:
                    self._open(0, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_same_file = os.path.samestat(os.fstat(self._descriptor), self._path.stat())
                if not is_same_file or self.read_versioned()[1] != version:
                    raise FileExistsError
        except (FileExistsError, BlockingIOError, FileNotFoundError):
            if version is None and not self._path.parent.is_dir():
                raise
            raise Conflict(f"Cannot write {self._path}: another process has written it.") from None
        data = data.ljust(self._SIZE)
        os.pwrite(self._descriptor, data, 0)
        os.fsync(self._descriptor)
        return data.hex()

    def holder_lives(self, record: dict[str, Any]) -> bool | None:
        self.close(ours=False)  # An earlier try may have left this process with the flock.
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # It is gone, or this file system has no flock.
            return None
        return False if record.get("holder", "").endswith(f" on {socket.gethostname()}") else None

    def close(self, *, ours: bool) -> None:
        if ours:
            self._path.unlink(missing_ok=True)
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _open(self, flags: int, lock: int) -> None:
        descriptor = os.open(self._path, os.O_RDWR | flags, 0o666)
        try:
            fcntl.flock(descriptor, lock)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError:
            pass  # This file system has no flock.
        self.close(ours=False)
        self._descriptor = descriptor


class _Gate(Fence):
    """An empty folder beside the lease. Its holder names every path that it changes as GATE/../PATH.

    A successor removes the gate. From then on no such path leads anywhere, wherever the holder had stalled.
    """

    def __init__(self, lease_path: Path, token: str) -> None:
        self._lease_path = lease_path
        self._gate = lease_path.with_name(f"{lease_path.name}-{token}")
        self._gate.mkdir()

    def earlier(self) -> list[Path]:
        gates = self._gate.parent.glob(f"{glob.escape(self._lease_path.name)}-*")
        return [gate for gate in gates if gate != self._gate]

    def cut_off(self, earlier: list[Path]) -> None:
        for gate in earlier:
            with contextlib.suppress(FileNotFoundError):
                gate.rmdir()

    def path(self, path: Path) -> Path:
        return self._gate / ".." / path.absolute().relative_to(self._gate.parent)

    def version(self, path: Path) -> None:
        return None

    def write(self, path: Path, data: bytes, version: str | None) -> None:
        with ExitStack() as cleanup:
            file = Disk().open_partial(path.parent, cleanup)
            file.write(data)
            try:
                Disk().finish_partial(file, self.path(path))
            except FileNotFoundError:
                raise Conflict(f"Cannot write {path}: another process has taken its folder.") from None

    def close(self) -> None:
        Disk().remove_if_empty(self._gate)
