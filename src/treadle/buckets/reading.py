"""An object as a file that can seek."""

import io
from collections.abc import Callable
from typing import Any

_LEAST, _MOST = 2**16, 2**24  # Bytes in a request.


class Reader(io.RawIOBase):
    """It asks for more the longer it goes on without a jump: little for a header, much for a scan."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        """`fetch` takes a start and a size."""
        self._fetch, self._size = fetch, size
        self._position = self._start = self._run = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        wanted, done = min(len(buffer), self._size - self._position), 0
        while done < wanted:
            skip = self._position - self._start
            if not 0 <= skip < len(self._held):
                self._run = self._run + skip if skip == len(self._held) else 0
                size = min(max(wanted - done, self._run // 2, _LEAST), _MOST, self._size - self._position)
                self._held, self._start, skip = self._fetch(self._position, size), self._position, 0
                if not self._held:
                    break
            part = memoryview(self._held)[skip : skip + wanted - done]
            buffer[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return done
