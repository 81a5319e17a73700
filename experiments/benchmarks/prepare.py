"""`prepare` beside a multi-process tiktoken script, and beside the tokenizer with nothing else to do."""

import hashlib
import importlib.util
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from treadle.data.prepare.share import cores
from treadle.data.store.dataset import Dataset, open_prepared
from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import (
    python,
    run_process,
)
from treadle.terminal import say, warn

TOKENIZER = "openai-community/gpt2"
_TEXT = {".py", ".pyi", ".h", ".hpp", ".cuh", ".c", ".cc", ".md", ".rst", ".txt", ".html", ".pm", ".pod"}

# The usual script: a pool of processes, each encoding lines of JSON. Its vocabulary comes from our dataset's
# tokenizer.json, so that it needs no download of its own.
_TIKTOKEN_SCRIPT = r"""
import json, multiprocessing, sys
import numpy as np, tiktoken

source, definition, out, workers = sys.argv[1:]
visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
hidden = [b for b in range(256) if b not in visible]
byte = {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
vocabulary = json.load(open(definition, "rb"))["model"]["vocab"]
ranks = {bytes(map(byte.get, piece)): rank for piece, rank in vocabulary.items() if rank < 50256}
pattern = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
encoding = tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})

def tokenize(line):
    return np.array(encoding.encode_ordinary(json.loads(line)["text"]) + [50256], np.uint16)

with multiprocessing.get_context("fork").Pool(int(workers)) as pool, open(out, "wb") as file:
    for tokens in pool.imap(tokenize, open(source, "rb"), chunksize=16):
        file.write(tokens)
    pool.close()
    pool.join()
"""


def bench(megabytes: int, memory_times: int, workers: int | None) -> dict[str, Any]:
    """Rates are MB of text a second, and a CPU second. The two commands are timed whole, with their start."""
    if importlib.util.find_spec("tiktoken") is None:
        raise InputError("The baseline needs tiktoken. Install it with `pip install tiktoken`.")
    workers = workers or cores()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = folder / "text.jsonl"
        say(f"Collecting {megabytes} MB of installed source code and documentation.")
        size = _collect(source, megabytes * 10**6) / 1e6
        if size < megabytes:
            warn(f"Only {size:.0f} MB of distinct text is installed, so starting up counts for more.")
        tokenizer = folder / "tokenizer"
        _run(
            "-c",
            f"import sys, treadle.data.tokenizer as t; t.load_tokenizer('{TOKENIZER}').save(sys.argv[1])",
            tokenizer,
        )
        prepare = ("-m", "treadle", "prepare", "--tokenizer", tokenizer, "--workers", workers, "--out")
        runs = {"treadle": _run(*prepare, folder / "small", source)}
        sizes: list[dict[str, Any]] = [{"input_mb": size, **runs["treadle"]}]
        sources = [source]
        if memory_times > 1:  # Memory does not depend on whether text repeats.
            with (folder / "large.jsonl").open("wb") as large:
                for _ in range(memory_times):
                    with source.open("rb") as file:
                        large.writelines(file)
            run = _run(*prepare, folder / "large", folder / "large.jsonl")
            sizes.append({"input_mb": size * memory_times, **run})
            sources.append(folder / "large.jsonl")
        if importlib.util.find_spec("duckdb") is None:
            warn("--dedup is not timed, since it needs DuckDB. Install it with `pip install duckdb`.")
        else:
            for row, own in zip(sizes, sources, strict=True):
                row["dedup"] = _run(*prepare, folder / f"{own.stem}-dedup", own, "--dedup")
        definition, theirs = tokenizer / "tokenizer.json", folder / "tiktoken.bin"
        runs["tiktoken"] = _run("-c", _TIKTOKEN_SCRIPT, source, definition, theirs, workers)
        dataset = open_prepared(folder / "small")
        runs["bare"], digest = _bare(source, definition, workers)
        ours = dataset.tokens.read(0, len(dataset.tokens))
        unlike_tiktoken = _differing(dataset, ours, np.fromfile(theirs, np.uint16))
    rates = {
        name: {"mb_per_second": size / run["seconds"], "mb_per_cpu_second": size / run["cpu_seconds"]}
        for name, run in runs.items()
    }
    ratios = {
        f"against_{name}": {unit: rates["treadle"][unit] / rate for unit, rate in rates[name].items()}
        for name in ("tiktoken", "bare")
    }
    return {
        "megabytes": size,
        "documents": dataset.manifest["documents"],
        "tokens": len(ours),
        "workers": workers,
        "library": dataset.manifest["tokenizer"]["library"],
        **rates,
        **ratios,
        "tokens_equal_bare": hashlib.sha256(ours.data).hexdigest() == digest,
        "documents_unlike_tiktoken": unlike_tiktoken,
        "sizes": sizes,
    }


def _installed_text() -> Iterator[Path]:
    for root in (sys.prefix, sys.base_prefix, "/usr/share", "/usr/include", "/usr/lib"):
        for folder, _, names in os.walk(root):
            yield from (Path(folder, name) for name in names if Path(name).suffix in _TEXT)


def _collect(target: Path, size: int) -> int:
    """Writes JSON Lines of distinct files, and returns the bytes of text in them."""
    seen, written = set(), 0
    with target.open("wb") as file:
        for path in _installed_text():
            try:
                raw = path.read_bytes()
                text = raw.decode()
            except (OSError, UnicodeDecodeError):
                continue
            if text.strip() and len(raw) < 2**24 and (digest := hashlib.sha256(raw).digest()) not in seen:
                seen.add(digest)
                file.write(orjson.dumps({"text": text}) + b"\n")
                if (written := written + len(raw)) >= size:
                    break
    return written


def _run(*arguments: object) -> dict[str, float]:
    cost, _ = run_process(python(*arguments))
    return cost


def _bare(source: Path, definition: Path, workers: int) -> tuple[dict[str, float], str]:
    """The time inside the library's batch call alone, and a hash of the tokens that it gives."""
    import tokenizers

    engine: Any = tokenizers.Tokenizer.from_file(str(definition))
    if hasattr(engine, "compile"):
        tokenizers.set_max_threads(workers)
        encode, options = engine.compile().encode_batch, {"encode_special_tokens": True}
    else:
        engine.encode_special_tokens = True
        encode, options = engine.encode_batch_fast, {}
    spent, digest = {"seconds": 0.0, "cpu_seconds": 0.0}, hashlib.sha256()
    with source.open("rb") as file:
        while lines := file.readlines(2**22 * workers):
            texts = [json.loads(line)["text"] for line in lines]
            began, began_cpu = time.perf_counter(), time.process_time()
            encoded = encode(texts, add_special_tokens=False, **options)
            spent["seconds"] += time.perf_counter() - began
            spent["cpu_seconds"] += time.process_time() - began_cpu
            for one in encoded:
                digest.update(np.array([*one.ids, 50256], np.uint16).data)
    return spent, digest.hexdigest()


def _differing(dataset: Dataset, ours: np.ndarray, theirs: np.ndarray) -> int:
    documents = (np.split(ids, 1 + np.flatnonzero(ids == dataset.tokenizer.eos_id)) for ids in (ours, theirs))
    return sum(not np.array_equal(a, b) for a, b in itertools.zip_longest(*documents))
