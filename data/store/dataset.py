"""A dataset on disk, as docs/shard-format.md specifies it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.store.stream import Extent, Stream
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.files import read_json
from treadle.terminal import warn

FORMAT = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
CHECKSUMS = "shards/checksums"
_VERIFIED_ON_OPENING = 2**26  # Tokens, in a dataset whose blocks have no checksums.
CHUNK = 2**22  # Numbers that a scan reads at a time.


@dataclass(frozen=True)
class Dataset:
    """Tokens that are read in place, from our shards or from another tool's files."""

    name: str
    """What messages call it."""
    tokenizer: Tokenizer
    tokens: Stream
    identity: str
    """A hash of the content, wherever it lies."""
    mask: Stream | None = None
    """For fine-tuning records: 1 for each token that the loss counts, else 0."""
    index: list[tuple[int, Extent]] | None = None
    """For each shard, the position of its first token and its document ends. Few other tools keep one."""
    manifest: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None

    def document_ends(self) -> Iterator[np.ndarray]:
        """The position after each document's last token, as int64 arrays of a bounded size."""
        if self.index is not None:
            for first, extent in self.index:
                for _, ends in chunks(Stream([extent])):
                    yield first + ends.astype(np.int64)
            return
        for start, tokens in chunks(self.tokens):
            last = tokens == self.tokenizer.eos_id
            last[-1] |= start + len(tokens) == len(self.tokens)
            yield start + 1 + np.flatnonzero(last)


def chunks(stream: Stream) -> Iterator[tuple[int, np.ndarray]]:
    """The whole stream, as positions and the numbers from there."""
    for start in range(0, len(stream), CHUNK):
        yield start, stream.read(start, min(CHUNK, len(stream) - start))


def is_dataset(folder: Path) -> bool:
    """Whether `prepare` wrote this folder, or began to. Users' own folders may hold a manifest.json too."""
    finished = (folder / MANIFEST).is_file() and any(
        (folder / name).is_dir() for name in ("shards", "tokenizer")
    )
    return finished or ((folder / UNFINISHED).is_dir() and (folder / "shards").is_dir())


def shard_file(folder: Path, name: str, kind: str) -> str:
    return f"{folder}/shards/{name}.{kind}"


def open_prepared(folder: Path, name: str | None = None, hold: object = None) -> Dataset:
    """Opens a prepared dataset, and checks that its files have the sizes that the manifest implies.

    `hold` is kept for as long as the tokens can be read.
    """
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} is unfinished. Repeat the `treadle prepare` command to finish it.")
    manifest = read_json(folder / MANIFEST, newest_format=FORMAT)
    tokenizer = load_tokenizer(folder.absolute() / "tokenizer")
    extents: dict[str, list[Extent]] = {"tokens": [], "ends": [], "mask": []}
    firsts, digest = [0], hashlib.sha256()
    try:
        if tokenizer.identity != manifest["tokenizer"]["identity"]:
            raise InputError(f"{folder}/tokenizer is not the one that made the shards. Restore it.")
        tokenizer.name = manifest["tokenizer"]["name"]
        dtypes = {"tokens": np.dtype(manifest["dtype"]).newbyteorder("<"), "ends": np.dtype("<u8")}
        dtypes |= {"mask": np.dtype("u1")} if manifest["masked"] else {}
        absolute = folder.absolute()
        checksums, listed = str(absolute / CHECKSUMS), manifest.get("checksums")
        if listed:
            _check_size(Extent(checksums, np.dtype("u1"), listed["bytes"]))
        for shard in manifest["shards"]:
            for kind, dtype in dtypes.items():
                length = shard["documents" if kind == "ends" else "tokens"]
                path, blocks = shard_file(absolute, shard["name"], kind), shard["blocks"] if listed else None
                extents[kind].append(Extent(path, dtype, length, 0, blocks and (checksums, blocks[kind])))
                _check_size(extents[kind][-1])
                digest.update(shard["sha256"][kind].encode())
            firsts.append(firsts[-1] + shard["tokens"])
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{folder / MANIFEST} is damaged ({error!r}). Restore it, or prepare again."
        ) from None
    return Dataset(
        name=name or str(folder),
        tokenizer=tokenizer,
        tokens=Stream(extents["tokens"], limit=tokenizer.vocab_size, hold=hold),
        identity=digest.hexdigest(),
        mask=Stream(extents["mask"]) if manifest["masked"] else None,
        index=list(zip(firsts, extents["ends"], strict=False)),
        manifest=manifest,
        folder=folder,
    )


def _check_size(extent: Extent) -> None:
    fix = "Copy it again, or delete the dataset and prepare it anew."
    try:
        size = Path(extent.path).stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read the shard {extent.path}: {error.strerror}. {fix}") from None
    if size != (expected := extent.length * extent.dtype.itemsize):
        fault = "truncated" if size < expected else "too long"
        raise InputError(f"The shard {extent.path} is {fault}: {size:,} bytes, not {expected:,}. {fix}")


def ensure_checked(dataset: Dataset) -> None:
    """Where reading cannot check a dataset's blocks, verifies it now if that is quick, and else says so."""
    if dataset.folder is None or "checksums" in dataset.manifest:
        return
    if len(dataset.tokens) <= _VERIFIED_ON_OPENING:
        verify(dataset)
    else:
        warn(
            f"{dataset.name} has no checksums of its blocks, so damage is not noticed as it is read. "
            "Check it with `treadle inspect --verify`, or prepare it anew."
        )


def verify(dataset: Dataset) -> None:
    """Reads every shard, and raises InputError if any differs from its checksum."""
    if dataset.folder is None:
        raise InputError(f"{dataset.name} has no checksums: only a dataset from `treadle prepare` has.")
    expected = {
        shard_file(dataset.folder, shard["name"], kind): checksum
        for shard in dataset.manifest["shards"]
        for kind, checksum in shard["sha256"].items()
    }
    if "checksums" in dataset.manifest:
        expected[str(dataset.folder / CHECKSUMS)] = dataset.manifest["checksums"]["sha256"]
    damaged = []
    for path, checksum in expected.items():
        try:
            with Path(path).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                    damaged.append(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Copy it again.") from None
    if damaged:
        more = f" and {len(damaged) - 5} more" if len(damaged) > 5 else ""
        raise InputError(f"Wrong checksum: {', '.join(damaged[:5])}{more}. Copy again, or prepare anew.")
