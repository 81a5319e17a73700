"""A place in a bucket, with as much of `pathlib.Path` as makes sense there."""

import contextlib
import errno
import fnmatch
import functools
import io
import posixpath
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NoReturn, TypeVar

from treadle.errors import Conflict, InputError
from treadle.storage.failures import retrying
from treadle.storage.stores import STORES, Stat, Store, connect

T = TypeVar("T")
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az"}
_connecting = threading.Lock()


@dataclass(frozen=True)
class Url:
    """An object, or a folder: the objects whose names go on from it with a slash.

    Every method asks the store, with retries. A missing object is a FileNotFoundError, and any other failure
    is a TreadleError. `os.fspath` refuses it, so that no library takes it for a local folder named `s3:`.
    """

    scheme: str
    path: str
    """BUCKET/KEY"""
    listing: "Listing | None" = field(default=None, compare=False, repr=False)

    @staticmethod
    def parse(text: str) -> "Url":
        """It also takes `s3:/bucket`, which is what pathlib makes of a URL."""
        scheme, _, rest = text.partition(":")
        scheme, path = _ALIASES.get(scheme.lower(), scheme.lower()), re.sub("/+", "/", rest).strip("/")
        if re.search(r"\?[\w-]+=|^[^/]*@|^[^@/]*:.*@", path):  # These messages leave the URL out.
            raise InputError(
                f"The {scheme}:// URL holds a key, an account or a signature, which would reach logs. Give "
                "s3://BUCKET/KEY, gs://BUCKET/KEY or az://CONTAINER/KEY, with credentials in the environment."
            )
        if scheme not in STORES:
            known = ", ".join(f"{name}://" for name in STORES)
            raise InputError(f"Treadle opens {known} and local paths, not {scheme}://. Download it first.")
        if not path or {".", ".."} & set(path.split("/")):
            raise InputError(f"{text} must name a bucket, and hold no . or .. as a folder. Check the URL.")
        return Url(scheme, path)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __fspath__(self) -> NoReturn:
        raise InputError(f"Only a local path will do here, not {self}. Copy it to a disk.")

    def __truediv__(self, name: str | Path) -> "Url":
        return self._at(posixpath.normpath(f"{self.path}/{name}"))

    def __reduce__(self) -> tuple:
        """Of a listing, only the object's own entry goes to another process."""
        stat = self.listing and self.listing.stats.get(self.path)
        return Url, (self.scheme, self.path, Listing(self.path, {self.path: stat}) if stat else None)

    def __lt__(self, other: Any) -> bool:
        return self.parts < other.parts

    def __gt__(self, other: Any) -> bool:
        return self.parts > other.parts

    @property
    def parts(self) -> tuple[str, ...]:
        return f"{self.scheme}://", *self.path.split("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    @property
    def parent(self) -> "Url":
        """A bucket is its own parent."""
        return self._at(self.path.rpartition("/")[0] or self.path)

    @property
    def parents(self) -> tuple["Url", ...]:
        return (self.parent, *self.parent.parents) if "/" in self.path else ()

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "Url":
        return self.with_name(self.stem + suffix)

    def relative_to(self, folder: "Url") -> PurePosixPath:
        return PurePosixPath(self.path).relative_to(folder.path)

    def absolute(self) -> "Url":
        return self

    resolve = expanduser = absolute

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder comes with its first object."""

    def listed(self) -> "Url":
        """This place as it is now. What is derived from it knows names, sizes and versions without asking."""
        if self.listing and self.listing.covers(self.path):
            return self
        try:
            stats = {self.path: self.stat()}
        except FileNotFoundError:
            stats = {url.path: stat for url, stat in self.files().items()}
        return Url(self.scheme, self.path, Listing(self.path, stats))

    def stat(self) -> Stat:
        return self._look("read", lambda store: store.stat(self.path))

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._look("list", lambda store: store.is_folder(self.path))
        return False

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["Url"]:
        """Objects and folders, by name. A missing folder is an empty one."""
        with contextlib.suppress(FileNotFoundError):
            names = self._look("list", lambda store: list(store.children(self.path)))
            yield from sorted({self._at(name.rstrip("/")) for name in names})

    def files(self) -> dict["Url", Stat]:
        """Every object below this folder, by name, for one request in each thousand."""
        with contextlib.suppress(FileNotFoundError):
            listing = self._look("list", lambda store: dict(store.files(self.path)))
            return {self._at(name): listing[name] for name in sorted(listing, key=lambda n: n.split("/"))}
        return {}

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Lists a folder for each wildcard that it meets, unless it is `listed`."""
        first, _, rest = pattern.rstrip("/").partition("/")
        if first == "**":
            below = {above for url in self.files() for above in url.parents[: -len(self.parents) - 1]}
            matches = sorted({self, *below})
        elif rest and not re.search(r"[*?[]", first):
            matches = [self / first]
        else:
            matches = [child for child in self.iterdir() if fnmatch.fnmatchcase(child.name, first)]
        for match in matches:
            yield from match.glob(rest) if rest else [match]

    def read_range(self, start: int, size: int, version: str | None = None) -> bytes:
        """Fewer bytes at the object's end. With `version`, an object that has another one is a Conflict."""
        if size <= 0:
            return b""
        try:
            data, stat = self._ask("read", lambda store: store.read(self.path, start, start + size))
        except FileNotFoundError:
            if not version:
                raise
            raise Conflict(f"{self} has been deleted since it was opened. Restore it.") from None
        except EOFError:
            data, stat = b"", Url(self.scheme, self.path).stat().version
        if version and stat != version:
            raise Conflict(
                f"{self} has changed since it was opened. Restore it, or start anew with this one."
            )
        return data

    def read_versioned(self) -> tuple[bytes, str]:
        return self._ask("read", lambda store: store.fetch(self.path))

    def read_bytes(self) -> bytes:
        return self.read_versioned()[0]

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def open(self, mode: str = "rb") -> io.BufferedReader:
        """A file that can seek, and that reads one version of the object."""
        assert mode == "rb", "objects are written whole"
        stat = self.stat()

        def fetch(start: int, size: int) -> bytes:
            return (_small_range if size <= 2**16 else Url.read_range)(self, start, size, stat.version)

        return io.BufferedReader(_ObjectReader(fetch, stat.st_size))

    def download(self, target: Path) -> None:
        stat, size = self.stat(), 2**24
        with target.open("wb") as file, ThreadPoolExecutor(8) as pool:
            for first in range(0, stat.st_size, 8 * size):
                starts = range(first, min(first + 8 * size, stat.st_size), size)
                file.writelines(pool.map(lambda start: self.read_range(start, size, stat.version), starts))

    def write_bytes(self, data: bytes) -> None:
        """Readers see the old object or the new one, never a part."""
        self._change("write", lambda store: store.write(self.path, data))

    def touch(self) -> None:
        self.write_bytes(b"")

    def upload(self, source: Path | BinaryIO) -> None:
        """As `write_bytes`, from a local file of any size. An open one needs no name."""

        def attempt(store: Store) -> None:
            if not isinstance(source, Path):
                source.seek(0)  # This flushes it, and on macOS the file that fsspec opens shares its place.
            store.fs.put_file(
                str(source) if isinstance(source, Path) else f"/dev/fd/{source.fileno()}", self.path
            )

        self._change("write", attempt)

    def copy(self, target: "Url") -> None:
        """Within one store, which moves the bytes itself."""
        assert target.scheme == self.scheme
        self._change("copy", lambda store: store.copy(self.path, target.path))

    def write_if(self, data: bytes, version: str | None) -> str:
        """Writes if the object has `version`, or for None if it is absent. Returns the new version.

        Otherwise it raises Conflict. Make `data` unlike any other writer's: a version may be a hash of the
        content, and after a lost reply the content tells whose write it was.
        """
        # A conflict may be with our own write, which was repeated here or inside the HTTP client.
        with contextlib.suppress(Conflict, FileNotFoundError):
            if written := self._change("write", lambda store: store.write(self.path, data, version or "")):
                return written
        with contextlib.suppress(FileNotFoundError):
            stored, written = self.read_versioned()
            if stored == data:
                return written
        raise Conflict(f"Cannot write {self}: another process has written it.")

    def unlink(self, missing_ok: bool = True) -> None:
        """Stores do not say whether it was there."""
        with contextlib.suppress(FileNotFoundError):
            self._change("delete", lambda store: store.delete(self.path))

    def rmtree(self) -> None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(Url.unlink, self.files()))

    def _at(self, path: str) -> "Url":
        return Url(self.scheme, path, self.listing)

    def _look(self, verb: str, attempt: Callable[["Store | Listing"], T]) -> T:
        if not self.listing or not self.listing.covers(self.path):
            return self._ask(verb, attempt)
        try:
            return attempt(self.listing)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self)) from None

    def _ask(self, verb: str, attempt: Callable[[Store], T]) -> T:
        def once() -> T:
            with _connecting:  # Or each thread of the first burst would make a client of its own.
                store = connect(self.scheme)
            return attempt(store)

        return retrying(str(self), verb, once)

    def _change(self, verb: str, attempt: Callable[[Store], T]) -> T:
        if self.scheme == "hf":
            raise InputError(f"Cannot {verb} {self}: hf:// is only read. Give a bucket or a local folder.")
        return self._ask(verb, attempt)


@functools.lru_cache(maxsize=32)
def _small_range(url: Url, start: int, size: int, version: str) -> bytes:
    """Readers open a file several times, to look at its first or last bytes."""
    return url.read_range(start, size, version)


class Listing:
    """It answers as a `Store` does, for `root` and what lies below it."""

    def __init__(self, root: str, stats: dict[str, Stat]) -> None:
        self._root, self.stats = root, stats
        self._children: dict[str, set[str]] = defaultdict(set)
        for path in stats:
            while path != root and path not in (beside := self._children[folder := path.rpartition("/")[0]]):
                beside.add(path)
                path = folder

    def covers(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._root}/")

    def stat(self, path: str) -> Stat:
        if path not in self.stats:
            raise FileNotFoundError(path)
        return self.stats[path]

    def files(self, folder: str) -> Iterator[tuple[str, Stat]]:
        return ((path, stat) for path, stat in self.stats.items() if path.startswith(f"{folder}/"))

    def children(self, folder: str) -> Iterator[str]:
        return iter(self._children.get(folder, ()))

    def is_folder(self, path: str) -> bool:
        return path in self._children


_LEAST, _MOST = 2**16, 2**24  # Bytes in a request.


class _ObjectReader(io.RawIOBase):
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
