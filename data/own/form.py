"""The arrays that every row must have, and the stacking of rows that have them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np

from treadle.data.sampling.batches import Halted
from treadle.data.source import Array, Arrays
from treadle.errors import InputError
from treadle.parallel.cluster import group

_NARROW = {"i": np.int32, "u": np.uint32, "f": np.float32}  # As JAX holds those of 64 bits.


class BadRow(ValueError):
    """What is wrong with a row. Whoever knows its name passes this to `refusal`."""


def refusal(row: str, problem: object) -> InputError:
    """A lone process saves its steps before it stops. One rank of several cannot, as a save needs all."""
    return (Halted if group.size() == 1 else InputError)(f"{row[0].upper()}{row[1:]} {problem}")


def named(row: Any) -> Mapping[str, Any]:
    """A row's values by name. A pair is `inputs` and `targets`, and a lone array is `inputs`."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, np.void) and row.dtype.names:
        return {name: row[name] for name in row.dtype.names}
    if isinstance(row, tuple) and hasattr(row, "_asdict"):
        return row._asdict()
    if isinstance(row, tuple) and len(row) in (1, 2):
        return dict(zip(("inputs", "targets"), row, strict=False))
    if hasattr(row, "__array__"):
        return {"inputs": row}
    raise BadRow(f"is {row!r:.60}. Make each row a dictionary of arrays.")


def as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in "biuf" or not isinstance(name, str):
        raise BadRow(
            f"has {name!r}: {value!r:.60}, which is no array of numbers. Convert it, or leave it out."
        )
    return array


def arrays_of(row: Any) -> Arrays:
    """A copy, since a source may use its buffers again."""
    arrays = {name: as_array(name, value).copy() for name, value in named(row).items()}
    if not arrays:
        raise BadRow("is empty. Make each row a dictionary of arrays.")
    return arrays


class Column(NamedTuple):
    shape: tuple[int | None, ...]
    """None for a size that differs between rows."""
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('any' if size is None else str(size) for size in self.shape)}]"

    def holds(self, array: np.ndarray) -> bool:
        sizes = zip(self.shape, array.shape, strict=False)
        fits = array.ndim == len(self.shape) and all(size in (None, actual) for size, actual in sizes)
        return fits and array.dtype == self.dtype


class Form:
    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    @classmethod
    def of(cls, rows: Iterable[Arrays], *, ragged: bool = False) -> Self:
        """That of most of `rows`. If it is `ragged`, the sizes of all arrays but `weights` are left open."""

        def column(name: str, x: np.ndarray) -> Column:
            return Column((None,) * x.ndim if ragged and name != "weights" else x.shape, x.dtype)

        forms = Counter(tuple((name, column(name, row[name])) for name in sorted(row)) for row in rows)
        return cls(dict(forms.most_common(1)[0][0]))

    @property
    def arrays(self) -> dict[str, Array]:
        """What `stack` gives, where no size is open."""
        return {
            name: Array(shape, narrow_type(dtype))  # type: ignore[arg-type]
            for name, (shape, dtype) in self.columns.items()
        }

    def checked(self, row: Any) -> Arrays:
        row = named(row)
        if row.keys() != self.columns.keys():
            raise BadRow(f"has {list(row)}, and other rows have {list(self.columns)}. Give each the same.")
        return {name: self._array(name, row[name]) for name in self.columns}

    def fits(self, row: Arrays) -> bool:
        return row.keys() == self.columns.keys() and all(
            x.holds(row[name]) for name, x in self.columns.items()
        )

    def stack(self, rows: Iterable[Any], count: int, name_of: Callable[[int], str]) -> Arrays:
        """Unless `rows` is a list, each is copied before the next is asked for."""
        stacked = {name: empty((count, *shape), dtype) for name, (shape, dtype) in self.columns.items()}
        if not (isinstance(rows, list) and self._fill_at_once(stacked, rows)):
            for at, row in enumerate(rows):
                try:
                    for name, x in self.checked(row).items():
                        stacked[name][at] = x
                except BadRow as problem:
                    raise refusal(name_of(at), problem) from None
        return {name: narrowed(name, x, name_of) for name, x in stacked.items()}

    def _fill_at_once(self, stacked: Arrays, rows: list[Any]) -> bool:
        """With no Python for each row. It gives up at anything unusual, which `checked` then looks at."""
        try:
            rows = rows if {*map(type, rows)} == {dict} else list(map(named, rows))
            if {*map(len, rows)} != {len(stacked)}:
                return False
            for name, into in stacked.items():
                values = list(map(itemgetter(name), rows))
                (kind,) = {*map(type, values)}
                if into.ndim == 1:
                    if np.dtype(kind) != into.dtype:
                        return False
                    into[:] = values
                    continue
                values = values if kind is np.ndarray else list(map(np.asarray, values))
                if {*map(len, values)} != {into.shape[1]}:
                    return False
                np.concatenate(values, out=into.reshape(-1, *into.shape[2:]), casting="no")
        except (KeyError, IndexError, TypeError, ValueError, OverflowError, RuntimeError):
            return False
        return True

    def _array(self, name: str, value: Any) -> np.ndarray:
        array, column = as_array(name, value), self.columns[name]
        if isinstance(value, int | list) and array.dtype.kind == "i" and column.dtype.kind == "f":
            array = array.astype(column.dtype)  # JSON writes 1.0 as 1.
        if not column.holds(array):
            raise BadRow(
                f"has {name} as {Column(array.shape, array.dtype)}, and other rows have {column}. "
                "Give each row the same shape and type."
            )
        return array


def narrow_type(dtype: np.dtype) -> type:
    return _NARROW[dtype.kind] if dtype.itemsize > 4 else dtype.type


def narrowed(name: str, x: np.ndarray, name_of: Callable[[int], str]) -> np.ndarray:
    """Stacked rows in 32 bits at most. A whole number that would wrap round is refused."""
    narrow: np.ndarray = x.astype(narrow_type(x.dtype), copy=False)
    if narrow is not x and x.dtype.kind != "f" and (wrapped := narrow != x).any():
        problem = f"has {x[wrapped][0]} in {name}, which {narrow.dtype} cannot hold. Use smaller numbers."
        raise refusal(name_of(np.argwhere(wrapped)[0, 0]), problem)
    return narrow


def empty(shape: Sequence[Any], dtype: Any) -> np.ndarray:
    """An array that starts on a multiple of 64 bytes, which JAX on a CPU takes without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def are_equal(one: Arrays | None, other: Arrays | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.keys() == other.keys() and all(np.array_equal(x, other[name], True) for name, x in one.items())
