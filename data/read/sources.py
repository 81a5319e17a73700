"""From the paths that a user gives to the files that are read, and those that are not."""

import contextlib
import functools
import glob
import itertools
import re
import sysconfig
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from treadle.data.read.raw import Piece
from treadle.data.read.readers import RECORD_SUFFIXES, open_reader, suffix_of
from treadle.data.store.dataset import is_dataset
from treadle.errors import InputError
from treadle.storage import Location, is_url, listed, locate, overlapped, read_json, storage_of


class File(NamedTuple):
    path: Location
    size: int
    stamp: Hashable
    """When it was last written and changed. The second moves even when a copy keeps the first.

    An object in a bucket has its version instead.
    """
    named: bool
    """Whether the user named this very file, rather than a folder or glob."""
    left_out: str | None = None
    """Why it is not read, if it is not. It still has its place in the plan of the shards."""

    def state(self) -> tuple[str, int, Hashable]:
        """What changes when the content does."""
        return str(self.path.absolute()), self.size, self.stamp

    def check_unchanged(self) -> None:
        """What was read of a file that changed meanwhile may be short, or a mix of two versions.

        In a bucket, each read makes that check, against the listing in which the file was found.
        """
        try:
            now = _file(self.path, self.named)
        except FileNotFoundError:
            now = None
        if now is None or now.state() != self.state():
            sizes = f", from {self.size:,} bytes to {now.size:,}" if now and now.size != self.size else ""
            raise InputError(
                f"{self.path} changed while it was read{sizes}. Repeat the command when nothing writes to it."
            )


def _file(path: Location, named: bool) -> File:
    status = path.stat()
    return File(path, status.st_size, storage_of(path).version(status), named)


@dataclass
class Sources:
    name: str
    """What messages call them."""
    files: list[File] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """Paths that are not read, by the reason."""

    def leave_out(self, path: Location, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(str(path))


def find_sources(paths: Sequence[str | Location], *, ignore: Location | None = None) -> Sources:
    """The files of each path in turn, those of a folder or glob sorted by name. `ignore` is a folder."""
    sources = Sources(", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else ""))
    seen = {ignore.resolve()} if ignore else set()
    is_run = functools.cache(_is_run)
    places = overlapped(_split_glob, [locate(given) for given in paths], any(map(is_url, paths)))
    for given, (folder, pattern) in zip(paths, places, strict=True):
        path = folder / pattern
        try:
            if not str(given):
                matches = []
            elif path.exists():
                matches = [path]
            elif path.with_name(
                f"{path.name}.idx"
            ).exists():  # Megatron names a pair of files by their prefix.
                matches = [listed(path.with_name(f"{path.name}.bin"))]
            elif is_url(path):
                matches = sorted({match for match in folder.glob(pattern) if _shows(match, folder, pattern)})
            else:
                matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            if not matches:
                foreign = re.match(r"\w+:", str(given)) and not is_url(given)
                fix = "Download it first." if foreign else "Check the path."
                raise InputError(f"There is no file or folder at {str(given)!r}. {fix}")
            for match in matches:
                # A glob that reaches into a run leaves it out, as a folder does.
                reached = (
                    parent for parent in match.parents if parent not in path.parents and is_run(parent)
                )
                sources.files += _visit(next(reached, match), sources, seen, named=match == path)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    if not sources.files:
        reasons = "".join(f" Left out as {why}: {len(files)}." for why, files in sources.left_out.items())
        raise InputError(f"{sources.name} holds no files to read.{reasons} Check the path.")
    aside = not_data([file.path for file in sources.files])
    sources.files = [f if f.named else f._replace(left_out=aside.get(f.path)) for f in sources.files]
    return sources


def _split_glob(path: Location) -> tuple[Location, str]:
    """For a URL, the listed place above its first wildcard, and the rest."""
    if isinstance(path, Path):
        return path, ""
    folder = next((folder for folder in (path, *path.parents) if not re.search(r"[*?[]", folder.path)), path)
    return folder.listed(), str(path).removeprefix(str(folder)).lstrip("/")


def _shows(match: Location, folder: Location, pattern: str) -> bool:
    """As on a disk, a name that begins with a dot is matched only by a pattern that spells the dot."""
    return "/." in f"/{pattern}" or "/." not in str(match).removeprefix(str(folder))


def _visit(path: Location, sources: Sources, seen: set[Location], named: bool) -> Iterator[File]:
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
        children: list[Location] = [*path.iterdir()]
        for child in sorted(children):
            if child.name.startswith("."):
                sources.leave_out(child, "dot files")
            else:
                yield from _visit(child, sources, seen, named=False)
    return None


def _is_run(folder: Location) -> bool:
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


_PROSE = re.compile(r"(?i)(readme|licen[sc]e|copying|notice|citation|changelog)([._-].*)?")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}  # The `datasets` library's.
_OF_TARS = re.compile(r"sizes\.json|shardindex\.json|.*_(stats|info)\.json|.*\.tar\.idx")
_NOTES = "notes on the data"
_STATE = "state.json"


def not_data(paths: list[Location]) -> dict[Location, str]:
    """Those of `paths` that are not read, each with the reason."""
    reasons = _saved_datasets(paths)
    prose = {path for path in paths if _PROSE.fullmatch(path.name) and suffix_of(path) not in RECORD_SUFFIXES}
    tars = {path for path in paths if suffix_of(path) in (".tar", ".tgz")}
    shelves = {path.parent for path in tars}
    reasons |= {path: _NOTES for path in paths if path.parent in shelves and _OF_TARS.fullmatch(path.name)}
    data = [path for path in paths if path not in reasons and path not in prose]
    unpacked = _folders_over([path for path in data if path not in tars]) if tars else set()
    archives = {path for path in tars if path.parent in unpacked}
    # Among plain text, a README is one more text.
    records = [path for path in data if path not in archives and _has_records(path)] if prose else []
    over_records = _folders_over(records)
    reasons |= dict.fromkeys(archives, "archives beside other files (name one to read it)")
    return reasons | {path: _NOTES for path in prose if path.parent in over_records}


def _has_records(path: Location) -> bool:
    if suffix_of(path) == ".jl":  # Or it is Julia.
        reader = open_reader(Piece(path, 0))
        return reader is not None and reader.format != "text"
    return suffix_of(path) in RECORD_SUFFIXES


def _folders_over(paths: list[Location]) -> set[Location]:
    return {above for folder in {path.parent for path in paths} for above in (folder, *folder.parents)}


def _saved_datasets(paths: list[Location]) -> dict[Location, str]:
    """What `save_to_disk` and `map` leave beside a dataset's Arrow files."""
    reasons = {path: _NOTES for path in paths if path.name in _METADATA}
    arrows = defaultdict(list)
    for path in paths:
        if path.suffix == ".arrow":
            arrows[path.parent].append(path)
    for folder, files in arrows.items():
        if not (folder / "dataset_info.json").is_file():
            continue
        others = [path for path in files if path.name.startswith("cache-")]
        if (folder / _STATE).is_file():
            reasons[folder / _STATE] = _NOTES
            try:
                own = {folder / file["filename"] for file in read_json(folder / _STATE)["_data_files"]}
            except (KeyError, TypeError):
                raise InputError(
                    f"{folder / _STATE} does not list the dataset's files. Restore it."
                ) from None
            if missing := sorted(path for path in own if not path.is_file()):
                raise InputError(f"{missing[0]} is missing, though {_STATE} lists it. Copy the folder again.")
            others = [path for path in files if path not in own]
        reasons |= dict.fromkeys(others, "caches of the `datasets` library")
    return reasons
