"""Carries batches to the devices ahead of the step, through DALI or NumPy. Each gets only its slice."""

import functools
import importlib
import itertools
import math
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

import jax
import numpy as np

from treadle.data.sampling.batches import Batches, read_ahead
from treadle.data.source import DEPTH, Array, Arrays, Copy, Read, Share, Stage
from treadle.errors import InputError, TreadleError
from treadle.parallel.compat import turn_cuda_graphs_off
from treadle.parallel.sharding import spec
from treadle.terminal import say

DALI = "nvidia.dali.plugin.jax"
Batch = dict[str, jax.Array]
Slice = tuple[range, dict[str, tuple]]  # Rows, and the index into those rows of each array.


class Feed:
    """An iterator of global batches, which a thread makes ready while the step runs. Close it after use."""

    def __init__(self, name: str, batches: Generator[Batch, None, None], ahead: int = DEPTH) -> None:
        self.name = name
        self._ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
        # A True for each batch that the thread may make, and a False to end it.
        orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(ahead):
            orders.put(True)
        thread = threading.Thread(target=_produce, args=(batches, orders, self._ready), daemon=True)
        thread.start()
        self._orders = orders
        # It also runs at exit, where a thread left inside DALI would crash the interpreter.
        self._finish = weakref.finalize(self, _finish, orders, thread)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if not self._finish.alive:
            raise StopIteration
        item = self._ready.get()
        if isinstance(item, BaseException):
            self.close()
            raise item
        self._orders.put(True)
        return item

    def close(self) -> None:
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _produce(batches: Generator, orders: queue.SimpleQueue, ready: queue.SimpleQueue) -> None:
    try:
        while orders.get():
            ready.put(next(batches))
    except BaseException as error:  # The end and any failure reach the consumer in their turn.
        ready.put(error)
    finally:
        batches.close()


def _finish(orders: queue.SimpleQueue, thread: threading.Thread) -> None:
    orders.put(False)
    if thread is not threading.current_thread():
        thread.join()


