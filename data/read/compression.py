"""Compressed files, read to their very end."""

import bz2
import gzip
import importlib
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

from treadle.errors import InputError

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def errors() -> tuple[type[Exception], ...]:
    """What reading a damaged file raises."""
    zstd = [module.ZstdError] if (module := sys.modules.get(_ZSTD)) else []
    return EOFError, zlib.error, lzma.LZMAError, *zstd, UnicodeError, OSError


def _zstd() -> Any:
    try:
        return importlib.import_module(_ZSTD)
    except ImportError:
        raise InputError("Reading zstd files needs a package. Run: pip install backports.zstd") from None


def decompress(file: Any) -> Any:
    """Goes by the content, since downloads are often unpacked and keep their name."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return io.BufferedReader(_Streams(file, lzma.LZMADecompressor))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return io.BufferedReader(_Streams(file, bz2.BZ2Decompressor))
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return _zstd().open(file, options={_zstd().DecompressionParameter.window_log_max: 31})
    return file


class _Streams(io.RawIOBase):
    """Streams one after another, with any zeros between them, as `cat` and parallel compressors write.

    lzma.open and bz2.open take padding, or an error early in a later stream, for the end of the file.
    """

    def __init__(self, file: Any, start: Callable[[], Any]) -> None:
        self._file, self._start, self._decoder = file, start, start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decoder.eof:
                data = self._decoder.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                        return 0
                self._decoder = self._start()
            elif self._decoder.needs_input and not (data := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError("it ends inside a compressed stream")
            if plain := self._decoder.decompress(data, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)
