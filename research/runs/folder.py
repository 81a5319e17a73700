"""A run's folder: its config, its lock, and a record of each attempt to train it."""

import contextlib
import datetime
import errno
import json
import logging
import os
import platform
import shutil
import socket
import subprocess
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.group import appears, blind_ranks
from treadle.research.config.records import CONFIG, FACTS, FORMAT, read_record
from treadle.research.runs import lock, secrets
from treadle.research.runs.index import COMMITS
from treadle.storage import Location, first_entry, locate, read_json, storage_of, write_json
from treadle.storage.outputs import check_outside_checkpoints
from treadle.terminal import printable

BRANCH = "branch.json"

_claims: dict[Location, "RunFolder"] = {}


class RunFolder:
    """Anyone may read. To write, each rank calls `claim`, `reserve` and `begin`, and at last `release`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = locate(path).absolute()
        self._storage = storage_of(self.path)
        self.attempt: Path | None = None
        """This attempt's folder on a disk, after `begin`."""
        self.on_takeover: Callable[[], None] = lambda: None
        """Called when this process claims the folder again, to stop the earlier holder's writing."""
        self._lock: lock.Claim | None = None
        self._log = _Log()
        self._made = False
        self._reserved: Location | None = None

    def stored_config(self) -> dict[str, Any] | None:
        return read_record(file, CONFIG) if (file := self.path / "config.json").exists() else None

    def stored_facts(self) -> dict[str, Any] | None:
        """What facts.json holds, or else the newest attempt's copy of it."""
        if (file := self.path / "facts.json").exists():
            return read_record(file, FACTS)
        copies = [file for file in self.path.glob("attempts/*/facts.json") if file.parent.name.isdecimal()]
        return read_record(max(copies, key=lambda file: int(file.parent.name)), FACTS) if copies else None

    def stored_branch(self) -> dict[str, Any] | None:
        """For a branch: the path of its `trunk`, the `step` at which it left, and the trunk's `config`."""
        if not (file := self.path / BRANCH).exists():
            return None
        record = read_record(file, shape := {"trunk": str, "step": int, "config": CONFIG})
        for key in shape.keys() - record.keys():
            raise InputError(f"{file} has no {key}. Fix or restore the file.")
        return record

    def amend(self, changes: dict[str, Any], file: str = "config.json") -> None:
        """Sets top-level keys of a record. It is for rank 0 of the job that holds the folder."""
        with writing(self.path):
            write_record(self.path / file, read_json(self.path / file) | changes)

    def claim(self) -> None:
        """Takes the lock on a folder that is new, empty or a run, and checks that all ranks share it."""
        if earlier := _claims.get(self.path.resolve()):
            try:
                earlier.on_takeover()
            finally:
                earlier.release()
        group.once(self._take_lock)
        self._lock = self._lock or lock.join(self.path)
        _claims[self.path.resolve()] = self
        self._log.attach()
        try:
            self._check_shared()
        except BaseException:
            self.release()
            raise

    def reserve(self) -> Path:
        """The empty folder of the next attempt, on a disk. It is removed again if that never begins."""

        def make() -> str:
            with writing(self.path):
                attempts = self.path / "attempts"
                attempts.mkdir(exist_ok=True)
                numbers = [int(entry.name) for entry in attempts.iterdir() if entry.name.isdecimal()]
                begun = (n for n in sorted(numbers, reverse=True) if any((attempts / str(n)).glob("*")))
                (attempt := attempts / str(next(begun, 0) + 1)).mkdir(exist_ok=True)
                return attempt.name

        if not self._reserved:
            self._reserved = self.path / "attempts" / group.once(make)
            with writing(self.path):
                appears(self._reserved)
                lock.on_disk(self._reserved).mkdir(exist_ok=True)
        return lock.on_disk(self._reserved)

    def begin(self, config: dict[str, Any], facts: dict[str, Any]) -> Path:
        """Stores the config and the facts, and returns the folder of a new attempt, with each rank's log."""
        ranks, attempt = group.gather(_describe_process()), self.reserve()

        def write() -> None:
            with writing(self.path):
                write_record(self.path / "config.json", {"format": FORMAT} | config)
                write_record(self.path / "facts.json", {"format": FORMAT} | facts)
                write_json(attempt / "attempt.json", _describe_attempt() | {"ranks": ranks, "config": config})
                write_json(attempt / "facts.json", {"format": FORMAT} | facts)

        group.once(write)
        self.attempt, self._reserved = attempt, None
        with writing(self.path):
            self._log.write_to(attempt / f"rank-{group.rank()}.log")
        if self._lock and self._storage.remote:
            self._log.send = partial(self._lock.flush, "attempts")
            self._lock.flush()
        return self.attempt

    def release(self) -> None:
        """Gives up the lock. It waits for no other rank, and is harmless to repeat."""
        if _claims.get(self.path.resolve()) is self:
            del _claims[self.path.resolve()]
        reserved, self._reserved = self._reserved, None
        if self._lock:
            if reserved and self._lock.lease:  # NCCL's log of a failure stays, as do earlier attempts.
                self._storage.remove_if_empty(reserved)
                self._storage.remove_if_empty(reserved.parent)
            self._lock.release()
            self._lock = None
            if self._made and not self.attempt:
                self._storage.remove_if_empty(self.path)

    def _take_lock(self) -> None:
        check_outside_checkpoints(self.path)
        try:
            if self.path.is_file():  # A bucket would let a folder have the same name.
                raise FileExistsError(errno.EEXIST, "it is a file")
            self._made = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            # A first attempt may have been killed before it began.
            ours = [COMMITS, "attempts"] if (self.path / "attempts" / "1").is_dir() else [COMMITS]
            if (other := first_entry(self.path, besides=ours)) and self.stored_config() is None:
                raise InputError(
                    f"{self.path} holds {other} and no config.json, so it is not a run. "
                    "Choose a new or empty folder for --out."
                )
            self._lock = lock.take(self.path)
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a run folder: {error.strerror}. Choose another --out."
            ) from None

    def _check_shared(self) -> None:
        if ranks := blind_ranks(self.path):
            host = group.gather(socket.gethostname())[ranks[0]]
            fix = "Put --out on a file system that every host mounts"
            if self._storage.remote:
                fix = "Give all one endpoint"
            raise InputError(
                f"The run folder is not shared: {group.name_ranks(ranks)} (on {host}) cannot see what rank 0 "
                f"wrote in {self.path}. {fix}."
            )


