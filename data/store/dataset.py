"""A dataset on disk, as docs/internals/shard-format.md specifies it: opening one, and writing its shards."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.chat.forms import ALPACA, NAMES
from treadle.data.store.stream import BLOCK, DocumentHashes, Extent, Stream, block_checksums
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.storage import Location, is_url, listed, locate, overlapped, read_json, storage_of
from treadle.terminal import warn

FORMAT = 1
WITH_IMAGES = 2  # The format of a dataset that has them, which an older reader must not take for text.
MASKS = 2  # Raise it when the same records would get other tokens or another mask.
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
CHECKSUMS = "shards/checksums"
_VERIFIED_ON_OPENING = 2**26  # Tokens, in a dataset whose blocks have no checksums.
_LIST_VERIFIED = 2**22  # Bytes of checksums, which cover 2 GiB.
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
    folder: Location | None = None
    images: tuple[Stream, Stream] | None = None
    """The shards' `.images` and `.places`."""

    def document_ends(self) -> Iterator[np.ndarray]:
        """The position after each document's last token, as int64 arrays of a bounded size."""
        if self.index is not None:
            parts = ((first, Stream([e]), at) for first, e in self.index for at in range(0, e.length, CHUNK))
            yield from self.tokens.map(lambda part: _ends(*part), parts)
            return
        for start, tokens in chunks(self.tokens):
            last = tokens == self.tokenizer.eos_id
            last[-1] |= start + len(tokens) == len(self.tokens)
            yield start + 1 + np.flatnonzero(last)


def _ends(first: int, stream: Stream, start: int) -> np.ndarray:
    return first + stream.read(start, min(CHUNK, len(stream) - start)).astype(np.int64)


def chunks(stream: Stream) -> Iterator[tuple[int, np.ndarray]]:
    """The whole stream, as positions and the numbers from there."""
    for start in range(0, len(stream), CHUNK):
        yield start, stream.read(start, min(CHUNK, len(stream) - start))


def is_dataset(folder: Location) -> bool:
    """Whether `prepare` wrote this folder, or began to. Users' own folders may hold a manifest.json too."""
    finished = (folder / MANIFEST).is_file() and any(
        (folder / name).is_dir() for name in ("shards", "tokenizer")
    )
    if finished or not (folder / UNFINISHED).is_dir():
        return finished
    # A bucket has no empty folders, so there the first sign may be a lease.
    return (folder / "shards").is_dir() or (is_url(folder) and any(folder.glob(f"{UNFINISHED}/*.lock")))


def shard_file(folder: Location, name: str, kind: str) -> str:
    return f"{folder}/shards/{name}.{kind}"


def open_prepared(folder: Location, name: str | None = None, hold: object = None) -> Dataset:
    """Opens a prepared dataset, and checks that its files have the sizes that the manifest implies.

    `hold` is kept for as long as the tokens can be read.
    """
    if not ((folder := listed(folder)) / MANIFEST).exists():
        raise InputError(f"{folder} is unfinished. Repeat the `treadle prepare` command to finish it.")
    manifest = read_json(folder / MANIFEST, newest_format=WITH_IMAGES)
    if manifest["format"] > FORMAT and "images" not in manifest:
        read_json(folder / MANIFEST, newest_format=FORMAT)  # Which refuses it.
    tokenizer = load_tokenizer(folder.absolute() / "tokenizer")
    extents: dict[str, list[Extent]] = {"tokens": [], "ends": [], "mask": [], "images": [], "places": []}
    firsts, digest = [0], hashlib.sha256()
    try:
        if tokenizer.identity != manifest["tokenizer"]["identity"]:
            raise InputError(f"{folder}/tokenizer is not the one that made the shards. Restore it.")
        tokenizer.name = manifest["tokenizer"]["name"]
        dtypes = {"tokens": np.dtype(manifest["dtype"]).newbyteorder("<"), "ends": np.dtype("<u8")}
        dtypes |= {"mask": np.dtype("u1")} if manifest["masked"] else {}
        absolute = folder.absolute()
        checksums, checked = str(absolute / CHECKSUMS), manifest.get("checksums")
        if checked:
            _found(Extent(checksums, np.dtype("u1"), checked["bytes"]), absolute)
        for shard in manifest["shards"]:
            kinds = [
                (k, dtype, shard["documents" if k == "ends" else "tokens"]) for k, dtype in dtypes.items()
            ]
            if count := shard.get("images"):
                kinds += [
                    ("images", np.dtype("u1"), shard["image_bytes"]),
                    ("places", np.dtype("<u8"), 3 * count),
                ]
            for kind, dtype, length in kinds:
                path, blocks = shard_file(absolute, shard["name"], kind), shard["blocks"] if checked else None
                extent = Extent(path, dtype, length, 0, blocks and (checksums, blocks[kind]))
                extents[kind].append(_found(extent, absolute))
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
        images=(Stream(extents["images"]), Stream(extents["places"])) if extents["images"] else None,
    )


