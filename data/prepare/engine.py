"""Queries over more numbers than memory holds, which DuckDB runs by spilling to disk."""

import errno
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import InputError


def memory_limit(rows: int) -> int:
    """DuckDB's bytes. It needs some for each run that it spills, so billions of rows get a few GB."""
    return 32 * 10**6 + rows * 3 // 2


def duckdb() -> Any:
    try:
        import duckdb
    except ModuleNotFoundError:
        raise InputError("--dedup and --exclude need DuckDB. Run: pip install duckdb") from None
    return duckdb


def query(sql: str, names: list[str], chunks: Iterable[np.ndarray], scratch: Path) -> Iterator[np.ndarray]:
    """The one column that `sql` selects from the table `numbers`, as uint64 arrays of a bounded size.

    The table has the columns `names`, and the rows of the `chunks`, which are uint64[rows, len(names)].
    """
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as spill:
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
