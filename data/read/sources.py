"""From the paths that a user gives to the files that are read, and those that are not."""

import contextlib
import functools
import glob
import itertools
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from treadle.data.read.beside import not_data
from treadle.data.store.dataset import is_dataset
from treadle.errors import InputError
from treadle.files import read_json


class File(NamedTuple):
    path: Path
    size: int
    stamp: tuple[int, int]
    """When it was last written and changed. The second moves even when a copy keeps the first."""
    named: bool
    """Whether the user named this very file, rather than a folder or glob."""
    left_out: str | None = None
    """Why it is not read, if it is not. It still has its place in the plan of the shards."""

    def state(self) -> tuple[str, int, tuple[int, int]]:
        """What changes when the content does."""
        return str(self.path.absolute()), self.size, self.stamp

    def check_unchanged(self) -> None:
        """What was read of a file that changed meanwhile may be short, or a mix of two versions."""
        try:
            now = _file(self.path, self.named)
        except FileNotFoundError:
            now = None
        if now is None or now.state() != self.state():
            sizes = f", from {self.size:,} bytes to {now.size:,}" if now and now.size != self.size else ""
            raise InputError(
                f"{self.path} changed while it was read{sizes}. Repeat the command when nothing writes to it."
            )


def _file(path: Path, named: bool) -> File:
    status = path.stat()
    return File(path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns), named)


@dataclass
class Sources:
    name: str
    """What messages call them."""
    files: list[File] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """Paths that are not read, by the reason."""

    def leave_out(self, path: Path, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(str(path))


def find_sources(paths: Sequence[str | Path], *, ignore: Path | None = None) -> Sources:
    """The files of each path in turn, those of a folder or glob sorted by name. `ignore` is a folder."""
    sources = Sources(", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else ""))
    seen = {ignore.resolve()} if ignore else set()
    is_run = functools.cache(_is_run)
    for given in paths:
        path = Path(given).expanduser()
        try:
            if not str(given):
                matches = []
            elif path.exists():
                matches = [path]
            elif Path(f"{path}.idx").exists():  # Megatron names a pair of files by their prefix.
                matches = [Path(f"{path}.bin")]
            else:
                matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            if not matches:
                fix = "Download it first." if re.match(r"\w+:", str(given)) else "Check the path."
                raise InputError(f"There is no file or folder at {str(given)!r}. {fix}")
            for match in matches:
                # A glob that reaches into a run leaves it out, as a folder does.
                reached = (each for each in match.parents if each not in path.parents and is_run(each))
                sources.files += _visit(next(reached, match), sources, seen, named=match == path)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    if not sources.files:
        reasons = "".join(f" Left out as {why}: {len(found)}." for why, found in sources.left_out.items())
        raise InputError(f"{sources.name} holds no files to read.{reasons} Check the path.")
    aside = not_data([file.path for file in sources.files])
    sources.files = [f if f.named else f._replace(left_out=aside.get(f.path)) for f in sources.files]
    return sources


def _visit(path: Path, sources: Sources, seen: set[Path], named: bool) -> Iterator[File]:
    if not path.is_dir() and not path.is_file():
        if named:
            raise InputError(f"{path} is not a regular file, so it cannot be read twice. Save it to a file.")
        return sources.leave_out(path, "broken links or not regular files")
    # A file counts once, however many globs match it. Links to one file count apart: a hub's cache has them.
    real = path.resolve() if path.is_dir() else path.absolute()
    if real in seen:
        return None
    seen.add(real)
    if path.is_file():
        yield _file(path, named)
    elif is_dataset(path):
        sources.leave_out(path, "prepared datasets")
    elif _is_run(path):
        sources.leave_out(path, "runs")
    else:
        for child in sorted(path.iterdir()):
            if child.name.startswith("."):
                sources.leave_out(child, "dot files")
            else:
                yield from _visit(child, sources, seen, named=False)
    return None


def _is_run(folder: Path) -> bool:
    """Whether Treadle trains into `folder`, as when --out lies inside --data."""
    with contextlib.suppress(InputError):
        if (folder / "sweep.json").is_file():
            return read_json(folder / "sweep.json").keys() >= {"format", "variants"}
    return (folder / "config.json").is_file() and any(folder.glob("attempts/*/attempt.json"))


def standard_library() -> Sources:
    """The first 2 MB of the running Python's own top-level modules, by name."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    if not paths:
        raise InputError("This Python has no source files of its standard library to train on. Give --data.")
    modules = find_sources(paths).files
    totals = itertools.accumulate(file.size for file in modules)
    files = [file for file, total in zip(modules, totals, strict=True) if total <= 2_000_000]
    return Sources("Python's standard library", files)
