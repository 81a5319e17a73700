"""A checkpoint as a bucket holds it. Each rank writes its own shards, and reads only what it needs.

A piece is a box of an array, as bytes in C order. PART/pieces.json gives each one's place and CRC-32,
so a piece is checked as it is read, and nothing is fetched twice. See docs/guides/bucket-runs.md.
"""

import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treadle.parallel.cluster import group
from treadle.research.config.records import FORMAT
from treadle.research.runs import checksums
from treadle.research.runs.stored import PIECES, DamagedCheckpoint, Misfit, State
from treadle.storage import Location, each_at_once, read_range, write_json

INDEX = "pieces.json"
PIECE_BYTES, FILE_BYTES = 8 << 20, 32 << 20
"""At most. A rank on another mesh reads whole pieces, and a file is one request."""

Box = tuple[tuple[int, int], ...]
"""The start and the stop on each axis."""


class WeightPiece(NamedTuple):
    file: str
    offset: int
    size: int
    crc32: int
    box: Box


class PieceWriter:
    def __init__(self) -> None:
        self._arrays: dict[str, dict[str, dict[str, Any]]] = {}
        self._files: list[tuple[str, str, list[tuple[str, Box, np.ndarray]]]] = []

    def start(self, folder: Location, state: State) -> None:
        self._arrays = {
            part: {
                name: {"shape": x.shape, "dtype": x.dtype.name, "pieces": []} for name, x in arrays.items()
            }
            for part, arrays in state.items()
            if arrays
        }
        shards = list(_own_shards(state))
        for *_, data in shards:
            data.copy_to_host_async()
        self._files, room = [], 0
        for part, name, box, data in shards:
            # On a CPU, NumPy would share the buffer that the next step overwrites.
            host = np.array(data, order="C", copy=jax.default_backend() == "cpu" or None)
            for inner, piece in _split(box, host):
                if piece.nbytes > room or part != self._files[-1][0]:
                    self._files.append((part, f"{group.rank()}-{len(self._files)}.bin", []))
                    room = FILE_BYTES
                self._files[-1][2].append((name, inner, piece))
                room -= piece.nbytes

    def finish(self, folder: Location, notes: dict[str, Any], channel: str) -> None:
        files, self._files = self._files, []
        written = each_at_once(lambda file: _write(folder, *file), files)
        del files
        listing = {}
        for part, name, entry, pieces in (file for rank in group.collect(written, channel) for file in rank):
            listing[f"{part}/{name}"] = entry
            for array, piece in pieces:
                self._arrays[part][array]["pieces"].append(piece)
        if group.rank() == 0:
            for name, value in (notes | {f"{part}/{INDEX}": x for part, x in self._arrays.items()}).items():
                listing[name] = _put(folder / name, json.dumps(value, separators=(",", ":")).encode())
            listing = dict(sorted(listing.items()))
            write_json(folder / checksums.NAME, {"format": FORMAT, "layout": PIECES, "files": listing})

    def close(self) -> None:
        self._files = []


def _own_shards(state: State) -> Iterator[tuple[str, str, Box, jax.Array]]:
    """Of the ranks that hold a shard, the one with the least to write takes it. All work this out alike."""
    load: Counter[int] = Counter()
    for part in sorted(state):
        for name, x in sorted(state[part].items(), key=lambda item: (-item[1].nbytes, item[0])):
            holders = defaultdict(set)
            for device, index in x.sharding.devices_indices_map(x.shape).items():
                holders[_box(index, x.shape)].add(device.process_index)
            here = {_box(shard.index, x.shape): shard.data for shard in x.addressable_shards}
            for box, ranks in sorted(holders.items()):
                writer = min(ranks, key=lambda rank: (load[rank], rank))
                load[writer] += math.prod(_shape(box)) * x.dtype.itemsize
                if writer == jax.process_index() and x.size:
                    yield part, name, box, here[box]


