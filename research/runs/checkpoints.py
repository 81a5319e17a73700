"""A run's checkpoints: saved behind the training loop, whole or not at all, and checked before use."""

import contextlib
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax

from treadle.errors import InputError, Lost, TreadleError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.group import appears
from treadle.parallel.cluster.signals import Appointment
from treadle.research.runs import checksums, lock
from treadle.research.runs.config import CheckpointConfig
from treadle.research.runs.folder import writing
from treadle.research.runs.index import BASE, INTERIM, SAVED, CheckpointIndex, Name, index_of
from treadle.research.runs.items import Items, ItemWriter
from treadle.research.runs.stored import PIECES, DamagedCheckpoint, Misfit, NoneIntact, State, Stored, Writer
from treadle.research.training.state import own_names
from treadle.storage import Location, copy_file, each_at_once, read_json
from treadle.terminal import say, warn

T = TypeVar("T")
Like = State | Callable[[int], State]
"""The shapes and places of a checkpoint's arrays, or what gives them for its step."""

PEAKS = "peaks.json"
"""In a checkpoint between two rows of metrics: what the next row must tell of the steps before it."""

_CHANNEL = "save"
# Two interim checkpoints are at least this far apart: in seconds, as a multiple of the time for which the
# last save held up training, and as a multiple of the time for which it kept the storage busy.
LEAST_SECONDS, PER_STALL, PER_WRITE = 60, 200, 10


