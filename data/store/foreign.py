"""The token files of other tools, read in place: Megatron, llm.c, nanoGPT, datatrove and NumPy."""

import hashlib
import math
import re
import struct
from typing import BinaryIO

import numpy as np

from treadle.data.store.dataset import CHUNK, Dataset, chunks
from treadle.data.store.stream import Extent, Stream
from treadle.data.tokenizer import ByteTokenizer, Tokenizer
from treadle.errors import InputError
from treadle.storage import Location, is_url, locate, overlapped
from treadle.terminal import warn

SUFFIXES = (".bin", ".idx", ".npy", ".ds")
COMPANIONS = (".ds.index", ".ds.metadata", ".ds.loss")
"""The endings of what datatrove writes beside its tokens."""
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the magic number that starts a header of 256 int32.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents + 1.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def open_foreign(name: str, files: list[Location], tokenizer: Tokenizer) -> Dataset:
    """The files end to end. Their ids are checked against the vocabulary: a sample now, and all as read."""
    paths = sorted({path.with_suffix(".bin") if path.suffix == ".idx" else path for path in files})
    paths = [path.absolute() for path in paths]
    extents = list(overlapped(lambda path: _extent(path, tokenizer), paths, is_url(paths[0])))
    tokens = Stream(extents, limit=tokenizer.vocab_size)
    if not len(tokens):
        raise InputError(f"{name} holds no tokens. Check the path.")
    # These files have no checksums. Large ones are only sampled, or they would hold up every start.
    digest = hashlib.sha256(str(len(tokens)).encode())
    step, size = (CHUNK, CHUNK) if len(tokens) <= 2**25 else (len(tokens) // 256, 4096)
    for sample in tokens.map(
        lambda at: tokens.read(at, min(size, len(tokens) - at)), range(0, len(tokens), step)
    ):
        digest.update(sample.astype("<u4").data)
    if isinstance(tokenizer, ByteTokenizer):
        warn(
            f"{name} does not say which tokenizer made it and none was named, so its ids are taken as bytes."
        )
    filled = [path for path, extent in zip(paths, extents, strict=True) if extent.length]
    return Dataset(name, tokenizer, tokens, digest.hexdigest(), index=_datatrove_index(tokens, filled))


def _extent(path: Location, tokenizer: Tokenizer) -> Extent:
    try:
        size = (status := path.stat()).st_size
        with path.open("rb") as file:
            head = file.read(12).ljust(12, b"\0")
        magic, _, count = struct.unpack("<iiI", head)
        if path.suffix == ".bin" and path.with_suffix(".idx").exists():
            extent = _megatron(path)
        elif path.suffix == ".ds":
            extent = _datatrove(path, size, tokenizer)
        elif head.startswith(b"\x93NUMPY"):
            extent = _numpy(path)
        elif magic in _LLM_C_TYPES:
            extent = Extent(str(path), np.dtype(_LLM_C_TYPES[magic]), count, 1024)
        else:
            extent = _bare(path, size, tokenizer)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from None
    except InputError:
        raise
    except (ValueError, struct.error) as error:
        raise InputError(f"Cannot read tokens from {path}: {error}. Restore or convert the file.") from None
    if size != (expected := extent.offset + extent.length * extent.dtype.itemsize):
        fault = "truncated" if size < expected else "too long"
        raise InputError(f"{path} is {fault}: {size:,} bytes, not {expected:,}. Copy it again.")
    return extent._replace(version=getattr(status, "version", None))


def _numbers(file: BinaryIO, dtype: str, most: int) -> np.ndarray:
    data = file.read(most * (width := np.dtype(dtype).itemsize))
    return np.frombuffer(data, dtype, len(data) // width)


def _bare(path: Location, size: int, tokenizer: Tokenizer) -> Extent:
    """nanoGPT's files have no header, so the width is the vocabulary's, or 32 bits where the data says so."""
    with path.open("rb") as file:
        dtype, head = tokenizer.dtype, _numbers(file, "<u2", 4096)
    if len(head) >= 16 and head[::2].any() and not head[1::2].any():
        dtype = np.dtype("<u4")
    return Extent(str(path), dtype, -(-size // dtype.itemsize))


def _datatrove(path: Location, size: int, tokenizer: Tokenizer) -> Extent:
    """Bare tokens. `.metadata` gives their width and number, and `.index` the end of each document."""
    index, metadata, loss = (path.with_name(path.stem + ending) for ending in COMPANIONS)
    if loss.exists() and not all(flags.all() for _, flags in chunks(_whole(loss, "u1"))):
        raise ValueError(
            f"{loss.name} takes some out of the loss, and Treadle masks only fine-tuning records"
        )
    extent = _bare(path, size, tokenizer)
    if index.exists() and len(ends := _whole(index, "<u8")):
        length = int(ends.read(len(ends) - 1, 1)[0])
        width = {2 * length: "<u2", 4 * length: "<u4"}.get(size, extent.dtype)
        extent = Extent(str(path), np.dtype(width), length)
    if metadata.exists() and (said := re.match(r".*\|([24])\n(\d+)", metadata.read_text("utf-8"))):
        extent = Extent(str(path), np.dtype(f"<u{said[1]}"), int(said[2]))
    return extent


def _whole(path: Location, dtype: str) -> Stream:
    length = (status := path.stat()).st_size // np.dtype(dtype).itemsize
    return Stream([Extent(str(path), np.dtype(dtype), length, version=getattr(status, "version", None))])


def _datatrove_index(tokens: Stream, paths: list[Location]) -> list[tuple[int, Extent]] | None:
    """The ends of the documents, if every file has an index that reaches its end."""
    index, first = [], 0
    for extent, beside in zip(tokens.extents, paths, strict=True):
        path = beside.with_name(f"{beside.name}.index")
        ends = _whole(path, "<u8") if path.exists() else Stream([])
        if not len(ends) or ends.read(len(ends) - 1, 1)[0] != extent.length:
            return None
        index.append((first, ends.extents[0]))
        first += extent.length
    return index


def _numpy(path: Location) -> Extent:
    with path.open("rb") as file:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        )
        shape, by_columns, dtype = read_header(file)
        if dtype.kind not in "iu":
            raise ValueError(f"it holds {dtype}, not integers")
        if by_columns and len(shape) > 1:
            raise ValueError("it is in Fortran order, not row by row")
        return Extent(str(path), dtype, math.prod(shape), file.tell())


def _megatron(path: Location) -> Extent:
    index = path.with_suffix(".idx")
    with index.open("rb") as file:
        magic, version, code, sequences, _ = _MEGATRON_HEADER.unpack(file.read(_MEGATRON_HEADER.size))
        if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_TYPES:
            raise ValueError(f"{index.name} is not a version 1 Megatron index of integers")
        dtype = np.dtype(_MEGATRON_TYPES[code])
        if not sequences:
            return Extent(str(path), dtype, 0)
        # The lengths of the sequences (int32) come first, then their byte offsets (int64).
        file.seek(_MEGATRON_HEADER.size + 4 * (sequences - 1))
        [last_length] = struct.unpack("<i", file.read(4))
        file.seek(_MEGATRON_HEADER.size + 4 * sequences + 8 * (sequences - 1))
        [last_offset] = struct.unpack("<q", file.read(8))
    return Extent(str(path), dtype, last_offset // dtype.itemsize + last_length)


def has_separators(dataset: Dataset) -> bool:
    """Whether the tokenizer's separator is what ends documents here, going by the start of the data."""
    head = dataset.tokens.read(0, min(len(dataset.tokens), 2**22))
    if dataset.index is not None:
        ends = next(dataset.document_ends())
        return bool(np.all(head[ends[ends <= len(head)] - 1] == dataset.tokenizer.eos_id))
    index = locate(dataset.tokens.extents[0].path).with_suffix(".idx")
    if not index.exists():
        return dataset.tokenizer.eos_id in head
    with index.open("rb") as file:
        *_, sequences, documents = _MEGATRON_HEADER.unpack(file.read(_MEGATRON_HEADER.size))
        ends = np.cumsum([0, *_numbers(file, "<i4", min(sequences, 2**16))])
        file.seek(_MEGATRON_HEADER.size + 12 * sequences)
        firsts = _numbers(file, "<i8", min(documents, 2**10))
    ends = ends[firsts[firsts < len(ends)]]
    return bool(np.all(head[ends[(ends > 0) & (ends <= len(head))] - 1] == dataset.tokenizer.eos_id))
