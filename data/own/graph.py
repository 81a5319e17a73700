"""The stage that runs a source's own DALI operators. Their random settings come from each row's key."""

import collections
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.data.own.form import Form, refusal
from treadle.data.sampling.order import epoch_keys
from treadle.data.source import DEPTH, Arrays, Read, Share, Stage
from treadle.errors import InputError, explain

RAW = "graph.rows"
"""Among what a source reads: an array of `Raw` objects."""
AT_ONCE = 64  # Rows that the host's pipeline takes.


class Raw(NamedTuple):
    name: str
    arrays: Arrays


class Draw(NamedTuple):
    low: float
    high: float
    shape: tuple[int, ...]


class GraphContext:
    """What a source's `graph` is given beside the row."""

    def __init__(self, training: bool, on_gpu: bool) -> None:
        self.training = training
        self.device, self.decoder = ("gpu", "mixed") if on_gpu else ("cpu", "cpu")
        self.draws: list[Draw] = []
        self._node: Callable[[int], Any] = lambda number: None

    def uniform(self, low: float = 0.0, high: float = 1.0, shape: Sequence[int] = ()) -> Any:
        """A node of float32 that the seed and the row's place fix. In evaluation it is halfway."""
        self.draws.append(Draw(low, high, tuple(shape)))
        return self._node(len(self.draws) - 1)


