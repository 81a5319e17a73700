"""A source of rows, and PyTorch's DataLoader and Grain on it. As a script it imports nothing of Treadle's.

It answers each line, `LOADER SIZE BATCHES`, once that loader has given so many batches.
"""

import functools
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

SIZES = {"small": ((64,), "float32", 256), "large": ((224, 224, 3), "uint8", 64)}
"""The shape and type of a row's array, and the rows of a batch."""
STORED_BYTES = 2**28  # More than a processor's caches hold.
LOADERS = ("DataLoader", "DataLoader, 2 workers", "Grain", "Grain, 16 threads")


class Rows:
    """Each row is an array that is already in memory and a label, so that only the loader is measured."""

    def __init__(self, size: str, count: int = 10**6) -> None:
        shape, dtype, _ = SIZES[size]
        self._count, self._stored = (
            count,
            np.ones((STORED_BYTES // np.ones(shape, dtype).nbytes, *shape), dtype),
        )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self._stored[index % len(self._stored)], "label": index % 10}


_rows = functools.cache(Rows)


@functools.cache
def _loader(name: str, size: str) -> Iterator[Any]:
    rows, batch_size = _rows(size), SIZES[size][2]
    if name.startswith("Grain"):
        import grain

        threads = 0 if name == "Grain" else 16
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
        return iter(
            grain.MapDataset.source(rows).shuffle(0).repeat().batch(batch_size).to_iter_dataset(options)
        )
    import torch

    torch.set_num_threads(1)  # Idle threads spin, which would count against it.
    workers = 0 if name == "DataLoader" else 2
    loader = torch.utils.data.DataLoader(rows, batch_size, shuffle=True, num_workers=workers, drop_last=True)
    return itertools.chain.from_iterable(itertools.repeat(loader))


if __name__ == "__main__":
    for line in sys.stdin:
        name, size, batches = line.rsplit(maxsplit=2)
        for _ in itertools.islice(_loader(name, size), int(batches)):
            pass
        time.sleep(0.1)  # A loader refills behind us, and that is its own cost.
        print(0, flush=True)