def open_feed(kind: str, batches: Batches, sharding: jax.sharding.NamedSharding, start: int = 0) -> Feed:
    """A feed of `batches` from index `start`. `kind` is `dali`, `numpy` or `auto`.

    It yields the arrays of `Batches.host_batch`, as global arrays that lie as `sharding_of` says.
    """
    on_gpus = any(device.platform == "gpu" for device in sharding.mesh.local_devices)
    if kind == "auto" and not on_gpus and all(type(stage) is Copy for stage in batches.stages):
        kind = "numpy"  # DALI would only copy the batch twice more, from the host to the host.
    if kind != "numpy" and (problem := _dali_problem()):
        if kind == "dali":
            raise InputError(
                f"data.feed=dali, but {problem}. Install nvidia-dali-cuda120, or set data.feed=numpy."
            )
        say(f"The NumPy feed is in use, because {problem}. Its batches are the same.")
        kind = "numpy"
    parts = list(batches.stretches(start))
    if batches.remote or batches.readers > 1:
        parts = [(read_ahead(part), first) for part, first in parts]
    if kind == "numpy":
        return Feed("numpy", _chained(_through_numpy(part, sharding, first) for part, first in parts))
    row = max(math.prod(array.shape) for array in batches.arrays.values())
    shape = (max(part.batch_size for part, _ in parts), row)
    group = min(8, max(1, 2**20 // math.prod(sharding.shard_shape(shape))))
    if batches.remote or any(stage.may_fail for stage in batches.stages):
        group = 1
    if on_gpus:
        turn_cuda_graphs_off()

    def through_dali(part: Batches, first: int) -> Iterator[Batch]:
        stream = _through_dali(part, sharding, first, group)
        return checked(stream, part, first, hold=(DEPTH + 2) * group) if on_gpus else stream

    return Feed("dali", _chained(itertools.starmap(through_dali, parts)), ahead=group + DEPTH)


def _chained(streams: Iterator[Iterator[Batch]]) -> Generator[Batch, None, None]:
    """Unlike itertools.chain, it closes the stream that it is in."""
    for stream in streams:
        yield from stream


def _dali_problem() -> str | None:
    try:
        importlib.import_module(DALI)
    except ModuleNotFoundError:
        return "DALI is not installed"
    except (ImportError, OSError) as error:
        return f"DALI does not load ({error})"
    return None


def sharding_of(array: Array, rows: jax.sharding.NamedSharding) -> jax.sharding.NamedSharding:
    """Where a batch's array lies, if the batch's rows lie as `rows` says."""
    if not any(array.axes):
        return rows
    with jax.sharding.use_abstract_mesh(rows.mesh.abstract_mesh):
        within = spec(("batch", *array.axes), (rows.mesh.size, *array.shape))[1:]
    return jax.sharding.NamedSharding(rows.mesh, jax.sharding.PartitionSpec(rows.spec[0], *within))


def _slices(batches: Batches, sharding: jax.sharding.NamedSharding) -> dict[Any, Slice]:
    """What each of this process's devices holds."""
    slices: dict[Any, Slice] = {}
    for name, array in batches.arrays.items():
        shape = (batches.batch_size, *array.shape)
        for device, at in sharding_of(array, sharding).addressable_devices_indices_map(shape).items():
            assert at is not None
            slices.setdefault(device, (range(shape[0])[at[0]], {}))[1][name] = (slice(None), *at[1:])
    return slices


def _indices(batches: Batches, start: int) -> Iterator[int]:
    return itertools.count(start) if batches.count is None else iter(range(start, batches.count))


def _assemble(
    parts: dict[Any, dict[str, Any]], batches: Batches, sharding: jax.sharding.NamedSharding
) -> Batch:
    """Global arrays from each device's part. A part that is already on its device is not copied."""
    return {
        name: jax.make_array_from_single_device_arrays(
            (batches.batch_size, *array.shape),
            sharding_of(array, sharding),
            [_on(device, part[name]) for device, part in parts.items()],
        )
        for name, array in batches.arrays.items()
    }


def _on(device: Any, array: Any) -> jax.Array:
    return array if array.device == device else jax.device_put(array, device)


def _through_numpy(
    batches: Batches, sharding: jax.sharding.NamedSharding, start: int
) -> Generator[Batch, None, None]:
    slices, arrays = _slices(batches, sharding), batches.arrays
    shardings = {name: sharding_of(array, sharding) for name, array in arrays.items()}

    def part(read: dict[range, Arrays], name: str, at: Any) -> np.ndarray:
        return read[range(batches.batch_size)[at[0]]][name][:, *at[1:]]

    for index in _indices(batches, start):
        read = {rows: batches.read_arrays(index, rows) for rows in {rows for rows, _ in slices.values()}}
        yield {
            name: jax.make_array_from_callback(
                (batches.batch_size, *array.shape), shardings[name], functools.partial(part, read, name)
            )
            for name, array in arrays.items()
        }


def _through_dali(
    batches: Batches, sharding: jax.sharding.NamedSharding, start: int, group: int
) -> Generator[Batch, None, None]:
    """One unsharded DALI iterator for each GPU, or for each distinct slice on CPUs.

    The plugin's own `sharding=` needs CUDA, takes every device to hold different rows, and deals them by
    device id rather than by place in the mesh. One iteration of DALI's makes `group` steps.
    """
    slices = _slices(batches, sharding)
    failures: dict[int, Exception] = {}
    last = sys.maxsize if batches.count is None else batches.count - 1  # Past it, batches have another size.

    @functools.lru_cache(
        maxsize=(DEPTH + 2) * len(slices)
    )  # Stages, and devices with the same rows, share it.
    def read(first: int, rows: range) -> list[Read]:
        steps = []
        for index in range(first, first + group):
            try:
                steps.append(batches.read(min(index, last), rows))
            except Exception as error:  # DALI reads ahead, and would raise it before steps that are sound.
                failures[index] = error
                steps.append(Read(batches.padding(len(rows))))
        return steps

    pipelines = [_Pipelines(stage, slices, read, start, group) for stage in batches.stages]
    for index in _indices(batches, start):
        if (index - start) % group == 0:
            steps: dict[Any, list[Batch]] = {device: [{} for _ in range(group)] for device in slices}
            for pipeline in pipelines:
                for device, made in pipeline.next_group().items():
                    steps[device] = [step | more for step, more in zip(steps[device], made, strict=True)]
        if index in failures:
            raise failures[index]
        yield _assemble({device: ready.pop(0) for device, ready in steps.items()}, batches, sharding)


class _Pipelines:
    """One stage's DALI pipelines. CPU devices that hold the same part of its arrays share one."""

    def __init__(
        self,
        stage: Stage,
        slices: dict[Any, Slice],
        read: Callable[[int, range], list[Read]],
        start: int,
        group: int,
    ) -> None:
        self._keys = {
            device: (_gpu(device), rows, repr([within[name] for name in stage.arrays]))
            for device, (rows, within) in slices.items()
        }
        distinct = {key: device for device, key in self._keys.items()}
        self._iterators = {}
        for key, device in distinct.items():
            rows, within = slices[device]
            groups = map(read, itertools.count(start, group), itertools.repeat(rows))
            share = Share(len(rows), within, group, _gpu(device), len(distinct))
            self._iterators[key] = stage.on_device(groups, share)
        self._shapes = tuple(
            (name, (group, *np.broadcast_to(0, (len(rows), *array.shape))[within[name]].shape))
            for name, array in stage.arrays.items()
        )

    def next_group(self) -> dict[Any, list[Batch]]:
        """Each device's arrays, for each step of the group."""
        outputs = {key: next(iterator) for key, iterator in self._iterators.items()}
        return {
            device: _unstack({name: _on(device, x) for name, x in outputs[key].items()}, self._shapes)
            for device, key in self._keys.items()
        }


def _gpu(device: Any) -> int | None:
    return device.local_hardware_id if device.platform == "gpu" else None


@functools.partial(jax.jit, static_argnums=1)
def _unstack(group: Batch, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> list[Batch]:
    stacked = {name: group[name].reshape(shape) for name, shape in shapes}
    return [dict(zip(stacked, step, strict=True)) for step in zip(*stacked.values(), strict=True)]


def checked(stream: Iterator[Batch], batches: Batches, start: int, hold: int) -> Generator[Batch, None, None]:
    """`stream`, after its first `hold` batches were kept together and found equal to NumPy's.

    If DALI reused a buffer that JAX still holds, training would only get worse, with no error.
    """
    held = list(itertools.islice(stream, hold))
    stages = {name: stage for stage in batches.stages for name in stage.arrays}
    for index, batch in enumerate(held, start):
        read = functools.cache(functools.partial(batches.read_arrays, index))
        for name, array in batch.items():
            for shard in array.addressable_shards:
                rows, *within = shard.index
                expected = read(range(batches.batch_size)[rows])[name][:, *within]
                if not stages[name].agree(np.asarray(shard.data), expected):
                    raise TreadleError(
                        f"DALI gave wrong {name} on {shard.device} for step {index + 1}. "
                        "Set data.feed=numpy, which gives the right batches from the CPU."
                    )
    while held:
        yield held.pop(0)
    yield from stream