class Graph(Stage):
    """`part.graph(row, context)` makes a batch's arrays of a row's. It is tried on `sample` at once."""

    may_fail = True

    def __init__(self, part: Any, name: str, sample: Sequence[Raw], *, training: bool) -> None:
        try:
            import nvidia.dali  # noqa: F401
        except (ImportError, OSError) as error:
            raise InputError(
                f"The graph of {name} needs DALI, which does not load ({error}). On Linux, run: "
                "pip install nvidia-dali-cuda120"
            ) from None
        self._function, self._name, self._training = part.graph, name, training
        self._inputs, self._lock = sorted(sample[0].arrays), threading.Lock()
        self._host: Any = self._host_pipeline()
        made = {}
        for raw in sample:
            try:
                made[raw.name] = self._alone(raw, Read({}), 0)
            except InputError as error:  # It is refused when its turn comes.
                failure = error
        if not made:
            raise failure
        self._form = Form.of(made.values())
        self.arrays = self._form.arrays
        self.sound = next(raw for raw in sample if raw.name in made and self._form.fits(made[raw.name]))
        """A row that it takes."""

    def on_host(self, read: Read) -> Arrays:
        raws = list(read.arrays[RAW])

        def rows() -> Iterator[Arrays]:
            for first in range(0, len(raws), AT_ONCE):
                some = raws[first : first + AT_ONCE]
                try:
                    yield from self._run(some, read, first)
                except RuntimeError:
                    yield from (self._alone(raw, read, at) for at, raw in enumerate(some, first))

        return self._form.stack(rows(), len(raws), lambda at: f"after its graph, {raws[at].name}")

    def on_device(self, groups: Iterator[list[Read]], share: Share) -> Iterator[dict[str, Any]]:
        from nvidia.dali import fn
        from nvidia.dali.plugin.jax import data_iterator

        pending: collections.deque[Read] = collections.deque()

        def inputs() -> Iterator[list[Any]]:
            for (read,) in groups:
                pending.append(read)
                yield self._given(list(read.arrays[RAW]), read, 0)

        def pipeline() -> tuple[Any, ...]:
            given = fn.external_source(inputs(), num_outputs=len(self._inputs) + len(self._draws))
            made, _ = self._nodes(given.__getitem__, on_gpu=share.gpu is not None)
            return tuple(made[name] if share.gpu is None else made[name].gpu() for name in self.arrays)

        warnings.filterwarnings("ignore", "The external source node .* not used")  # A row may hold more.
        threads = min(16, max(1, len(os.sched_getaffinity(0)) // share.peers))
        build: Any = data_iterator(pipeline, output_map=list(self.arrays), prepare_first_batch=False)
        iterator = build(
            batch_size=share.rows, num_threads=threads, device_id=share.gpu, prefetch_queue_depth=DEPTH
        )
        while True:
            try:
                made = next(iterator)
                if any(made[name].shape[1:] != array.shape for name, array in self.arrays.items()):
                    raise RuntimeError("its arrays have other shapes than on the CPU")
            except RuntimeError as error:
                for read in pending:
                    self.on_host(read)  # It names the row, if one is the cause.
                raise InputError(
                    f"The graph of {self._name} fails on the device alone ({_reason(error)}). Mend it, or "
                    "set data.feed=numpy to run it on the CPU."
                ) from error
            pending.popleft()
            yield made

    def agree(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """A GPU's decoders and filters round in their own way, but another row would be far off."""
        difference = np.nan_to_num(actual.astype(float) - expected)
        return bool(np.linalg.norm(difference) <= 0.1 * np.linalg.norm(np.nan_to_num(expected.astype(float))))

    def _nodes(self, given: Callable[[int], Any], *, on_gpu: bool) -> tuple[dict[str, Any], list[Draw]]:
        """`given` has a node for each number: first of the row's arrays, and then of the draws."""
        from nvidia.dali.data_node import DataNode

        context = GraphContext(self._training, on_gpu)
        context._node = lambda number: given(len(self._inputs) + number)
        try:
            made = self._function({name: given(at) for at, name in enumerate(self._inputs)}, context)
        except Exception as error:
            raise InputError(f"The graph of {self._name} raised {explain(error)}. Mend it.") from error
        if not (made and isinstance(made, Mapping) and all(isinstance(x, DataNode) for x in made.values())):
            raise InputError(f"The graph of {self._name} must return a dictionary of DALI's nodes.")
        if "weights" in made:
            raise InputError(f"The graph of {self._name} makes weights. Give those in the source's rows.")
        return dict(made), context.draws

    def _host_pipeline(self) -> Any:
        from nvidia.dali import Pipeline, fn

        pipeline = Pipeline(AT_ONCE, min(8, os.cpu_count() or 1), device_id=None, prefetch_queue_depth=1)
        sources: list[Any] = []

        def source(number: int) -> Any:
            sources.append(fn.external_source(name=f"input{number}"))
            return sources[-1]

        with pipeline:
            made, self._draws = self._nodes(source, on_gpu=False)
            self._outputs = list(made)
            pipeline.set_outputs(*made.values(), *sources)  # DALI refuses a feed for an input that is unused.
        if stateful := _stateful_operator(made.values()):
            raise InputError(
                f"The graph of {self._name} uses {stateful}, whose results would depend on the mesh and on "
                "restarts. Take data from the row, and random settings from context.uniform."
            )
        return pipeline

    def _given(self, raws: Sequence[Raw], read: Read, first: int) -> list[Any]:
        given: list[Any] = [[raw.arrays[name] for raw in raws] for name in self._inputs]
        for number, (low, high, shape) in enumerate(self._draws):
            size = math.prod(shape)
            shares = np.full(len(raws) * size, 0.5)
            if read.seed is not None:
                places = (read.first + first) * size + np.arange(len(shares))
                shares = (epoch_keys(read.seed, f"graph/{number}", places) >> np.uint64(40)) / 2**24
            given.append((low + np.subtract(high, low) * shares.reshape(-1, *shape)).astype(np.float32))
        return given

    def _run(self, raws: Sequence[Raw], read: Read, first: int) -> list[Arrays]:
        with self._lock:
            pipeline, self._host = (
                self._host or self._host_pipeline(),
                None,
            )  # One that fails cannot run again.
            outputs = pipeline.run(**{f"input{at}": x for at, x in enumerate(self._given(raws, read, first))})
            self._host = pipeline
            made = dict(zip(self._outputs, outputs, strict=False))
            return [{name: np.array(x[row]) for name, x in made.items()} for row in range(len(raws))]

    def _alone(self, raw: Raw, read: Read, at: int) -> Arrays:
        try:
            return self._run([raw], read, at)[0]
        except RuntimeError as error:
            raise refusal(raw.name, f"fails in its graph: {_reason(error)}. Mend either.") from error


def _stateful_operator(nodes: Any) -> str | None:
    """The name of one that draws at random or reads by itself, among those that lead to `nodes`."""
    pending, seen = [node.source for node in nodes], set()
    while pending:
        if id(operator := pending.pop()) in seen:
            continue
        seen.add(id(operator))
        schema = operator._op.schema
        if schema.IsStateful() and not operator.name.startswith("input"):
            return ".".join([*schema.ModulePath(), schema.OperatorName()])
        pending += [node.source for node in operator.inputs]
    return None


def _reason(error: Exception) -> str:
    """The part of DALI's error that is no traceback."""
    text = (
        str(error).rpartition("encountered:")[2].partition("C++ context")[0].partition("Current pipeline")[0]
    )
    return " ".join(text.split())[:200].rstrip(".")
