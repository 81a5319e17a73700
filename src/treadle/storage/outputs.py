"""Writes to a path that the user named, which may already hold something of theirs.

A command replaces only what the same command wrote. It knows that by the content, so the answer holds for a
copy, and in a bucket. And no command writes among a run's checkpoints.
"""

import re
from dataclasses import dataclass

from treadle.errors import InputError, TreadleError
from treadle.storage import Location, read_json, read_range, storage_of, write_whole

_START = 2**20  # Bytes of a file that are looked at.


@dataclass(frozen=True)
class Output:
    """A kind of file that a command writes."""

    writer: str
    """The command, such as `treadle eval`."""
    pattern: bytes
    """A regular expression that the start of every such file matches."""
    option: str = "--out"
    """The option that names its place."""

    def check(self, path: Location) -> None:
        """Refuses a path that holds anything else. Call it before long work, too."""
        check_outside_checkpoints(path, self.option)
        try:
            if self._may_replace(path):
                return
        except OSError as error:
            raise self._failure(path, error) from None
        raise InputError(
            f"{path} is not as `{self.writer}` writes it, and would be lost. "
            f"Choose another {self.option}, or remove it."
        )

    def write(self, path: Location, content: str | bytes) -> None:
        self.check(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
        except OSError as error:
            raise self._failure(path, error) from None

    def _may_replace(self, path: Location) -> bool:
        if not path.is_file():
            return not storage_of(path).is_taken(path)
        start = read_range(path, 0, _START)
        # An empty file, as from mktemp, has nothing to lose.
        return not start or bool(re.match(self.pattern, start))

    def _failure(self, path: Location, error: OSError) -> InputError:
        return InputError(
            f"Cannot write {path}: {error.strerror}. Make room, or choose another {self.option}."
        )


def picture(writer: str, option: str = "--out") -> Output:
    """A PNG or a JPEG whose header names `writer`, as its software or in a comment."""
    return Output(writer, rb"(?s)(\x89PNG|\xff\xd8).{0,256}" + re.escape(writer.encode()), option)


def check_outside_checkpoints(path: Location, option: str = "--out") -> None:
    """Refuses a place in a run's checkpoints/, where the run would delete it or take it for a step."""
    try:
        real = path.resolve()
        # Both the path and checkpoints/ itself may be links.
        folders = {path.absolute(), *path.absolute().parents, real, *real.parents}
        guarded = [folder.resolve() for folder in folders if _holds_checkpoints(folder)]
    except (OSError, RuntimeError):  # A loop of links, or a forbidden folder: the write will say so.
        return
    for folder in (real, *real.parents):
        if folder in guarded:
            raise InputError(
                f"{path} is among a run's checkpoints, where the run would delete it or take it for a step. "
                f"Give {option} a place outside {folder}."
            )


def _holds_checkpoints(folder: Location) -> bool:
    """Whether `folder` is a run's checkpoints/, or a step's folder that was reached by another way."""
    try:
        if folder.name == "checkpoints":
            return {"format", "model"} <= read_json(folder.parent / "config.json").keys()
        is_step = folder.name.isdecimal() and (folder / "checksums.json").is_file()
        return is_step and (folder / "weights").is_dir()
    except TreadleError:  # There is no config, or the user's key reaches only a part of the bucket.
        return False
