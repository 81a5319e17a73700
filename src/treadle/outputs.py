"""Writes to a path that the user named, which may already hold something of theirs.

A command replaces only what the same command wrote. It knows that by the content, so the answer holds for a
copy, and in a bucket.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import InputError
from treadle.files import Location, write_whole
from treadle.folders import read_range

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
            is_link = isinstance(path, Path) and path.is_symlink()
            return not (is_link or path.exists())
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
