"""Sources whose rows the user's code makes or changes, one row at a time."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from treadle.data.own.form import BadRow, Form, are_equal, arrays_of, empty, named, narrowed, refusal
from treadle.data.own.graph import RAW, Graph, Raw
from treadle.data.own.reader import SAMPLE, Reader
from treadle.data.sampling.order import epoch_keys, permute
from treadle.data.sampling.rows import TokenSource
from treadle.data.source import Array, Arrays, Copy, Read, Source, Stage
from treadle.errors import InputError, explain

Transform = Callable[[dict[str, np.ndarray], np.random.Generator], Any]

MOST_HELD_OUT = 50_000
_HOLDOUT_KEY = epoch_keys(0, "holdout", np.zeros(1))


class Vocabulary(NamedTuple):
    """The ids that a model has, and the arrays of a row that hold such ids."""

    size: int | None = None
    arrays: tuple[str, ...] = ()


class RowSource(Source):
    """It checks each row against those that it tried, after the `transform` if there is one."""

    calls_user = True
    _turn: AbstractContextManager[Any] = nullcontext()

    def __init__(
        self, name: str, sample: Mapping[int, Arrays], transform: Transform | None, vocabulary: Vocabulary
    ) -> None:
        self.name, self._transform, self._vocabulary = name, transform, vocabulary
        self._sample = self._transformed_sample(sample) if transform else dict(sample)
        self.graph: Graph | None = None
        self._form = Form.of(self._sample.values())
        self.weights: tuple[Any, ...] | None = None
        """The shape of a row's weights, if batches have any."""
        if "weights" in self._form.columns:
            self.weights = self._form.columns["weights"].shape

    @abstractmethod
    def _rows(self, places: Sequence[int]) -> Iterable[Any]: ...

    @abstractmethod
    def _row_name(self, place: int) -> str: ...

    @property
    def stages(self) -> list[Stage]:  # type: ignore[override]
        weights = {} if self.weights is None else {"weights": Array(self.weights, np.float32)}
        return [self.graph, Copy(weights)] if self.graph else [Copy(self._form.arrays | weights)]

    def read(self, places: Sequence[int]) -> Arrays:
        if self._transform:
            return self.draw(places, 0, np.array(places))
        with self._turn:
            return self._finished(self._stacked(self._rows(places), places), places)

    def draw(self, places: Sequence[int], seed: int, positions: np.ndarray) -> Arrays:
        if not self._transform:
            return self.read(places)
        with self._turn:
            rows = [self._copied(row, place) for row, place in zip(self._rows(places), places, strict=True)]
        keys = epoch_keys(seed, "transform", positions).tolist()
        return self._finished(self._stacked(map(self._transformed, rows, places, keys), places), places)

    def padding(self, rows: int) -> Arrays:
        """Copies of a real row, since zeros might give a loss that is not finite."""
        arrays = {name: np.repeat(x, rows, axis=0) for name, x in self._filler.items()}
        return arrays | (
            {} if self.weights is None else {"weights": np.zeros((rows, *self.weights), np.float32)}
        )

    @functools.cached_property
    def _filler(self) -> Arrays:
        if self.graph:
            return {RAW: _objects([self.graph.sound])}
        place, row = next((place, row) for place, row in self._sample.items() if self._form.fits(row))
        return self._stacked([row], [place])

    def raw_sample(self) -> list[Raw]:
        rows = self._sample.items()
        return [self._raw(row, place) for place, row in rows if self._form.fits(row)]

    def _raw(self, row: Arrays, place: int) -> Raw:
        return Raw(self._row_name(place), {name: x for name, x in row.items() if name != "weights"})

    def _namer(self, places: Sequence[int]) -> Callable[[int], str]:
        return lambda at: ("after data.transform, " if self._transform else "") + self._row_name(places[at])

    def _stacked(self, rows: Any, places: Sequence[int]) -> Arrays:
        if not self.graph:
            return self._form.stack(rows, len(places), self._namer(places))
        checked = []
        for at, row in enumerate(rows):
            try:
                checked.append(arrays_of(self._form.checked(row)))
            except BadRow as problem:
                raise refusal(self._namer(places)(at), problem) from None
        arrays = {RAW: _objects(list(map(self._raw, checked, places)))}
        if checked and "weights" in self._form.columns:
            arrays["weights"] = np.stack([row["weights"] for row in checked])
        return arrays

    def _finished(self, arrays: Arrays, places: Sequence[int]) -> Arrays:
        """With weights in the shape that batches have, and with no id that the model lacks."""
        if self.weights is not None:
            given = arrays.get("weights", np.ones(len(places)))
            arrays["weights"] = np.empty((len(places), *self.weights), np.float32)
            arrays["weights"].T[...] = given.T
        size, names = self._vocabulary
        for name in (name for name in names if size and name in arrays and arrays[name].dtype.kind in "iu"):
            unknown = (arrays[name] < 0) | (arrays[name] >= size)
            if name == "targets" and unknown.shape[1:] == self.weights:
                unknown &= arrays["weights"] != 0
            if unknown.any():
                raise refusal(
                    self._namer(places)(np.argwhere(unknown)[0, 0]),
                    f"has the id {arrays[name][unknown][0]} in {name}, and the model has ids from 0 to "
                    f"{size - 1}. Set model.vocab_size, or mend the row.",  # type: ignore[operator]
                )
        return arrays

    def _copied(self, row: Any, place: int) -> Arrays:
        try:
            return arrays_of(row)
        except BadRow as problem:
            raise refusal(self._row_name(place), problem) from None

    def _transformed(self, row: Arrays, place: int, key: int) -> Mapping[str, Any]:
        assert self._transform
        masks = [name for name in row if name.endswith("weights")]
        try:
            changed = named(self._transform(row, np.random.Generator(np.random.PCG64(key))))
            if lost := [name for name in masks if name not in changed]:
                raise BadRow(f"has lost its {lost[0]}, which say what is under the loss. Return them too.")
        except BadRow as problem:
            raise refusal(self._namer([place])(0), problem) from None
        except Exception as error:
            problem_text = f"made data.transform raise {explain(error)}. Mend either."
            raise refusal(self._row_name(place), problem_text) from error
        return changed

    def _transformed_sample(self, sample: Mapping[int, Arrays]) -> dict[int, Arrays]:
        changed = {}
        for place, row in sample.items():
            try:
                first, again = (arrays_of(self._transformed(arrays_of(row), place, place)) for _ in range(2))
            except BadRow as problem:
                failure = refusal(self._namer([place])(0), problem)
                continue
            except InputError as error:  # It is refused when its turn comes.
                failure = error
                continue
            if not are_equal(first, again):
                raise InputError(
                    "data.transform gives another row each time, so the run could not be repeated or "
                    "resumed. Draw only from the generator that it is given."
                )
            changed[place] = first
        if not changed:
            raise failure
        return changed


