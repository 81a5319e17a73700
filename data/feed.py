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

from treadle.data.sampling.batches import Array, Batches
from treadle.data.sampling.rows import Block, blank
from treadle.errors import InputError, TreadleError
from treadle.parallel.compat import turn_cuda_graphs_off
from treadle.parallel.sharding import spec
from treadle.terminal import say

DALI = "nvidia.dali.plugin.jax"
DEPTH = 2  # Iterations that DALI keeps in flight, and batches that wait ready for the step.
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
    if kind != "numpy" and (problem := _dali_problem()):
        if kind == "dali":
            raise InputError(
                f"data.feed=dali, but {problem}. Install nvidia-dali-cuda120, or set data.feed=numpy."
            )
        say(f"The NumPy feed is in use, because {problem}. Its batches are the same.")
        kind = "numpy"
    parts = list(batches.stretches(start))
    if batches.remote:
        from treadle.data.sampling.ahead import read_ahead

        parts = [(read_ahead(part), first) for part, first in parts]
    if kind == "numpy":
        return Feed("numpy", _chained(_through_numpy(part, sharding, first) for part, first in parts))
    row = max(math.prod(array.shape) for array in batches.arrays.values())
    shape = (max(part.batch_size for part, _ in parts), row)
    group = 1 if batches.remote else min(8, max(1, 2**20 // math.prod(sharding.shard_shape(shape))))
    if on_gpus := any(device.platform == "gpu" for device in sharding.mesh.local_devices):
        turn_cuda_graphs_off()
        if batches.images:
            say("Images are decoded on the GPU, whose pixels may differ from the CPU's by a level or two.")

    def through_dali(part: Batches, first: int) -> Iterator[Batch]:
        stream = (_with_images if part.images else _through_dali)(part, sharding, first, group)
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
    found: dict[Any, Slice] = {}
    for name, array in batches.arrays.items():
        shape = (batches.batch_size, *array.shape)
        for device, at in sharding_of(array, sharding).addressable_devices_indices_map(shape).items():
            assert at is not None
            found.setdefault(device, (range(shape[0])[at[0]], {}))[1][name] = (slice(None), *at[1:])
    return found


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
        if all(name in part for part in parts.values())
    }


def _on(device: Any, array: Any) -> jax.Array:
    return array if array.device == device else jax.device_put(array, device)


def _through_numpy(
    batches: Batches, sharding: jax.sharding.NamedSharding, start: int
) -> Generator[Batch, None, None]:
    slices = _slices(batches, sharding)
    for index in _indices(batches, start):
        read = {rows: batches.read_arrays(index, rows) for rows in {rows for rows, _ in slices.values()}}
        parts = {
            device: {name: read[rows][name][at] for name, at in within.items()}
            for device, (rows, within) in slices.items()
        }
        yield _assemble(parts, batches, sharding)


def _through_dali(
    batches: Batches, sharding: jax.sharding.NamedSharding, start: int, group: int
) -> Generator[Batch, None, None]:
    """One unsharded DALI iterator for each GPU, or for each distinct slice on CPUs.

    The plugin's own `sharding=` needs CUDA, takes every device to hold different rows, and deals them by
    device id rather than by place in the mesh. A DALI sample here is one step's slice, and a DALI batch is
    `group` steps, because an iteration costs the host as much as reading 300,000 tokens does.
    """
    slices = _slices(batches, sharding)
    failures: dict[int, Exception] = {}
    last = sys.maxsize if batches.count is None else batches.count - 1  # Past it, batches have another size.

    @functools.lru_cache(maxsize=(DEPTH + 2) * len(slices))  # Devices that hold the same rows share a read.
    def read(first: int, rows: range) -> list[Any]:
        steps = []
        for index in range(first, first + group):
            try:
                steps.append((batches.read if batches.plain else batches.read_arrays)(min(index, last), rows))
            except Exception as error:  # DALI reads ahead, and would raise it before steps that are sound.
                failures[index] = error
                steps.append(_nothing(batches, len(rows)))
        return steps

    def source(rows: range, within: dict[str, tuple]) -> Iterator[list]:
        for first in itertools.count(start, group):
            kinds = zip(*(_cut(step, within) for step in read(first, rows)), strict=True)
            yield [list(map(np.ascontiguousarray, steps)) for steps in kinds]

    keys = {d: (_gpu(d), repr(at)) for d, at in slices.items()}
    width = sharding.shard_shape((batches.batch_size, batches.seq_len))[1] if batches.plain else None
    iterators = {
        key: _dali_iterator(source(*slices[device]), key[0], group, list(batches.arrays), width)
        for key, device in {key: device for device, key in keys.items()}.items()
    }
    for index in _indices(batches, start):
        if (index - start) % group == 0:
            outputs = {key: next(iterator) for key, iterator in iterators.items()}
            steps = {d: _unstack({n: _on(d, a) for n, a in outputs[key].items()}) for d, key in keys.items()}
        if index in failures:
            raise failures[index]
        yield _assemble({device: ready.pop(0) for device, ready in steps.items()}, batches, sharding)


def _with_images(
    batches: Batches, sharding: jax.sharding.NamedSharding, start: int, group: int
) -> Generator[Batch, None, None]:
    """The tokens go as text does. Each GPU decodes its own rows' images, and CPU devices share the work."""
    keys = {device: (_gpu(device), rows) for device, (rows, _) in _slices(batches, sharding).items()}
    assert batches.images
    distinct = set(keys.values())
    decoders = {
        (gpu, rows): batches.images.on_device(batches, start, rows, gpu, len(distinct))
        for gpu, rows in distinct
    }
    for batch in _through_dali(batches.without_images(), sharding, start, group):
        decoded = {key: next(decoder) for key, decoder in decoders.items()}
        parts = {device: {"images": decoded[key]} for device, key in keys.items()}
        yield batch | _assemble(parts, batches, sharding)


def _gpu(device: Any) -> int | None:
    return device.local_hardware_id if device.platform == "gpu" else None


def _nothing(batches: Batches, rows: int) -> Block | dict[str, np.ndarray]:
    """What stands in for rows that could not be read."""
    if batches.plain:
        return blank(rows, batches.seq_len, batches.tokenizer)
    return {name: np.zeros((rows, *each.shape), each.dtype) for name, each in batches.arrays.items()}


def _cut(step: Block | dict[str, np.ndarray], within: dict[str, tuple]) -> list[np.ndarray]:
    """A device's part of the rows that were read for it."""
    if isinstance(step, dict):
        return [step[name][at] for name, at in within.items()]
    (tokens, weights), (_, columns) = step, within["inputs"]
    narrow = tokens[:, columns.start : columns.stop and columns.stop + 1]
    return [narrow, weights[:, columns]] if weights is not None and "weights" in within else [narrow]


@jax.jit
def _unstack(group: Batch) -> list[Batch]:
    return [dict(zip(group, step, strict=True)) for step in zip(*group.values(), strict=True)]


def _dali_iterator(
    source: Iterator, gpu: int | None, group: int, names: list[str], width: int | None
) -> Iterator[Batch]:
    """Its arrays are [group, rows, ...]. With a `width`, it widens and shifts plain text on the device."""
    from nvidia.dali import fn, types
    from nvidia.dali.plugin.jax import data_iterator

    def pipeline() -> tuple:
        given = fn.external_source(source, num_outputs=len(names) - bool(width), batch=True)
        first, *others = (array if gpu is None else array.gpu() for array in given)
        if not width:
            return first, *others
        wide = fn.cast(first, dtype=types.DALIDataType.INT32)
        return *(fn.slice(wide, start=[i], shape=[width], axes=[1]) for i in (0, 1)), *others

    build: Callable = data_iterator(pipeline, output_map=names)
    return build(batch_size=group, num_threads=1, device_id=gpu, prefetch_queue_depth=DEPTH)


def checked(stream: Iterator[Batch], batches: Batches, start: int, hold: int) -> Generator[Batch, None, None]:
    """`stream`, after its first `hold` batches were kept together and found equal to NumPy's.

    Images need only be as close as two decoders are.
    If DALI reused a buffer that JAX still holds, training would only get worse, with no error.
    """
    held = list(itertools.islice(stream, hold))
    for index, batch in enumerate(held, start):
        read = functools.cache(functools.partial(batches.read_arrays, index))
        for name, array in batch.items():
            same = batches.images.agree if batches.images and name == "images" else np.array_equal
            for shard in array.addressable_shards:
                rows, *within = shard.index
                expected = read(range(batches.batch_size)[rows])[name][:, *within]
                if not same(np.asarray(shard.data), expected):
                    raise TreadleError(
                        f"DALI gave wrong {name} on {shard.device} for step {index + 1}. "
                        "Set data.feed=numpy, which gives the right batches from the CPU."
                    )
    while held:
        yield held.pop(0)
    yield from stream
