"""How the ranks of a job talk without their devices: small JSON values, through the coordinator.

Every rank must make the same calls in the same order on a channel. A thread of its own takes a channel of its
own. In a process alone, each call returns at once.
"""

import contextlib
import hashlib
import itertools
import json
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from treadle import errors
from treadle.errors import InputError, TreadleError
from treadle.storage import Location

T = TypeVar("T")

# Waiting has no limit here: heartbeats notice a dead rank, and the watchdog a stuck one.
FOREVER = 365 * 24 * 3600

_rounds: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def client() -> Any:
    """The connection to the coordinator, or None. Asking does not import JAX."""
    if "jax" not in sys.modules:
        return None
    from treadle.parallel import compat

    return compat.coordination_client()


def _place() -> tuple[int, int]:
    if client() is None:
        return 0, 1
    from treadle.parallel import compat

    return compat.rank_and_size()


def rank() -> int:
    return _place()[0]


def size() -> int:
    return _place()[1]


def post(topic: str, value: Any) -> None:
    """Puts up this rank's latest value on a topic, without waiting for the others."""
    client().key_value_set(f"treadle/{topic}/{rank()}", json.dumps(value), allow_overwrite=True)


def posted(topic: str) -> dict[int, Any]:
    """The values on a topic so far, by rank."""
    entries = client().key_value_dir_get(f"treadle/{topic}")
    return dict(sorted((int(key.rsplit("/", 1)[1]), json.loads(value)) for key, value in entries))


def announce(topic: str, value: Any) -> None:
    """Wakes every rank that waits in `hear`. Only the first announcement on a topic counts."""
    try:
        client().key_value_set(f"treadle/{topic}", json.dumps(value))
    except RuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise


def hear(topic: str) -> Any:
    return json.loads(client().blocking_key_value_get(f"treadle/{topic}", FOREVER * 1000))


def barrier(channel: str = "main", seconds: float = FOREVER) -> None:
    if size() > 1:
        client().wait_at_barrier(f"treadle/{channel}", int(seconds * 1000))


def gather(value: Any, channel: str = "main") -> list[Any]:
    """Every rank's JSON `value`, in the order of the ranks."""
    return _exchange(value, channel, reads=True)


def collect(value: Any, channel: str = "main") -> list[Any]:
    """Like `gather`, but only rank 0 gets the values, so that it stays cheap on thousands of ranks."""
    return _exchange(value, channel, reads=rank() == 0)


def _exchange(value: Any, channel: str, reads: bool) -> list[Any]:
    if size() == 1:
        return [json.loads(json.dumps(value))]
    number = next(_rounds[channel])
    post(f"{channel}/{number}", value)
    barrier(channel)
    if rank() == 0:  # To reach this barrier, every rank has finished reading the round before.
        client().key_value_delete(f"treadle/{channel}/{number - 1}")
    return list(posted(f"{channel}/{number}").values()) if reads else []


def once(function: Callable[[], T], channel: str = "main") -> T:
    """Runs `function` on rank 0. Every rank gets its JSON result, or raises its TreadleError."""
    if size() == 1:
        return function()
    outcome: dict[str, Any] = {}
    if rank() == 0:
        try:
            outcome = {"value": function()}
        except TreadleError as error:
            outcome = {"error": type(error).__name__, "arguments": [str(error)]}
            if isinstance(error, errors.Corrupted):
                outcome["arguments"].append(error.hosts)
    outcome = gather(outcome, channel)[0]
    if "error" in outcome:
        raise getattr(errors, outcome["error"], TreadleError)(*outcome["arguments"])
    return outcome["value"]


def agree(facts: dict[str, Any]) -> None:
    """Raises an InputError on every rank, naming a rank and a key, unless all hold the same JSON `facts`."""
    mine = dict(_flatten(facts))
    digests = gather(hashlib.sha256(json.dumps(mine, sort_keys=True).encode()).hexdigest()[:16])
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    views = gather(mine if rank() in (0, other) else None)
    lines = [
        f"  {key}: {views[0].get(key, 'unset')} on rank 0, {views[other].get(key, 'unset')} on rank {other}"
        for key in sorted(views[0].keys() | views[other].keys())
        if views[0].get(key) != views[other].get(key)
    ]
    raise InputError(
        f"Rank {other} differs from rank 0:\n" + "\n".join(lines[:10]) + "\n"
        "Give every rank the same command, files and Python environment."
    )


def name_ranks(ranks: list[int]) -> str:
    """Such as "rank 3" or "ranks 1, 2, 5"."""
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"


def _flatten(facts: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, sort_keys=True)


TIMEOUT = 10.0
"""Seconds for a file that rank 0 wrote to show on the other hosts."""


def appears(path: Location) -> bool:
    """Whether this host sees what another has just made. Call it before opening such a name.

    NFS remembers for up to a minute that a name was missing. Listing its folder makes it forget.
    """
    if not isinstance(path, Path):  # A bucket shows a write at once.
        return True
    deadline = time.monotonic() + TIMEOUT
    while True:
        for name in (*reversed(path.parents), path):
            if not name.exists():
                _list(name.parent)
        if path.exists() or time.monotonic() >= deadline:
            return path.exists()
        time.sleep(0.2)


def _list(folder: Location) -> None:
    with contextlib.suppress(OSError):
        list(folder.iterdir())


def blind_ranks(folder: Location) -> list[int]:
    """The ranks that do not see a file which rank 0 writes in `folder`. Every rank calls this."""
    if size() == 1:
        return []

    def leave_mark() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        except OSError as error:
            raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from None
        return name

    mark = folder / once(leave_mark)
    sees = gather(appears(mark) and mark.exists())
    _list(folder)  # An earlier job on this host may have looked for files that are there now.
    if rank() == 0:
        mark.unlink()
    return [rank for rank, seen in enumerate(sees) if not seen]