class OwnRows(RowSource):
    """A user's rows: all of them or, with `part`, that stretch of a fixed shuffle of them."""

    def __init__(
        self,
        reader: Reader,
        part: range | None,
        vocabulary: Vocabulary,
        *,
        training: bool,
        transform: Transform | None = None,
    ) -> None:
        self._reader, self._part, self._turn = reader, part, reader.turn
        self.count = reader.count if part is None else len(part)
        super().__init__(reader.name, reader.sample, transform, vocabulary)
        if callable(getattr(reader.part, "graph", None)):
            self._form = Form.of(self._sample.values(), ragged=True)
            self.graph = Graph(reader.part, reader.name, self.raw_sample(), training=training)
        odd = {place: row for place, row in self._sample.items() if not self._form.fits(row)}
        if 2 * len(odd) >= len(self._sample) and not training:  # Evaluation may come only after hours.
            try:
                self._stacked(list(odd.values()), list(odd))
            except InputError as error:
                raise InputError(f"{error} Validation rows are not transformed.") from None
        self.weights = self.weights or ()

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if self._part is None:
            return rows
        return permute(self._part.start + rows, self._reader.count, _HOLDOUT_KEY)

    def read(self, places: Sequence[int]) -> Arrays:
        columns = self._reader.columns
        if self.graph or self._transform or not columns or any(x.dtype.hasobject for x in columns.values()):
            return super().read(places)
        taken = {name: narrowed(name, _take(x, places), self._namer(places)) for name, x in columns.items()}
        return self._finished(taken, places)

    def _rows(self, places: Sequence[int]) -> Iterable[Any]:
        return self._reader.rows(places)

    def _row_name(self, place: int) -> str:
        return self._reader.row_name(place)


