"""A run's checkpoints: saved behind the training loop, whole or not at all, and checked before use.

checkpoints/STEP/ holds an Orbax item for each part of the state (weights/, optimizer/, perhaps average/) and
checksums.json. It is written under a hidden name and renamed when complete, so a folder with a step's name is
always a finished save.
"""

import contextlib
import glob
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from treadle.errors import InputError, TreadleError
from treadle.files import read_json, write_json
from treadle.parallel.cluster import group
from treadle.parallel.cluster.sharing import appears
from treadle.parallel.cluster.signals import Appointment
from treadle.research.runs import checksums
from treadle.research.runs.config import CheckpointConfig
from treadle.research.runs.folder import writing
from treadle.research.training.moments import own_names
from treadle.terminal import say, warn

State = dict[str, dict[str, Any]]
"""Arrays by name, under "weights", "optimizer" and perhaps "average". A part may be empty."""

SAVED = ".saved"
"""An empty file beside checkpoints/. It tells a run that lost them from one that never saved."""
KEEP = "KEEP"
"""An empty file in a milestone. It outlasts a resume that forgets `keep_every`, and users may add it."""
PEAKS = "peaks.json"
"""In a checkpoint between two rows of metrics: what the next row must tell of the steps before it."""

_CHANNEL = "save"
# Replicas share the writing of a shard only in pieces this large: each piece's shape costs a compilation.
_SMALLEST_PIECE = 4 << 20


def saved_steps(run_path: str | os.PathLike[str]) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    names = (path.name for path in (Path(run_path) / "checkpoints").glob("*"))
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


