"""Opens what a user's `build()` gives: anything with `len` and `[i]`. A few rows are tried first."""

import dataclasses
import itertools
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import xxhash

from treadle.data.config import OwnPart
from treadle.data.own.form import BadRow, Form, are_equal, arrays_of, refusal
from treadle.data.source import UNREAD, Arrays
from treadle.errors import InputError, explain
from treadle.keys import FREE, marked
from treadle.terminal import warn

SAMPLE = 16
"""The rows that are tried, evenly spaced."""
HASHED_BYTES = 2**28
"""Whole arrays up to this size are part of a source's identity."""


class Reader:
    """`key` is the source's place in the config. At most `readers` threads will ask for rows at once."""

    def __init__(self, part: OwnPart, key: str, readers: int) -> None:
        self.part, self.name = part, f"{key} ({type(part).__name__})"
        self._rows = rows = part.build()
        self.columns = _columns_of(rows)
        """The whole arrays, if that is what it gave."""
        self.count = self._count()
        places = np.unique(np.linspace(0, self.count - 1, SAMPLE).astype(int)).tolist()
        tried = {place: self._tried(place) for place in places}
        self.sample = {place: row for place, row in tried.items() if row is not None}
        """Those that could be read. Any other is refused when its turn comes."""
        if not self.sample:
            self._read(0)
            raise InputError(f"Row 0 of {self.name} could be read only at the second try. Mend the source.")
        for place in (place for place, row in self.sample.items() if not are_equal(row, self._tried(place))):
            raise InputError(
                f"Row {place:,} of {self.name} differs each time that it is read, so the run could not be "
                "repeated or resumed. Draw at random in data.transform, from the generator that it is given."
            )
        self.identity = self._identity(tried)
        self.turn: AbstractContextManager[Any] = threading.Lock()
        """Hold it while rows are read and copied."""
        self._shares_nothing = bool(self.columns) or (readers > 1 and self._bears_threads())
        if self._shares_nothing:
            self.turn = nullcontext()
        elif readers > 1:
            warn(
                f"{self.name} gives wrong rows when threads read it at once, so they take turns. If that is "
                "too slow, let its rows share no open file or buffer."
            )

    def row_name(self, place: int) -> str:
        return f"row {place:,} of {self.name}"

    def rows(self, places: Sequence[int]) -> Iterable[Any]:
        """A list, unless a row may last only until the next is read."""
        if self.columns:
            return ({name: x[place] for name, x in self.columns.items()} for place in places)
        with suppress(Exception):  # One at a time, the failure has a row.
            if places and getattr(self._rows, "__getitems__", None):  # PyTorch's way to ask for many at once.
                return [row for row, _ in zip(self._rows.__getitems__(places), places, strict=True)]
            if self._shares_nothing:
                return [self._rows[place] for place in places]
        return self._one_by_one(places)

    def _one_by_one(self, places: Sequence[int]) -> Iterator[Any]:
        rows = self._rows
        for place in places:
            try:
                row = rows[place]
            except Exception as error:
                raise refusal(self.row_name(place), f"raised {explain(error)}. Mend it.") from error
            yield row

    def _count(self) -> int:
        if isinstance(self._rows, Mapping) and not self.columns and 0 not in self._rows:
            raise InputError(
                f"{self.name} builds a dictionary of {list(self._rows)[:5]}. Return one of its splits, or "
                "make each value a NumPy array."
            )
        if not (hasattr(self._rows, "__len__") and hasattr(self._rows, "__getitem__")):
            raise InputError(
                f"{self.name} builds a {type(self._rows).__name__}. Return something with len(rows) and "
                "rows[i], which a resume needs in order to find its place."
            )
        counts = {len(x) for x in self.columns.values()} or {len(self._rows)}
        if len(counts) > 1:
            raise InputError(
                f"The arrays of {self.name} have {sorted(counts)} rows. Give each the same number."
            )
        if not min(counts):
            raise InputError(f"{self.name} has no rows. Check what it reads.")
        return min(counts)

    def _read(self, place: int) -> Arrays:
        try:
            return arrays_of(next(iter(self.rows([place])) if self.columns else self._one_by_one([place])))
        except BadRow as problem:
            raise refusal(self.row_name(place), problem) from None

    def _tried(self, place: int) -> Arrays | None:
        try:
            return self._read(place)
        except InputError:
            return None

    def _bears_threads(self) -> bool:
        """Each thread gives way at every call, so that a shared file or buffer shows at once."""
        try:
            held = list(self._one_by_one(list(self.sample)))
        except InputError:
            return False
        if not all(map(are_equal, self.sample.values(), map(arrays_of, held))):
            return False

        def read(place: int) -> Arrays | None:
            calls = itertools.count()
            sys.setprofile(lambda *_: time.sleep(1e-5 * (place % 3)) if next(calls) < 100 else None)
            try:
                return self._tried(place)
            finally:
                sys.setprofile(None)

        with ThreadPoolExecutor(SAMPLE) as pool:
            return all(map(are_equal, self.sample.values(), pool.map(read, self.sample)))

    def _identity(self, tried: dict[int, Arrays | None]) -> str:
        """A hash of its fields, its length and its small arrays, and then one of each row that was tried."""
        form = Form.of(self.sample.values(), ragged=True)
        whole = xxhash.xxh3_64(repr([_settings(self.part), self.count]).encode())
        for _, x in sorted(self.columns.items()):
            for first in range(0, len(x) if x.nbytes <= HASHED_BYTES else 0, 4096):
                whole.update(x[first : first + 4096].tobytes())
        rows = [_hash(row) if row and form.fits(row) else UNREAD for row in tried.values()]
        return " ".join([whole.hexdigest(), *rows])


def _columns_of(rows: Any) -> Arrays:
    if isinstance(rows, np.ndarray) and rows.dtype.names:
        return {name: rows[name] for name in rows.dtype.names}
    if isinstance(rows, np.ndarray) and not rows.dtype.hasobject:
        return {"inputs": rows}
    if isinstance(rows, Mapping) and all(
        isinstance(name, str) and hasattr(x, "__array__") for name, x in rows.items()
    ):
        return {name: np.atleast_1d(np.asarray(x)) for name, x in rows.items()}
    return {}


def _settings(value: Any) -> Any:
    """A source's fields, less those that are marked FREE and the paths, since data may move."""
    if dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value) if field.init}
        return [
            (name, _settings(getattr(value, name))) for name in sorted(names - {*marked(type(value), FREE)})
        ]
    if isinstance(value, Mapping):
        return sorted((str(name), _settings(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_settings, value))
    if isinstance(value, str | os.PathLike):
        return None if re.search(r"/|\.[a-z]\w*$", os.fspath(value)) else os.fspath(value)
    return value


def _hash(row: Arrays) -> str:
    parts = (repr((name, x.shape, x.dtype.str)).encode() + x.tobytes() for name, x in sorted(row.items()))
    return xxhash.xxh32_hexdigest(b"".join(parts))