class Checkpoints:
    """The checkpoints of a run that this job has claimed. Every rank makes the same calls."""

    def __init__(
        self, run_path: "str | Location", config: CheckpointConfig, fixed: Mapping[str, Any] = {}
    ) -> None:
        """`fixed` has the shapes of the weights that no step changes. They are saved once, as the base."""
        self._run, self._fixed = run_path, fixed
        self._index = index_of(run_path)
        self._folder = self._index.folder
        self._config = config
        self._writer: Writer | None = None
        self._finisher: threading.Thread | None = None
        self._error: TreadleError | None = None
        self._timer: Appointment | None = None
        self._timer_started = 0.0
        """When the time for `checkpoint.minutes` began."""
        self._saved_at, self._pause = 0.0, 0.0
        """When the last save began, and the seconds after which another is cheap."""
        self._interim_step: int | None = None
        self.base: dict[str, Any] = {}
        """Weights for `save_base`, which go to disk just before the run's first step does."""
        # Names that no straggler from a killed job can be writing to.
        self._tag = group.once(lambda: uuid.uuid4().hex[:8])
        self.newest: int | None = None
        """The step last restored or handed to `save`."""
        group.once(self._index.take_over)

    def restore(self, like: Like) -> tuple[int, State] | None:
        """The newest intact checkpoint and its step, laid out as `like` says; None if there never was one."""
        steps = group.once(self._index.steps)
        if not steps:
            return None
        step, state, damaged = _newest_whole(self._run, like, steps, self._fixed)

        def set_aside() -> None:
            for bad, reason in damaged.items():
                aside = self._index.set_aside(bad, self._tag)
                warn(
                    f"CHECKPOINT {bad} IS DAMAGED ({reason}). Kept it as {aside}; resuming from step {step}."
                )

        group.once(set_aside)
        self.newest = step
        return step, state

    def peaks(self, step: int) -> dict[str, float]:
        """What `save` was given with `step`."""
        return group.once(
            lambda: read_json(file) if (file := self._index.path(step) / PEAKS).exists() else {}
        )

    def due(self, step: int, *, last: bool = False) -> bool:
        """Whether to save after `step`, the same on every rank. It also raises a save's failure, and Lost."""
        lock.check(self._folder)
        self._raise_failure()
        if self._config.minutes and not self._timer:
            self._timer = Appointment()
            self._timer_started = self._timer_started or time.monotonic()
        if self._timer and group.rank() == 0 and (reason := self._reason_by_the_clock()):
            self._timer.request(reason)
        reason = self._timer.reason if self._timer and self._timer.reached(step) else None
        planned = (
            last or self._is_milestone(step) or bool(self._config.every and step % self._config.every == 0)
        )
        self._interim_step = step if reason == INTERIM and not planned else None
        return planned or bool(reason)

    def save(
        self, step: int, state: State, *, provisional: bool = False, peaks: dict[str, float] | None = None
    ) -> None:
        """Returns once `state` is in host memory, and may be donated. An earlier save finishes first.

        A `provisional` checkpoint displaces no older one until `settle`.
        """
        self._join()
        self._stop_timer()
        if base := self.base or {name: state["weights"][name] for name in self._fixed}:
            self.save_base(base)
        notes: dict[str, Any] = {PEAKS: peaks} if peaks else {}
        if step == self._interim_step:
            notes[INTERIM] = {}
        else:
            self._timer_started = 0.0
        if step != self.newest:
            self._start(step, _without(self._fixed, state), notes, prunes=not provisional)
            self.newest = step

    def replace(self, step: int, state: State, peaks: dict[str, float]) -> None:
        """Saves `state` in the place of any checkpoint of `step`, whose files are kept, and waits."""
        self._change(lambda: None)  # For a new tag.
        if self.newest != step:
            self.save(step, state, peaks=peaks)
        else:
            self._start(step, _without(self._fixed, state), {PEAKS: peaks} if peaks else {}, prunes=False)
        self.wait()

    def save_base(self, weights: dict[str, Any]) -> None:
        """Saves the weights that no step changes, and waits. Once the run has a step, it does nothing."""
        self._join()
        if self.newest is None and not group.once(self._index.steps):
            self._change(lambda: self._index.drop_base(self._tag))
            self._start(BASE, {"weights": weights}, {}, prunes=False)
            self._join()

    def settle(self, *, good: bool) -> None:
        """Lets the newest checkpoint displace older ones, or else removes it."""
        self._change(self._prune if good else lambda: self._index.delete(self._index.steps()[-1:], self._tag))

    def remove_from(self, step: int) -> None:
        """Removes the checkpoint of `step` and all later ones. Those marked KEEP are set aside."""
        index = self._index
        self._change(
            lambda: index.delete([later for later in index.steps()[::-1] if later >= step], self._tag)
        )

    def wait(self) -> None:
        """Returns when the last save and all that the run has written are safe, or raises their failure."""
        self._join()
        lock.flush(self._folder)

    def close(self) -> None:
        self._stop_timer()
        self._join()
        if self._writer:
            self._writer.close()
            self._writer = None

    def _is_milestone(self, step: int) -> bool:
        return bool(self._config.keep_every and step % self._config.keep_every == 0)

    def _reason_by_the_clock(self) -> str | None:
        now = time.monotonic()
        if now - self._timer_started >= 60 * self._config.minutes:
            return "minutes"
        is_cheap = now - max(self._saved_at, self._timer_started) >= max(LEAST_SECONDS, self._pause)
        is_writing = self._finisher and self._finisher.is_alive()
        return INTERIM if self._config.interim and is_cheap and not is_writing else None

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.close()
            self._timer = None

    def _join(self) -> None:
        if self._finisher:
            self._finisher.join()
            self._finisher = None
        self._raise_failure()

    def _raise_failure(self) -> None:
        error, self._error = self._error, None
        if error:
            self.newest = self._writer = None
            raise error

    def _change(self, action: Callable[[], None]) -> None:
        self._join()

        def change() -> int | None:
            with writing(self._folder):
                action()
            return max(self._index.steps(), default=None)

        self.newest = group.once(change)
        # In a bucket, saving a step again under the same tag would replace a save that was kept.
        self._tag = group.once(lambda: uuid.uuid4().hex[:8])

    def _start(self, name: Name, state: State, notes: dict[str, Any], *, prunes: bool) -> None:
        folder = self._index.partial(name, self._tag)
        writer = self._writer = self._writer or _writer_for(folder)
        keep = isinstance(name, int) and self._is_milestone(name)
        replaced, began = self.newest, time.monotonic()

        def make_folder() -> None:
            with self._saving(name, folder):
                self._folder.mkdir(exist_ok=True)

        def finish() -> None:
            try:
                with self._saving(name, folder):
                    writer.finish(folder, notes, _CHANNEL)
                    if group.rank() == 0:
                        if name == replaced:
                            say(f"The checkpoint as it was trained stays in {self._index.retire(str(name))}.")
                        self._index.commit(name, folder, keep=keep)
                        if prunes:
                            self._prune()
                    group.barrier(_CHANNEL)
                    appears(self._folder / str(name))
                self._pause = max(self._pause, PER_WRITE * (time.monotonic() - began))
            except TreadleError as error:
                self._error = error

        group.once(make_folder)
        with self._saving(name, folder):
            writer.start(folder, state)
        self._saved_at, self._pause = began, PER_STALL * (time.monotonic() - began)
        self._finisher = threading.Thread(target=finish, name="treadle-save")
        self._finisher.start()

    def _prune(self) -> None:
        steps = self._index.steps()
        # Each save removes the interim checkpoint before it. A kill in between may have left one more.
        interim = [step for step in steps[-3:] if self._index.is_interim(step)]
        lasting = [step for step in steps if step not in interim]
        older = lasting[: -self._config.keep] if self._config.keep else []
        spent = [step for step in older if not self._is_milestone(step)]
        spent += [step for step in interim if step != steps[-1]]
        self._index.delete([step for step in spent if not self._index.is_kept(step)], self._tag)
        self._folder.with_name(SAVED).touch()

    @contextlib.contextmanager
    def _saving(self, name: Name, folder: Location) -> Iterator[None]:
        try:
            yield
        except Lost:
            raise
        except Exception as error:
            self._index.abandon(folder)
            cause = "No space left on device" if "No space left" in str(error) else str(error)[:300]
            what = "the base" if name == BASE else f"step {name}"
            raise TreadleError(
                f"Could not save {what} in {self._folder}: {cause.rstrip('.')}. Older checkpoints are "
                "whole. Fix the cause and repeat the command."
            ) from error