class Checkpoints:
    """The checkpoints of a run that this job has claimed. Every rank makes the same calls."""

    def __init__(self, run_path: str | os.PathLike[str], config: CheckpointConfig) -> None:
        self._folder = Path(run_path).absolute() / "checkpoints"
        self._config = config
        self._checkpointer: Any = None
        self._finisher: threading.Thread | None = None
        self._error: TreadleError | None = None
        self._timer: Appointment | None = None
        self._timer_started = 0.0
        # Names that no straggler from a killed job can be writing to.
        self._tag = group.once(lambda: uuid.uuid4().hex[:8])
        self.newest: int | None = None
        """The step last restored or handed to `save`."""

    def restore(self, like: State) -> tuple[int, State] | None:
        """The newest intact checkpoint and its step, laid out as `like` says; None if there never was one."""
        if group.rank() == 0:
            self._remove(".saving-*")  # What a killed job left would take the next save's room.
        steps = group.once(lambda: saved_steps(self._folder.parent))
        if not steps:
            return None
        step, damaged = _newest_sound(self._folder, steps, "", together=True)
        state = _read_whole(self._folder / str(step), like)

        def set_aside() -> None:
            for bad, reason in damaged.items():
                aside = (self._folder / str(bad)).rename(self._folder / f"damaged-{bad}-{self._tag}")
                warn(
                    f"CHECKPOINT {bad} IS DAMAGED ({reason}). Moved it to {aside}; resuming from step {step}."
                )

        group.once(set_aside)
        self.newest = step
        return step, state

    def peaks(self, step: int) -> dict[str, float]:
        """What `save` was given with `step`."""
        path = self._folder / str(step) / PEAKS
        return group.once(lambda: read_json(path) if path.exists() else {})

    def due(self, step: int) -> bool:
        """Whether to save after `step`, the same on every rank. It also raises a save's failure."""
        self._raise_failure()
        if self._config.minutes and not self._timer:
            self._timer, self._timer_started = Appointment(), time.monotonic()
        if self._timer and group.rank() == 0 and self._minutes_passed() >= self._config.minutes:
            self._timer.request(True)
        timed = bool(self._timer and self._timer.reached(step))
        return (
            timed or self._is_milestone(step) or bool(self._config.every and step % self._config.every == 0)
        )

    def save(
        self, step: int, state: State, *, provisional: bool = False, peaks: dict[str, float] | None = None
    ) -> None:
        """Returns once `state` is in host memory, and may be donated. An earlier save finishes first.

        A `provisional` checkpoint displaces no older one until `settle`.
        """
        self.wait()
        self._stop_timer()
        if step == self.newest:
            return
        partial = self._folder / f".saving-{step}-{self._tag}"

        def make_folder() -> None:
            with self._saving(step, partial):
                self._folder.mkdir(exist_ok=True)

        group.once(make_folder)
        import orbax.checkpoint as ocp  # It takes seconds to import, which the first step need not wait for.

        with self._saving(step, partial):
            appears(self._folder)
            self._checkpointer = self._checkpointer or _orbax(
                ocp.AsyncCheckpointer, partial, state, together=True
            )
            items = {name: ocp.args.PyTreeSave(part) for name, part in state.items() if part}
            self._checkpointer.save(partial, args=ocp.args.Composite(**items))
        self.newest = step
        self._finisher = threading.Thread(
            target=self._finish, args=(step, partial, provisional, peaks), name="treadle-save"
        )
        self._finisher.start()

    def settle(self, *, good: bool) -> None:
        """Lets the newest checkpoint displace older ones, or else removes it."""
        self.wait()

        def settle() -> int | None:
            with writing(self._folder):
                if good:
                    self._prune()
                else:
                    self._delete(saved_steps(self._folder.parent)[-1:])
            return max(saved_steps(self._folder.parent), default=None)

        self.newest = group.once(settle)

    def remove_from(self, step: int) -> None:
        """Removes the checkpoint of `step` and all later ones."""
        self.wait()

        def remove() -> int | None:
            with writing(self._folder):
                self._delete([each for each in reversed(saved_steps(self._folder.parent)) if each >= step])
            return max(saved_steps(self._folder.parent), default=None)

        self.newest = group.once(remove)

    def wait(self) -> None:
        """Returns when the last save is safe on disk, or raises its failure."""
        if self._finisher:
            self._finisher.join()
            self._finisher = None
        self._raise_failure()

    def close(self) -> None:
        self._stop_timer()
        self.wait()
        if self._checkpointer:
            self._checkpointer.close()
            self._checkpointer = None

    def _is_milestone(self, step: int) -> bool:
        return bool(self._config.keep_every and step % self._config.keep_every == 0)

    def _minutes_passed(self) -> float:
        return (time.monotonic() - self._timer_started) / 60

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.close()
            self._timer = None

    def _raise_failure(self) -> None:
        error, self._error = self._error, None
        if error:
            self.newest = self._checkpointer = None
            raise error

    def _finish(self, step: int, partial: Path, provisional: bool, peaks: dict[str, float] | None) -> None:
        try:
            with self._saving(step, partial):
                self._checkpointer.wait_until_finished()
                if peaks and group.rank() == 0:
                    write_json(partial / PEAKS, peaks)
                checksums.record(partial, _CHANNEL)
                if group.rank() == 0:
                    self._commit(step, partial)
                    if not provisional:
                        self._prune()
                group.barrier(_CHANNEL)
                appears(self._folder / str(step))
        except TreadleError as error:
            self._error = error

    def _commit(self, step: int, partial: Path) -> None:
        if self._is_milestone(step):
            (partial / KEEP).touch()
        partial.rename(self._folder / str(step))
        descriptor = os.open(self._folder, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(descriptor)  # The new name must outlast a power cut before the old ones go.
        os.close(descriptor)
        self._remove(".saving-*")

    def _prune(self) -> None:
        if self._config.keep:
            older = saved_steps(self._folder.parent)[: -self._config.keep]
            unmarked = (step for step in older if not (self._folder / str(step) / KEEP).exists())
            self._delete([step for step in unmarked if not self._is_milestone(step)])
        self._folder.with_name(SAVED).touch()

    def _delete(self, steps: list[int]) -> None:
        for step in steps:
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            (self._folder / str(step)).rename(self._folder / f".removing-{step}-{self._tag}")
        self._remove(".removing-*")

    def _remove(self, pattern: str) -> None:
        for path in self._folder.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _saving(self, step: int, partial: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._remove(f"{partial.name}*")
            cause = "No space left on device" if "No space left" in str(error) else str(error)[:300]
            raise TreadleError(
                f"Could not save step {step} in {self._folder}: {cause}. Older checkpoints are whole. "
                "Fix the cause and repeat the command."
            ) from error


def read_weights(
    run_path: str | os.PathLike[str], like: dict[str, Any], step: int | None = None, *, raw: bool = False
) -> tuple[int, dict[str, jax.Array]]:
    """The step and weights of the newest intact checkpoint, or of `step`. A job may be writing the run.

    Where the run keeps an average of a weight, that stands in for it, unless `raw`.
    `like` maps names to ShapeDtypeStructs. If their shardings span several ranks, all must call this.
    """
    folder = Path(run_path).absolute() / "checkpoints"
    together = any(leaf.sharding and not leaf.sharding.is_fully_addressable for leaf in like.values())

    def listing() -> list[int]:
        return group.once(lambda: saved_steps(run_path)) if together else saved_steps(run_path)

    while True:
        steps = listing()
        if not steps:
            raise InputError(f"{run_path} has no checkpoint yet. Train it until it saves one.")
        if step is not None and step not in steps:
            raise InputError(
                f"{run_path} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}."
            )
        try:
            parts = ("weights/",) if raw else ("weights/", "average/")
            found, damaged = _newest_sound(folder, steps if step is None else [step], parts, together)
            weights = _read(folder / str(found), {"weights": like}, together)["weights"]
            averaged = [] if raw else _names(folder / str(found) / "average")
            if averaged:
                # The raw ones are freed first.
                weights = {name: x for name, x in weights.items() if name not in averaged}
                wanted = {"average": {name: like[name] for name in averaged}}
                weights |= _read(folder / str(found), wanted, together)["average"]
        except InputError:
            if set(steps) <= set(listing()):
                raise
            continue  # The job that writes this run removed the checkpoint meanwhile.
        _warn_of_damage(run_path, damaged, found)
        if averaged:
            say(f"Using the average that optim.ema kept. The raw weights are {folder / str(found)}/weights.")
        return found, {name: weights[name] for name in like}


def read_state(run_path: str | os.PathLike[str], like: State, steps: list[int]) -> tuple[int, State]:
    """The newest intact checkpoint among `steps`. Unlike `restore`, it changes nothing. All ranks call it."""
    folder = Path(run_path).absolute() / "checkpoints"
    step, damaged = _newest_sound(folder, steps, "", together=True)
    _warn_of_damage(run_path, damaged, step)
    return step, _read_whole(folder / str(step), like)


def _warn_of_damage(run_path: str | os.PathLike[str], damaged: dict[int, str], used: int) -> None:
    for bad, reason in damaged.items():
        warn(f"CHECKPOINT {bad} OF {run_path} IS DAMAGED ({reason}). Using step {used}.")


def _read_whole(path: Path, like: State) -> State:
    names = own_names(_names(path / "optimizer"), like["weights"])
    if set(names.values()) != like.get("optimizer", {}).keys():
        names = {name: name for name in like.get("optimizer", {})}  # Reading them gives the reason.
    stored = like | {"optimizer": {old: like["optimizer"][new] for old, new in names.items()}}
    state = _read(path, stored, together=True)
    state["optimizer"] = {names[old]: x for old, x in state["optimizer"].items()}
    return state


def _newest_sound(
    folder: Path, steps: list[int], prefix: checksums.Prefix, together: bool
) -> tuple[int, dict[int, str]]:
    """The newest of `steps` that passes its checksums, and what is wrong with each newer one."""
    damaged: dict[int, str] = {}
    for step in reversed(steps):
        if not (reason := checksums.damage(folder / str(step), prefix, together=together)):
            return step, damaged
        damaged[step] = reason
    reasons = "".join(f"  step {step}: {reason}\n" for step, reason in damaged.items())
    raise InputError(
        f"No intact checkpoint in {folder}:\n{reasons}Restore one from a copy, or choose another --out to "
        "train from the start."
    )


def _names(item: Path) -> list[str]:
    """The arrays in one part of a checkpoint. Format 1 named the optimizer's by optax's positions."""
    if not (item / "_METADATA").exists():
        return []
    return [
        each["key_metadata"][0]["key"] for each in read_json(item / "_METADATA")["tree_metadata"].values()
    ]


def _read(path: Path, like: State, together: bool) -> State:
    import orbax.checkpoint as ocp

    here = jax.device_put(0, jax.local_devices()[0]).sharding

    def request(leaf: Any) -> Any:
        return ocp.ArrayRestoreArgs(sharding=leaf.sharding or here, global_shape=leaf.shape, dtype=leaf.dtype)

    items = {
        name: ocp.args.PyTreeRestore(part, restore_args=jax.tree.map(request, part))
        for name, part in like.items()
        if part
    }
    try:
        with _orbax(ocp.Checkpointer, path, items, together) as checkpointer:
            restored = checkpointer.restore(path, args=ocp.args.Composite(**items))
    except Exception as error:
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise
        raise InputError(
            f"{path} does not fit this model and optimizer: {str(error)[:500]}\n"
            "Use the code and config that trained it."
        ) from error
    return {name: dict(restored[name]) if part else {} for name, part in like.items()}


def _orbax(kind: type, path: Path, items: Iterable[str], together: bool) -> Any:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs each failure at length, then raises it.
    # Naming the ranks makes Orbax meet through the coordinator, where it would queue a collective.
    ranks = set(range(group.size())) if together else {group.rank()}
    options = ocp.options.MultiprocessingOptions(primary_host=min(ranks), active_processes=ranks)
    arrays = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=_SMALLEST_PIECE)
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for name in items:
        handler = ocp.PyTreeCheckpointHandler(
            # Orbax finds OCDBT's parts by an unescaped glob: under a path like lr=[1] it would lose them all.
            use_ocdbt=glob.escape(str(path)) == str(path),
            use_compression=False,  # Weights hardly compress, and trying takes cores from the feed.
            multiprocessing_options=options,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
        )
        registry.add(name, ocp.args.PyTreeSave, handler)
        registry.add(name, ocp.args.PyTreeRestore, handler)
    composite = ocp.CompositeCheckpointHandler(
        handler_registry=registry, composite_options=ocp.CompositeOptions(multiprocessing_options=options)
    )
    # The watchdog keeps time.
    patience = {"timeout_secs": 24 * 3600} if kind is ocp.AsyncCheckpointer else {}
    return kind(composite, multiprocessing_options=options, **patience)
