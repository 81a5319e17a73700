"""The feeds beside a memmap loader, the wait that training sees, and the cost of opening 10¹² tokens."""

import hashlib
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.prepare.build import prepare
from treadle.data.read.sources import find_sources
from treadle.data.store.dataset import CHECKSUMS, FORMAT, MANIFEST, shard_file
from treadle.data.store.stream import BLOCK, block_checksums
from treadle.data.tokenizer import load_tokenizer
from treadle.experiments.benchmarks.harness import (
    on_first_device,
    peak_host_bytes,
    python,
    run_process,
    take_turns,
    timed,
)
from treadle.storage import write_json

BATCH_SIZE, SEQ_LEN = 64, 2048


def bench(batches: int, steps: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # These come first: a child's peak memory starts at its parent's, which JAX would raise.
        small = measure_opening(sparse_dataset(folder / "small", shards=1, tokens=10**7, checked=True))
        huge = measure_opening(sparse_dataset(folder / "huge", shards=10_000, tokens=10**8, checked=True))
        cost = _host_cost(folder, batches)
        wait = _training_wait(folder, steps)
    return {
        "batch_size": BATCH_SIZE,
        "seq_len": SEQ_LEN,
        "cpu_ns_per_token": cost,
        "dali_against_memmap": cost["dali"] / cost["memmap"] if "dali" in cost else None,
        "data_wait": wait,
        "huge_dataset": {"seconds": huge["seconds"], "extra_mb": huge["peak_mb"] - small["peak_mb"]},
    }


def _memmap_loader(path: Path, sharding: Any) -> Iterator[Any]:
    """The loader of nanoGPT and its many descendants, but with the file mapped only once."""
    import jax

    tokens, random = np.memmap(path, np.uint16, "r"), np.random.default_rng(0)
    while True:
        starts = random.integers(len(tokens) - SEQ_LEN, size=BATCH_SIZE)
        inputs = np.stack([tokens[i : i + SEQ_LEN].astype(np.int32) for i in starts])
        targets = np.stack([tokens[i + 1 : i + 1 + SEQ_LEN].astype(np.int32) for i in starts])
        yield jax.device_put((inputs, targets), sharding)


def _host_cost(folder: Path, batches: int) -> dict[str, float]:
    """Nanoseconds of CPU a token, in all threads, with the file in the page cache. The loaders take turns."""
    import jax

    from treadle.data.feed import open_feed
    from treadle.parallel.cluster.start import start

    start()
    text, dataset = folder / "random.txt", folder / "random"
    np.random.default_rng(0).integers(33, 127, size=2**25, dtype=np.uint8).tofile(text)
    prepare(find_sources([text]), dataset, load_tokenizer("byte"), workers=1)
    path = Path(shard_file(dataset, "00000", "tokens"))
    corpus = open_corpus(DataConfig(str(dataset), holdout=0), seq_len=SEQ_LEN, batch_size=BATCH_SIZE, seed=0)
    sharding = on_first_device()

    def drain(loader: Iterator[Any]) -> None:
        for _ in range(batches):
            jax.block_until_ready(next(loader))
        time.sleep(0.1)  # A feed refills behind us, and that is its own cost.

    with ExitStack() as stack:
        feeds = [
            stack.enter_context(open_feed(kind, corpus.readable, sharding)) for kind in ("auto", "numpy")
        ]
        loaders = {"memmap": _memmap_loader(path, sharding)} | {f.name: f for f in feeds}
        times = take_turns(
            {name: timed(partial(drain, loader), "cpu") for name, loader in loaders.items()}, 5
        )
    return {name: own.median * 1e9 / (batches * BATCH_SIZE * SEQ_LEN) for name, own in times.items()}


def _training_wait(folder: Path, steps: int) -> float:
    """The fraction of its time that `tiny` waits for data. Its short steps are the hardest to keep fed."""
    from treadle.experiments.recipes import recipe
    from treadle.research.loop.trainer import Trainer

    config = recipe("tiny").override({"steps": steps, "log_every": max(1, steps // 10), "data.holdout": 0})
    with Trainer(config, folder / "run") as trainer:
        return statistics.mean(trainer.train()["data_wait"].values())


def sparse_dataset(folder: Path, *, shards: int, tokens: int, checked: bool = False) -> Path:
    """A dataset of `shards` shards of `tokens` zeros each, which takes next to no room on the disk."""
    tokenizer, names = load_tokenizer("byte"), [f"{number:05}" for number in range(shards)]
    tokenizer.save(folder / "tokenizer")
    (folder / "shards").mkdir()
    for name in names:
        with Path(shard_file(folder, name, "tokens")).open("wb") as file:
            file.truncate(2 * tokens)
        Path(shard_file(folder, name, "ends")).write_bytes(tokens.to_bytes(8, "little"))
    shard = {"tokens": tokens, "documents": 1, "sha256": dict.fromkeys(["tokens", "ends"], "0" * 64)}
    manifest = {"format": FORMAT, "dtype": "uint16", "masked": False}
    manifest |= {"tokenizer": {"name": "byte", "identity": tokenizer.identity}}
    if checked:  # The shards are alike, so they can share their blocks' checksums.
        own = block_checksums(tokens.to_bytes(8, "little"))
        whole, rest = divmod(2 * tokens, BLOCK)
        listed = own + block_checksums(bytes(BLOCK)) * whole + block_checksums(bytes(rest))
        (folder / CHECKSUMS).write_bytes(listed)
        manifest["checksums"] = {"bytes": len(listed), "sha256": hashlib.sha256(listed).hexdigest()}
        shard["blocks"] = {"ends": 0, "tokens": len(own)}
    write_json(folder / MANIFEST, manifest | {"shards": [{"name": name, **shard} for name in names]})
    return folder


def measure_opening(dataset: Path) -> dict[str, Any]:
    """Seconds from opening `dataset` to the batch of step 10⁶, and peak memory, with 1,024 open files."""
    _, output = run_process(python("-m", __name__, dataset))
    return json.loads(output)


def _open_and_read(dataset: str) -> dict[str, Any]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))
    began = time.perf_counter()
    config = DataConfig(dataset, score_leaked=True)  # Its documents are all alike.
    train = open_corpus(config, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, seed=0).readable
    train.host_batch(10**6 - 1)
    seconds = time.perf_counter() - began
    for index in range(100):  # Enough to meet far more shards than can be open.
        train.host_batch(10**6 + index)
    return {"seconds": seconds, "peak_mb": peak_host_bytes() / 1e6}


if __name__ == "__main__":
    print(json.dumps(_open_and_read(sys.argv[1])))