def _writer_for(folder: Location) -> Writer:
    if isinstance(folder, Path):
        return ItemWriter()
    from treadle.research.runs.pieces import PieceWriter

    return PieceWriter()


def read_weights(
    run_path: "str | Location", like: dict[str, Any], step: int | None = None, *, raw: bool = False
) -> tuple[int, dict[str, jax.Array]]:
    """The step and weights of the newest checkpoint, or of `step`. A job may be writing the run.

    Where the run keeps an average of a weight, that stands in for it, unless `raw`.
    `like` maps names to ShapeDtypeStructs. If their shardings span several ranks, all must call this.
    """
    index, together = index_of(run_path), _spans_ranks(like)

    def listing() -> list[int]:
        return group.once(index.steps) if together else index.steps()

    def read(_: int, stored: Stored) -> tuple[dict[str, Any], list[str]]:
        weights = stored.read({"weights": like})["weights"]
        if averaged := [] if raw else stored.names("average"):
            weights = {name: x for name, x in weights.items() if name not in averaged}  # Frees the raw ones.
            weights |= stored.read({"average": {name: like[name] for name in averaged}})["average"]
        return weights, averaged

    while True:
        steps = listing()
        if not steps:
            raise InputError(f"{run_path} has no checkpoint yet. Train it until it saves one.")
        if step is not None and step not in steps:
            raise InputError(
                f"{run_path} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}."
            )
        try:
            parts, among = (
                ("weights/",) if raw else ("weights/", "average/"),
                steps if step is None else [step],
            )
            restored, (weights, averaged), damaged = _newest_sound(
                index, among, read, parts, together=together
            )
            for bad, reason in damaged.items():
                raise InputError(
                    f"{index.folder}/{bad} is damaged ({reason}). Restore it, or name the newest intact "
                    f"checkpoint: {index.folder}/{restored}."
                )
        except InputError:
            if set(steps) <= set(listing()):
                raise
            continue  # The job that writes this run removed the checkpoint meanwhile.
        if averaged:
            trained = f"{index.folder}/{restored}/weights"
            say(f"Using the average that the run kept. The raw weights are {trained}.")
        return restored, {name: weights[name] for name in like}


def read_base(run_path: "str | Location", like: dict[str, Any]) -> dict[str, jax.Array]:
    """What `Checkpoints.save_base` saved. `like` is as in `read_weights`."""
    folder = index_of(run_path).path(BASE)
    try:
        state = _load(folder, lambda stored: stored.read({"weights": like}), "", _spans_ranks(like))
    except DamagedCheckpoint as fault:
        raise NoneIntact(
            f"{folder} is damaged ({fault}), and all the run's checkpoints need it. Restore it from a copy."
        ) from None
    return {name: state["weights"][name] for name in like}


def read_state(
    run_path: "str | Location", like: Like, steps: list[int], fixed: Mapping[str, Any] = {}
) -> tuple[int, State]:
    """The newest intact checkpoint among `steps`. Unlike `restore`, it changes nothing. All ranks call it."""
    step, state, damaged = _newest_whole(run_path, like, steps, fixed)
    for bad, reason in damaged.items():
        warn(f"CHECKPOINT {bad} OF {run_path} IS DAMAGED ({reason}). Using step {step}.")
    return step, state


