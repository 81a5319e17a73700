"""What the two layouts of a checkpoint have in common: Orbax's items in a folder, and pieces in a bucket."""

from typing import Any, Protocol

from treadle.errors import InputError

PIECES = "pieces"
"""The `layout` in checksums.json. Orbax's has none."""

State = dict[str, dict[str, Any]]
"""Arrays by name, under "weights", "optimizer" and perhaps "average". A part may be empty."""


class DamagedCheckpoint(Exception):
    """A file is missing, or is not what was saved. The message says which."""


class NoneIntact(InputError):
    """Every checkpoint that could be used is damaged."""


class Misfit(Exception):
    """The checkpoint is sound, and holds other arrays than those asked for."""


class Stored(Protocol):
    """One checkpoint, to read."""

    def names(self, part: str) -> list[str]:
        """The arrays in one part of the state."""

    def read(self, like: State) -> State:
        """The parts in `like`, which holds ShapeDtypeStructs."""


class Writer(Protocol):
    """Every rank makes the same calls, for one checkpoint at a time."""

    def start(self, folder: Any, state: State) -> None:
        """Returns once `state` is in host memory."""

    def finish(self, folder: Any, notes: dict[str, Any], channel: str) -> None:
        """On rank 0 it returns when all ranks' files are there. `notes` are JSON files to add, by name."""

    def close(self) -> None: ...