def write_record(path: Location, value: dict[str, Any]) -> None:
    """As `write_json`, for a file that a job which has lost the folder must not replace."""
    secrets.refuse_secrets(value, path)
    lock.write(path, json.dumps(value, indent=2).encode() + b"\n")


@contextlib.contextmanager
def writing(path: Location) -> Iterator[None]:
    """Turns a failure to write under `path` into a short error."""
    try:
        yield
    except OSError as error:
        raise TreadleError(
            f"Cannot write {path}: {error.strerror or error}. Make room or fix it, then repeat the command."
        ) from None


class _Log(logging.Handler):
    """Keeps all that this rank says, until the next run is claimed: the error that ends a job comes last."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._path: Path | None = None
        self._early: deque[str] = deque(maxlen=1000)
        self.send: Callable[[], None] | None = None
        """Puts the log in the run's bucket."""

    def attach(self) -> None:
        logger = logging.getLogger("treadle")
        logger.handlers = [*(other for other in logger.handlers if not isinstance(other, _Log)), self]
        logger.setLevel(logging.INFO)
        logger.propagate = False

    def write_to(self, path: Path) -> None:
        path.write_text("".join(self._early), errors="replace")
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(secrets.redacted(self.format(record))) + "\n"
        if not self._path:
            self._early.append(line)
            return
        with contextlib.suppress(OSError), self._path.open("a", errors="replace") as file:
            file.write(line)  # A full disk is for the next save to report.

    def flush(self) -> None:
        """It is called as a job ends, which a store that does not answer must not put off."""

        def send() -> None:
            with contextlib.suppress(TreadleError, OSError):
                self.send and self.send()

        if self.send:
            with contextlib.suppress(RuntimeError):  # Python may start no thread as it exits.
                (thread := threading.Thread(target=send, name="treadle-log", daemon=True)).start()
                thread.join(3)


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], capture_output=True, timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").rstrip("\n")


def _describe_attempt() -> dict[str, Any]:
    from treadle.parallel.cluster.start import versions

    commit = _git("rev-parse", "HEAD")
    return {
        "format": FORMAT,
        "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": secrets.command(),
        "directory": str(Path.cwd()),
        "versions": versions(),
        "git": commit
        and {"commit": commit, "changed": (_git("status", "--short", "-uno") or "").splitlines()},
        "environment": secrets.settings(),
    }


def _describe_process() -> dict[str, Any]:
    import jax

    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "system": platform.platform(),
        "cpus": os.cpu_count(),
        "devices": jax.local_device_count(),
        "device_kind": jax.local_devices()[0].device_kind,
    }


def check_can_save(run_path: Location) -> None:
    """Each rank writes a file. On a disk it does so as Orbax does: through TensorStore, which needs locks."""
    elsewhere = run_path / "checkpoints"  # It may be a link to another mount.
    folder = elsewhere if elsewhere.is_dir() else run_path
    for rank, (host, cause) in enumerate(group.gather([socket.gethostname(), _failure(folder)])):
        if cause:
            fix = (
                "Checkpoints need file locks. Mount Lustre with flock or localflock, or NFS with a lock "
                "service or nolock, or choose another --out."
                if "lock" in cause.lower()
                else "Fix that, or choose another --out."
            )
            raise InputError(f"Rank {rank} (on {host}) could not save in {folder}: {cause}. {fix}")


def _failure(folder: Location) -> str | None:
    trial = folder / f".trial-{uuid.uuid4().hex}"
    if not isinstance(trial, Path):
        try:
            trial.touch()
            trial.unlink()
        except TreadleError as error:
            return str(error).rpartition(f"{trial}: ")[2].partition(". ")[0]
        return None
    import tensorstore

    try:
        store = tensorstore.KvStore.open({"driver": "file", "path": f"{trial}/"}).result()
        store.write("byte", b"0").result()
    except Exception as error:  # TensorStore picks the class by the system's error number.
        # Its message names the file, and ends with notes in brackets.
        return str(error).replace(f"{trial}/byte.__lock", "byte").replace(f"{trial}/", "").partition(" [")[0]
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    return None