def _split(box: Box, values: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Along the outermost axes, so that each piece is a stretch of memory."""
    if values.nbytes <= PIECE_BYTES or values.size == 1:
        yield box, values
        return
    axis = next(axis for axis, size in enumerate(values.shape) if size > 1)
    (first, last), step = box[axis], max(1, PIECE_BYTES * values.shape[axis] // values.nbytes)
    for start in range(first, last, step):
        inner = (*box[:axis], (start, min(start + step, last)), *box[axis + 1 :])
        yield from _split(inner, values[_within(inner, box)])


def _write(folder: Location, part: str, name: str, contents: list[tuple[str, Box, np.ndarray]]) -> Any:
    pieces, chunks, offset = [], [], 0
    for array, box, values in contents:
        chunks.append(chunk := values.reshape(-1).view(np.uint8).data)
        pieces.append((array, WeightPiece(name, offset, len(chunk), zlib.crc32(chunk), box)))
        offset += len(chunk)
    return part, name, _put(folder / part / name, b"".join(chunks)), pieces


def _put(file: Location, content: bytes) -> dict[str, int]:
    file.write_bytes(content)
    return _measure(content)


def _measure(content: bytes) -> dict[str, int]:
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


class Pieces:
    """It waits for no other rank."""

    def __init__(self, folder: Location, prefix: checksums.Prefix) -> None:
        self._folder, self._parts = folder, {}
        for name, entry in checksums.listing(folder).items():
            if name.startswith(prefix) and name.endswith(".json"):
                if _measure(content := self._fetch(name, 0, entry["bytes"])) != entry:
                    raise DamagedCheckpoint(f"{name} fails its checksum")
                self._parts[name.partition("/")[0]] = json.loads(content)

    def names(self, part: str) -> list[str]:
        return list(self._parts.get(part, ()))

    def read(self, like: State) -> State:
        return {part: self._read(part, arrays) if arrays else {} for part, arrays in like.items()}

    def _read(self, part: str, like: dict[str, Any]) -> dict[str, jax.Array]:
        stored = self._parts.get(part, {})
        for name in sorted(stored.keys() | like.keys()):
            there = tuple(stored[name]["shape"]) if name in stored else "absent"
            if there != (here := like[name].shape if name in like else "absent"):
                raise Misfit(f"{name} of its {part} is {there} there, and {here} here.")
        first = jax.device_put(0, jax.local_devices()[0]).sharding
        places = {name: leaf.sharding or first for name, leaf in like.items()}
        shards: dict[str, dict[Box, np.ndarray]] = {}
        wanted = []
        for name, leaf in like.items():
            indices = places[name].addressable_devices_indices_map(leaf.shape).values()
            boxes = {_box(index, leaf.shape) for index in indices}
            shards[name] = {box: np.empty(_shape(box), leaf.dtype) for box in boxes}
            for *place, box in stored[name]["pieces"]:
                piece = WeightPiece._make([*place, tuple(map(tuple, box))])
                if any(_overlap(piece.box, box) is not None for box in boxes):
                    wanted.append((piece, name))

        def fill(stretch: list[tuple[WeightPiece, str]]) -> None:
            file, start = f"{part}/{stretch[0][0].file}", stretch[0][0].offset
            content = memoryview(self._fetch(file, start, sum(piece.size for piece, _ in stretch)))
            for piece, name in stretch:
                if zlib.crc32(chunk := content[piece.offset - start :][: piece.size]) != piece.crc32:
                    raise DamagedCheckpoint(f"{file} fails its checksum")
                values = np.frombuffer(chunk, jnp.dtype(stored[name]["dtype"])).reshape(_shape(piece.box))
                for box, shard in shards[name].items():
                    if (common := _overlap(piece.box, box)) is not None:
                        shard[_within(common, box)] = values[_within(common, piece.box)]

        def on_devices(name: str) -> jax.Array:
            own, shape = shards.pop(name), like[name].shape
            return jax.make_array_from_callback(shape, places[name], lambda index: own[_box(index, shape)])

        each_at_once(fill, _stretches(wanted))
        return {name: on_devices(name) for name in like}

    def _fetch(self, name: str, start: int, size: int) -> bytes:
        try:
            content = read_range(self._folder / name, start, size)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{name} is missing") from None
        if len(content) < size:
            raise DamagedCheckpoint(f"{name} is cut short")
        return content


def _stretches(pieces: list[tuple[WeightPiece, str]]) -> list[list[tuple[WeightPiece, str]]]:
    """Pieces that lie end to end in a file take one request."""
    stretches: list[list[tuple[WeightPiece, str]]] = []
    end = None
    for piece, name in sorted(pieces):
        if (piece.file, piece.offset) != end:
            stretches.append([])
        stretches[-1].append((piece, name))
        end = piece.file, piece.offset + piece.size
    return stretches


def _box(index: Any, shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def _overlap(one: Box, other: Box) -> Box | None:
    common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))
    return common if all(start < stop for start, stop in common) else None


def _within(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for (start, stop), (at, _) in zip(box, outer, strict=True))
