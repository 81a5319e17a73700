"""A checkpoint as Orbax stores it on a disk: an item for each part of the state, and checksums.json."""

import functools
import glob
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from treadle.parallel.cluster import group
from treadle.parallel.cluster.group import appears
from treadle.research.runs import checksums
from treadle.research.runs.stored import Misfit, State
from treadle.storage import read_json, write_json

# Replicas share the writing of a shard only in pieces this large: each piece's shape costs a compilation.
_SMALLEST_PIECE = 4 << 20


class ItemWriter:
    def __init__(self) -> None:
        self._checkpointer: Any = None

    def start(self, folder: Path, state: State) -> None:
        import orbax.checkpoint as ocp  # It takes seconds to import, which the first step need not wait for.

        _ignore_late_writes()
        appears(folder.parent)
        self._checkpointer = self._checkpointer or _orbax(ocp.AsyncCheckpointer, folder, state, together=True)
        items = {name: ocp.args.PyTreeSave(part) for name, part in state.items() if part}
        self._checkpointer.save(folder, args=ocp.args.Composite(**items))

    def finish(self, folder: Path, notes: dict[str, Any], channel: str) -> None:
        self._checkpointer.wait_until_finished()
        if group.rank() == 0:
            for name, content in notes.items():
                write_json(folder / name, content)
        checksums.record(folder, channel)

    def close(self) -> None:
        if self._checkpointer:
            self._checkpointer.close()
            self._checkpointer = None


class Items:
    """With `together`, every rank makes the same calls."""

    def __init__(self, folder: Path, *, together: bool) -> None:
        self._folder, self._together = folder, together

    def names(self, part: str) -> list[str]:
        if not (file := self._folder / part / "_METADATA").exists():
            return []
        return [entry["key_metadata"][0]["key"] for entry in read_json(file)["tree_metadata"].values()]

    def read(self, like: State) -> State:
        import orbax.checkpoint as ocp

        here = jax.device_put(0, jax.local_devices()[0]).sharding

        def request(leaf: Any) -> Any:
            place = leaf.sharding or here
            return ocp.ArrayRestoreArgs(sharding=place, global_shape=leaf.shape, dtype=leaf.dtype)

        items = {
            name: ocp.args.PyTreeRestore(part, restore_args=jax.tree.map(request, part))
            for name, part in like.items()
            if part
        }
        try:
            with _orbax(ocp.Checkpointer, self._folder, items, self._together) as checkpointer:
                restored = checkpointer.restore(self._folder, args=ocp.args.Composite(**items))
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            raise Misfit(str(error)) from error
        return {name: dict(restored[name]) if part else {} for name, part in like.items()}


@functools.cache
def _ignore_late_writes() -> None:
    """Orbax raises a save's first failure, and abandons its other writes. Each would print a traceback.

    It either wakes an event loop that is closed, or fails with no one to hear it.
    """
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        trace = unraisable.exc_traceback
        wakes_a_loop = trace and trace.tb_frame.f_code.co_name == "call_soon_threadsafe"
        if not (wakes_a_loop and unraisable.exc_type is RuntimeError):
            report(unraisable)

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax-checkpoint-tmp" in str(record.exc_info[1]))

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(is_news)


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