def _newest_whole(
    run_path: "str | Location", like: Like, steps: list[int], fixed: Mapping[str, Any]
) -> tuple[int, State, dict[int, str]]:
    """As `_newest_sound`, for a whole state. Its `fixed` weights come from the base."""

    def read(step: int, stored: Stored) -> State:
        return _read_whole(_without(fixed, like(step) if callable(like) else like), stored)

    step, state, damaged = _newest_sound(index_of(run_path), steps, read)
    if fixed:
        state["weights"] |= read_base(run_path, dict(fixed))
    return step, state, damaged


def _without(fixed: Mapping[str, Any], state: State) -> State:
    if not fixed:
        return state
    return state | {"weights": {name: x for name, x in state["weights"].items() if name not in fixed}}


def _spans_ranks(like: dict[str, Any]) -> bool:
    return any(leaf.sharding and not leaf.sharding.is_fully_addressable for leaf in like.values())


def _read_whole(like: State, stored: Stored) -> State:
    """Format 1 named the optimizer's arrays by optax's positions."""
    names = own_names(stored.names("optimizer"), like["weights"])
    if set(names.values()) != like.get("optimizer", {}).keys():
        names = {name: name for name in like.get("optimizer", {})}  # Reading them gives the reason.
    state = stored.read(like | {"optimizer": {old: like["optimizer"][new] for old, new in names.items()}})
    state["optimizer"] = {names[old]: x for old, x in state["optimizer"].items()}
    return state


def _newest_sound(
    index: CheckpointIndex,
    steps: list[int],
    read: Callable[[int, Stored], T],
    prefix: checksums.Prefix = "",
    *,
    together: bool = True,
) -> tuple[int, T, dict[int, str]]:
    """The newest of `steps` that passes its checksums, what `read` gives, and each newer one's fault."""
    damaged: dict[int, str] = {}
    for step in reversed(steps):
        try:
            return step, _load(index.path(step), partial(read, step), prefix, together), damaged
        except DamagedCheckpoint as fault:
            damaged[step] = str(fault)
    reasons = "".join(f"  step {step}: {reason}\n" for step, reason in damaged.items())
    raise NoneIntact(
        f"No intact checkpoint in {index.folder}:\n{reasons}Restore one from a copy, or choose another --out "
        "to train from the start."
    )


def _load(folder: Location, read: Callable[[Stored], T], prefix: checksums.Prefix, together: bool) -> T:
    """`read` takes only from the files whose names start with `prefix`, which are checked."""
    layout = group.once(lambda: checksums.layout(folder)) if together else checksums.layout(folder)
    try:
        if layout is None and isinstance(folder, Path):
            return read(_checked(folder, prefix, together))
        fault = None
        try:
            with _opened_alone(folder, layout, prefix) as stored:
                result = read(stored)
        except DamagedCheckpoint as error:
            fault = str(error)
        for reason in filter(None, group.gather(fault) if together else [fault]):
            raise DamagedCheckpoint(reason)
        return result
    except Misfit as error:
        raise InputError(
            f"{folder} does not fit this model and optimizer: {str(error)[:500]}\n"
            "Use the code and config that trained it."
        ) from error


def _checked(folder: Path, prefix: checksums.Prefix, together: bool) -> Items:
    if fault := checksums.damage(folder, prefix, together=together):
        raise DamagedCheckpoint(fault)
    return Items(folder, together=together)


@contextlib.contextmanager
def _opened_alone(folder: Location, layout: str | None, prefix: checksums.Prefix) -> Iterator[Stored]:
    if layout == PIECES:
        from treadle.research.runs.pieces import Pieces

        yield Pieces(folder, prefix)
        return
    # It was copied to a bucket from a disk, and Orbax reads it only from one.
    listed = [name for name in checksums.listing(folder) if ".." not in name and not name.startswith("/")]
    names = [checksums.NAME, *(name for name in listed if name.startswith(prefix) or "/" not in name)]
    with tempfile.TemporaryDirectory(prefix="treadle-checkpoint-") as scratch:
        with writing(Path(scratch)), contextlib.suppress(FileNotFoundError):  # The check says which.
            each_at_once(lambda name: copy_file(folder / name, Path(scratch, name)), names, 4)
        yield _checked(Path(scratch), prefix, together=False)
