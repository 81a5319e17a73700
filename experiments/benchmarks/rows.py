"""A source of one's own beside PyTorch's DataLoader and Grain: rows for each CPU second, and memory."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.experiments.benchmarks.harness import (
    answering,
    on_first_device,
    python,
    run_process,
    take_turns,
    timed,
    twin_command,
)
from treadle.experiments.benchmarks.rows_twin import LOADERS, SIZES, Rows

COUNTS = (10**5, 10**6)
"""Rows in the sources whose memory is compared."""


@dataclass(frozen=True)
class Own:
    size: str
    count: int = 10**6

    def build(self) -> Rows:
        return Rows(self.size, self.count)


def bench(batches: int) -> dict[str, Any]:
    twin = twin_command(script="rows_twin.py", needs=["grain"])
    # These come first: a child's peak memory starts at its parent's, which JAX would raise.
    peaks = {count: run_process(python("-m", __name__, count))[0]["peak_mb"] for count in COUNTS}
    return {"sizes": {size: _compare(size, batches, twin) for size in SIZES}, "peak_mb": peaks}


def _compare(size: str, batches: int, twin: list[str]) -> dict[str, Any]:
    """Treadle's rows end on the device, and the others' on the host."""
    with ExitStack() as stack:
        ask = stack.enter_context(answering(twin))
        feeds = [stack.enter_context(_feed(kind, Own(size))) for kind in ("auto", "dali")]
        contenders = {feed.name: timed(partial(_drain, feed, batches), "cpu") for feed in feeds}
        contenders |= {name: partial(_cost_to_children, ask, f"{name} {size} {batches}") for name in LOADERS}
        times = take_turns(contenders, 5)
    fastest = min(LOADERS, key=lambda name: times[name].median)
    return {
        "rows_per_cpu_second": {name: batches * SIZES[size][2] / own.median for name, own in times.items()},
        "fastest_other": fastest,
        "against_it": {feed.name: statistics.median(times[fastest].over(times[feed.name])) for feed in feeds},
    }


def _feed(kind: str, source: Own) -> Any:
    from treadle.data.feed import open_feed
    from treadle.parallel.cluster.start import start

    start()
    corpus = open_corpus(DataConfig(source, holdout=0), seq_len=1, batch_size=SIZES[source.size][2], seed=0)
    return open_feed(kind, corpus.readable, on_first_device())


def _drain(feed: Iterator[Any], batches: int) -> None:
    import jax

    for batch in itertools.islice(feed, batches):
        jax.block_until_ready(batch)
    time.sleep(0.1)  # A feed refills behind us, and that is its own cost.


def _cost_to_children(ask: Callable[[str], Any], line: str) -> float:
    def seconds() -> float:
        return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))

    before = seconds()
    ask(line)
    return max(seconds() - before, 0.01)  # The kernel counts in ticks of that length.


if __name__ == "__main__":
    source = Own("small", int(sys.argv[1]))
    with _feed("auto", source) as feed:
        _drain(feed, source.count // SIZES["small"][2])
