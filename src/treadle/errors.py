"""The failures that Treadle explains in a line or two. Each knows the command line's exit status."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class TreadleError(Exception):
    """A failure whose message names the cause and the fix, so that no traceback is needed."""

    exit_status = 1

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(TreadleError, ValueError):
    """Bad input or config."""

    exit_status = 2


class Conflict(TreadleError):
    """An object in a bucket is not the version that a read or a conditional write expected."""


class Held(InputError):
    """A live job has the lock or the lease."""


class Lost(TreadleError):
    """This job stalled or was cut off, and another has taken over its lease."""


class Corrupted(TreadleError):
    """Replicas that must hold the same bits do not. `hosts` names the suspect, or all that could be it."""

    def __init__(self, message: str, hosts: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.hosts = list(hosts)


class Diverged(TreadleError):
    """Several steps in a row were not finite. The last good checkpoint is intact."""

    exit_status = 3


class Pruned(TreadleError):
    """A callback raises it to end a sweep's trial that is not worth finishing."""


class Preempted(TreadleError):
    """A signal stopped the run after it saved. Repeating the command resumes it."""

    exit_status = 75


class Interrupted(Preempted, KeyboardInterrupt):
    """The signal was Ctrl-C, or a notebook's interrupt."""


def out_of_memory(error: Exception) -> str | None:
    """The line of `error` that says that the host or a device had too little memory, if that is its cause."""
    if isinstance(error, MemoryError):
        return str(error)[:200] or "on the host"
    # JAX raises either, by where the allocation failed.
    lines = str(error).splitlines() if isinstance(error, RuntimeError | ValueError) else []
    return next((line.strip()[:200] for line in lines if "out of memory" in line.lower()), None)


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped `name`, or else lists the choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def explain(error: BaseException) -> str:
    """What the user's code raised, with the line of the outermost file that is not the catcher's."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    files = (at.filename for at in frames if "importlib" not in at.filename and at.name != "import_file")
    own = [at for file in [next(files, None)] for at in frames if at.filename == file]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"
