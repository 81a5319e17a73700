"""How fast one process streams a dataset from a bucket, from a cold cache, and what that fetches."""

import time
from typing import Any

import jax

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.feed import open_feed
from treadle.data.store.remote import blocks
from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import (
    on_first_device,
)
from treadle.parallel.cluster.start import start


def bench(url: str, batches: int, batch_size: int, seq_len: int) -> dict[str, Any]:
    """The wait for the first batch counts, and so does what was read ahead and never used."""
    start()
    began = time.perf_counter()
    corpus = open_corpus(DataConfig(url, holdout=0), seq_len=seq_len, batch_size=batch_size, seed=0)
    opening, stream = time.perf_counter() - began, corpus.datasets[""].tokens
    if not stream.remote:
        raise InputError(f"{url} is not streamed. Give the URL of a prepared dataset or of token files.")
    blocks.clear()
    with open_feed("auto", corpus.readable, on_first_device()) as feed:
        began, cpu = time.perf_counter(), time.process_time()
        for _ in range(batches):
            jax.block_until_ready(next(feed))
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    tokens = batches * batch_size * seq_len
    return {
        "batch_size": batch_size,
        "seq_len": seq_len,
        "feed": feed.name,
        "epochs": corpus.epochs(batches)[""],
        "opening_seconds": opening,
        "tokens_per_second": tokens / seconds,
        "cpu_ns_per_token": cpu * 1e9 / tokens,
        "requests_per_step": blocks.requests / batches,
        "fetched_per_used": blocks.fetched / (tokens * stream.extents[0].dtype.itemsize),
    }