class TextRows(RowSource):
    """Text as a batch holds it, for a transform or to be mixed with a user's rows."""

    def __init__(self, text: TokenSource, name: str, transform: Transform | None, vocabulary: Vocabulary):
        self._text, self.name, self.count, self.remote = text, name, text.count, text.remote
        rows = np.unique(np.linspace(0, text.count - 1, SAMPLE).astype(int))
        places = text.locate(rows, _HOLDOUT_KEY).tolist()
        super().__init__(name, dict(zip(places, self._rows(places), strict=True)), transform, vocabulary)

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return self._text.locate(rows, keys)

    def _rows(self, places: Sequence[int]) -> Iterable[Any]:
        (shift,) = self._text.stages
        arrays = shift.on_host(Read(self._text.read(places)))
        return ({name: x[row] for name, x in arrays.items()} for row in range(len(places)))

    def _row_name(self, place: int) -> str:
        return f"the row at token {self._text.spans(place)[0][0]:,} of {self.name}"


def split(reader: Reader, holdout: float) -> tuple[range | None, range | None]:
    """The parts to train on and to hold out. They are shuffled, since rows often come sorted by class."""
    if not holdout:
        return None, None
    if reader.count < 2:
        raise InputError(f"{reader.name} has one row, so none can be held out. Set data.holdout=0.")
    held = min(max(1, round(holdout * reader.count)), MOST_HELD_OUT)
    return range(held, reader.count), range(held)


def make_alike(sources: Sequence[RowSource]) -> None:
    """Gives a mixture's sources the same weights, and refuses those that cannot share a batch."""
    shapes = [source.weights for source in sources if source.weights is not None]
    texts = [source._form.columns.get("targets") for source in sources if isinstance(source, TextRows)]
    if shapes:
        shape = max([*shapes, *(column.shape for column in texts if column)], key=len)
        for source in sources:
            source.weights = source.weights or shape
    first, *others = sources
    for other in others:
        ours, theirs = (_described(source) for source in (first, other))
        if ours != theirs:
            raise InputError(
                f"{first.name} has {ours}, and {other.name} has {theirs}. Give a mixture's sources the same."
            )
        if (first.graph or other.graph) and not _have_one_graph(first, other):
            raise InputError(
                f"{first.name} and {other.name} have different graphs. Give a mixture's the same."
            )


def _described(source: RowSource) -> str:
    arrays = sorted((name, array) for stage in source.stages for name, array in stage.arrays.items())
    return ", ".join(f"{name} as {np.dtype(array.dtype)}{list(array.shape)}" for name, array in arrays)


def _have_one_graph(first: RowSource, other: RowSource) -> bool:
    """Whether the graph of `first`, which will serve both, makes of the other's row what its own does."""
    if not (first.graph and other.graph and first._form.columns == other._form.columns):
        return False
    read = Read({RAW: _objects([other.graph.sound] * SAMPLE)}, seed=0)
    return are_equal(first.graph.on_host(read), other.graph.on_host(read))


def _take(x: np.ndarray, places: Sequence[int]) -> np.ndarray:
    if not x.flags.c_contiguous:  # `take` would copy all of it first.
        return x[np.array(places, int)]
    return x.take(np.array(places, int), 0, empty((len(places), *x.shape[1:]), x.dtype), "clip")


def _objects(items: list[Raw]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
