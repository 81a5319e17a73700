"""Queries over more numbers than memory holds, which DuckDB runs by spilling to disk."""

import errno
import functools
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.storage import Location

_downloading = threading.Lock()


def memory_limit(rows: int) -> int:
    """DuckDB's bytes. It needs some for each run that it spills, so billions of rows get a few GB."""
    return 32 * 10**6 + rows * 3 // 2


def duckdb() -> Any:
    try:
        import duckdb
    except ModuleNotFoundError:
        raise InputError("--dedup and --exclude need DuckDB. Run: pip install duckdb") from None
    return duckdb


def mapped(path: Location) -> np.ndarray:
    """uint64: the numbers that a query gave, left on disk. From a bucket, a process downloads them once."""
    if not path.stat().st_size:
        return np.zeros(0, "<u8")
    if isinstance(path, Path):
        return np.asarray(np.memmap(path, "<u8", "r"))
    with _downloading:
        return _downloaded(path, path.stat().version)


@functools.lru_cache(maxsize=1)
def _downloaded(url: Any, version: str) -> np.ndarray:
    with tempfile.NamedTemporaryFile() as file:  # The map outlives the name.
        url.download(Path(file.name))
        return mapped(Path(file.name))


def query(
    sql: str, names: list[str], chunks: Iterable[np.ndarray], scratch: Location
) -> Iterator[np.ndarray]:
    """The one column that `sql` selects from the table `numbers`, as uint64 arrays of a bounded size.

    The table has the columns `names`, and the rows of the `chunks`, which are uint64[rows, len(names)].
    """
    disk = scratch if isinstance(scratch, Path) else None
    with tempfile.TemporaryDirectory(dir=disk, ignore_cleanup_errors=True) as spill:
        settings = {"memory_limit": f"{memory_limit(0)}B", "threads": 1, "temp_directory": spill}
        try:
            with duckdb().connect(config=settings | {"autoinstall_known_extensions": False}) as database:
                database.execute("SET enable_progress_bar = false")  # It would go to standard output.
                database.execute(f"CREATE TABLE numbers ({', '.join(f'{name} UBIGINT' for name in names)})")
                count = 0
                for chunk in filter(len, chunks):
                    database.execute(f"SET memory_limit = '{memory_limit(count := count + len(chunk))}B'")
                    database.register("chunk", dict(zip(names, np.ascontiguousarray(chunk.T), strict=True)))
                    database.execute("INSERT INTO numbers SELECT * FROM chunk")
                database.execute(sql)
                while rows := database.fetchmany(2**16):
                    yield np.array(rows, "<u8").ravel()
        except duckdb().OperationalError as error:  # Its disk or its memory ran out.
            raise OSError(errno.EIO, str(error).partition("\n")[0]) from None