def _found(extent: Extent, folder: Location) -> Extent:
    """The extent of a file in `folder`, with its version, once the file is found to have the right size."""
    fix = "Copy it again, or delete the dataset and prepare it anew."
    try:
        local = isinstance(folder, Path)
        status = (Path(extent.path) if local else folder / extent.path.removeprefix(f"{folder}/")).stat()
    except OSError as error:
        raise InputError(f"Cannot read the shard {extent.path}: {error.strerror}. {fix}") from None
    if (size := status.st_size) != (expected := extent.length * extent.dtype.itemsize):
        fault = "truncated" if size < expected else "too long"
        raise InputError(f"The shard {extent.path} is {fault}: {size:,} bytes, not {expected:,}. {fix}")
    return extent if local else extent._replace(version=status.version)  # type: ignore[union-attr]


def ensure_checked(dataset: Dataset) -> None:
    """Where reading cannot check a dataset's blocks, verifies it now if that is quick, and else says so."""
    if dataset.folder is None:
        return
    if listing := dataset.manifest.get("checksums"):
        # A copy that was cut short can leave one dataset's shards and checksums under another's manifest.
        path = str(dataset.folder / CHECKSUMS)
        if listing["bytes"] <= _LIST_VERIFIED and _sha256(path) != listing["sha256"]:
            raise InputError(f"{path} is damaged, or is another dataset's. Copy the whole dataset again.")
    elif len(dataset.tokens) <= _VERIFIED_ON_OPENING:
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
    digests = overlapped(_sha256, expected, dataset.tokens.remote)
    if damaged := [path for path, digest in zip(expected, digests, strict=True) if digest != expected[path]]:
        more = f" and {len(damaged) - 5} more" if len(damaged) > 5 else ""
        raise InputError(f"Wrong checksum: {', '.join(damaged[:5])}{more}. Copy again, or prepare anew.")


def _sha256(path: str) -> str:
    try:
        with locate(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Copy it again.") from None


def warn_if_outdated(manifest: dict[str, Any], name: str) -> None:
    """Warns of chats that were masked by other rules than today's."""
    if manifest.get("masks") == MASKS:
        return
    fields = {source["fields"][0].lower() for source in manifest.get("sources", []) if source.get("fields")}
    if manifest.get("chats") or fields & {*NAMES} or (manifest.get("masked") and ALPACA[0] in fields):
        warn(
            f"An earlier Treadle prepared {name}, and its loss masks for chats could be wrong. "
            "Check them with `treadle inspect --loss`, or prepare the records again with another --out."
        )


class PartialFile:
    """A file that appears only when it is finished, and that `cleanup` removes if it never is."""

    def __init__(self, scratch: Location, cleanup: ExitStack) -> None:
        self._file = storage_of(scratch).open_partial(scratch, cleanup)
        self._digest = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.size += self._file.write(data)
        self._digest.update(data)

    def finish(self, path: Location) -> str:
        """Moves it to `path`, and returns its SHA-256."""
        storage_of(path).finish_partial(self._file, path)
        return self._digest.hexdigest()


class ShardWriter:
    """Takes a shard a chunk at a time. The checksums of its blocks stay in `scratch`, to be joined later."""

    def __init__(self, scratch: Location, cleanup: ExitStack, eos_id: int) -> None:
        self._scratch, self._cleanup, self._eos_id = scratch, cleanup, eos_id
        self.counts: Counter[str] = Counter()
        self._files: dict[str, PartialFile] = {}
        self._hashes = DocumentHashes()
        self._checksums: dict[str, bytearray] = {}
        self._unchecked: dict[str, bytes] = {}

    def write(self, tokens: np.ndarray, mask: np.ndarray | None, ends: np.ndarray, lines: np.ndarray) -> None:
        """`ends` are positions in `tokens`, and `lines` say where in its source each such document began."""
        self.write_checked("tokens", tokens)
        self.write_checked("ends", (self.counts["tokens"] + ends).astype("<u8"))
        if mask is not None:
            self.write_checked("mask", mask.astype(np.uint8))
            self.counts["loss_tokens"] += int(mask.sum())
        self.append("lines", lines.astype("<u8"))
        self.append("hashes", self._hashes.add(tokens, ends))
        separators = int(np.count_nonzero(tokens == self._eos_id))
        self.counts.update(tokens=len(tokens), documents=len(ends), separators=separators)

    def append(self, kind: str, numbers: np.ndarray) -> None:
        if kind not in self._files:
            self._files[kind] = PartialFile(self._scratch, self._cleanup)
        self._files[kind].write(numbers.view(np.uint8).data)

    def finish(self, folder: Location, name: str) -> dict[str, Any]:
        """Moves the files to `folder`. Returns each kind's `sha256`, and where its `blocks` are listed."""
        checksums, blocks = PartialFile(self._scratch, self._cleanup), {}
        for kind, rest in self._unchecked.items():
            blocks[kind] = checksums.size
            checksums.write(bytes(self._checksums[kind]) + block_checksums(rest))
        checksums.finish(self._scratch / f"{name}.checksums")
        sha256 = {kind: file.finish(folder / f"{name}.{kind}") for kind, file in self._files.items()}
        return {"sha256": sha256, "blocks": blocks}

    def write_checked(self, kind: str, numbers: np.ndarray) -> None:
        self.append(kind, numbers)
        data = memoryview(self._unchecked.get(kind, b"") + numbers.view(np.uint8).data)
        whole = len(data) - len(data) % BLOCK
        self._checksums.setdefault(kind, bytearray()).extend(block_checksums(data[:whole]))
        self._unchecked[kind] = bytes(data[whole:])
