"""Reads, copies and removes files and folders, on a disk or in a bucket."""

import fnmatch
import shutil
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from treadle.files import Location, cache_folder

T = TypeVar("T")


def each_at_once(work: Callable[[T], Any], items: Iterable[T], threads: int = 16) -> list[Any]:
    """The results of `work`, which waits on a store. After a failure, no more of it begins."""
    with ThreadPoolExecutor(threads, "treadle-store") as pool:
        return list(pool.map(work, items))


def files_in(folder: Location) -> list[Any]:
    if isinstance(folder, Path):
        return sorted(each for each in folder.rglob("*") if each.is_file())
    return list(folder.files())


def read_range(file: Location, start: int, size: int) -> bytes:
    """Fewer bytes at the file's end."""
    if not isinstance(file, Path):
        return file.read_range(start, size)
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(size)


def copy_file(source: Location, target: Location) -> None:
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target) if isinstance(source, Path) else source.download(target)
    elif isinstance(source, Path):
        target.upload(source)
    elif source.scheme == target.scheme:
        source.copy(target)
    else:
        target.write_bytes(source.read_bytes())


def copy_tree(source: Any, target: Location, *, skip: str = "") -> None:
    """Files whose names match the pattern `skip` are left out."""
    files = [file for file in files_in(source) if not fnmatch.fnmatchcase(file.name, skip)]
    each_at_once(lambda file: copy_file(file, target / str(file.relative_to(source))), files, 4)


def remove_tree(folder: Location) -> None:
    shutil.rmtree(folder, ignore_errors=True) if isinstance(folder, Path) else folder.rmtree()


def staging(out: Location) -> Path:
    """A new name for a local folder to fill, which `publish` then makes into `out`."""
    name = f".{out.name}.{uuid.uuid4().hex[:8]}.partial"
    return out.with_name(name) if isinstance(out, Path) else cache_folder("staging") / name


def publish(staged: Path, out: Location) -> None:
    """On a disk `out` appears whole. In a bucket its config comes last, since nothing loads without that."""
    if isinstance(out, Path):
        staged.rename(out)
        return
    configs = [file for file in files_in(staged) if file.name in ("config.json", "adapter_config.json")]
    for files in ([file for file in files_in(staged) if file not in configs], configs):
        each_at_once(lambda file: copy_file(file, out / str(file.relative_to(staged))), files, 4)


def first_entry(folder: Location, *, besides: Iterable[str] = ()) -> str | None:
    """The first name in `folder`. Hidden ones are locks, unfinished writes and desktop litter."""
    names = {entry.name for entry in folder.glob("[!.]*")} - {"lost+found", *besides}
    # Some stores go on listing a folder for a while after its last object is gone.
    return next(
        (name for name in sorted(names) if isinstance(folder, Path) or (folder / name).exists()), None
    )
