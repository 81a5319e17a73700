"""The tensors in safetensors files, by name. Those in block fp8 or MXFP4 come out widened, and exact."""

import json
import math
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from treadle.errors import InputError
from treadle.research.huggingface.traits import Settings, unimplemented
from treadle.storage import Location, overlapped

_FLOATS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
_TYPES = _FLOATS | {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu, "U8": np.uint8}
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], -1)  # A byte's low half comes first.
_REQUEST = 2**23  # Bytes.


class _Entry(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: str
    file: Location
    start: int
    version: str | None
    """Of a file in a bucket."""

    def read(self) -> np.ndarray:
        """safetensors cannot give NumPy an fp8 tensor."""
        file, kind, count = self.file, np.dtype(_TYPES[self.dtype]), math.prod(self.shape)
        if isinstance(file, Path):
            return np.fromfile(file, kind, count, offset=self.start).reshape(self.shape)
        values = np.empty(count * kind.itemsize, np.uint8)

        def fetch(at: int) -> None:
            size = min(_REQUEST, len(values) - at)
            values.data[at : at + size] = file.read_range(self.start + at, size, self.version)

        list(overlapped(fetch, range(0, len(values), _REQUEST), remote=True))
        return values.view(kind).reshape(self.shape)


def check_quantization(settings: Settings) -> None:
    """Refuses any but the two kinds that are read here."""
    given = settings.get("quantization_config")
    if given and given.get("quant_method") != "mxfp4" and not _fp8_block(settings):
        raise unimplemented("quantization_config", given)


class StoredTensors:
    """Names are looked up without the prefixes, which differ between a model and one that wraps it."""

    def __init__(self, files: list[Location], settings: Settings, checksums: dict[str, int] | None = None):
        """`checksums` gains the CRC-32 of each tensor that is read, by its name in its file."""
        self._block, self._checksums = _fp8_block(settings), {} if checksums is None else checksums
        self._entries = {bare(entry.key): entry for file in files for entry in _entries(file)}
        self._scales: dict[str, _Entry] = {}
        for name, tensor in list(self._entries.items()):
            if tensor.dtype == "F8_E4M3" and self._block and f"{name}_scale_inv" in self._entries:
                self._scales[name] = self._entries.pop(f"{name}_scale_inv")
            whole = name.removesuffix("_blocks")
            if tensor.dtype == "U8" and len(tensor.shape) == 4 and f"{whole}_scales" in self._entries:
                self._entries[whole], self._scales[whole] = (
                    self._entries.pop(name),
                    self._entries.pop(f"{whole}_scales"),
                )

    @property
    def keys(self) -> dict[str, str]:
        """Each tensor's name in its file, by its bare name."""
        return {name: entry.key for name, entry in self._entries.items()}

    @property
    def quantized(self) -> bool:
        return bool(self._scales)

    def shape(self, name: str) -> tuple[int, ...]:
        """Once it is widened. A tensor that cannot be is refused."""
        (key, shape, dtype, *_), scales = self._entries[bare(name)], self._scales.get(bare(name))
        if scales is None:
            if dtype not in _FLOATS:
                raise InputError(f"{key} is {dtype}. Use weights in fp32, fp16, bf16, block fp8 or MXFP4.")
            return shape
        if dtype == "U8":
            fits = (scales.shape, scales.dtype, shape[-1]) == (shape[:-1], "U8", 16)
            shape = (shape[0], shape[2] * 32, shape[1])
        else:
            grid = (
                *shape[:-2],
                *(-(-size // block) for size, block in zip(shape[-2:], self._block, strict=False)),
            )
            fits = len(shape) > 1 and scales.shape == grid and scales.dtype in (*_FLOATS, "F8_E8M0")
        if not fits:
            raise InputError(
                f"{scales.key} is {scales.dtype} {list(scales.shape)}, which does not fit {key}. "
                "Download both again."
            )
        return shape

    def read(self, name: str) -> np.ndarray:
        value = self._read(self._entries[bare(name)])
        if bare(name) not in self._scales:
            return value
        scales = self._read(self._scales[bare(name)])
        if (
            value.dtype == np.uint8
        ):  # [expert, outputs, blocks of inputs, 16 bytes], and an exponent for each block.
            wide = _FP4_PAIRS[value]
            wide *= scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[..., None, None]
            return wide.reshape(*value.shape[:2], -1).swapaxes(1, 2)
        rows, columns = (
            np.arange(size) // block for size, block in zip(value.shape[-2:], self._block, strict=True)
        )
        return value.astype(np.float32) * scales.astype(np.float32)[..., rows[:, None], columns]

    def all_checksums(self) -> list[tuple[str, int]]:
        """It reads the tensors that were not read before."""
        for entry in (*self._entries.values(), *self._scales.values()):
            if entry.key not in self._checksums and entry.dtype in _TYPES:
                self._read(entry)
        return sorted(self._checksums.items())

    def _read(self, entry: _Entry) -> np.ndarray:
        value = entry.read()
        self._checksums[entry.key] = zlib.crc32(value.reshape(-1).view(np.uint8).data)
        return value


def bare(name: str) -> str:
    return re.sub(r"^((model|transformer|gpt_neox|language_model|text_model)\.)*", "", name).replace(
        "embed_out", "lm_head"
    )


def _fp8_block(settings: Settings) -> tuple[int, ...]:
    """The rows and columns that share a scale, or nothing."""
    given = settings.get("quantization_config") or {}
    block = given.get("weight_block_size", [128, 128]) if given.get("quant_method") == "fp8" else None
    return (
        tuple(block)
        if block and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
        else ()
    )


@contextmanager
def _outline(file: Location) -> Iterator[tuple[Path, str | None]]:
    """A local file for safetensors to check, and a version. For an object, it has the header and a hole."""
    if isinstance(file, Path):
        yield file, None
        return
    stat = file.stat()
    size = min(int.from_bytes(file.read_range(0, 8, stat.version), "little"), 10**8)  # The format's limit.
    with tempfile.NamedTemporaryFile() as local:
        local.write(file.read_range(0, 8 + size, stat.version))
        local.truncate(stat.st_size)
        yield Path(local.name), stat.version


def _entries(file: Location) -> list[_Entry]:
    import safetensors

    try:
        with (
            _outline(file) as (local, version),
            safetensors.safe_open(local, "numpy") as checked,
            local.open("rb") as raw,
        ):
            keys, size = checked.keys(), int.from_bytes(raw.read(8), "little")
            header = json.loads(raw.read(size))
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read {file} ({error}). It may be cut short, or a Git LFS pointer. Download it again."
        ) from None
    return [
        _Entry(
            key,
            tuple(header[key]["shape"]),
            header[key]["dtype"],
            file,
            8 + size + header[key]["data_offsets"][0],
            version,
        )
        for key in keys
    ]
