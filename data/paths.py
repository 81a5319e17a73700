"""Opens whatever a user may give as a PATH: a prepared dataset, token files, or raw text."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.data import cache
from treadle.data.cache import note_sources
from treadle.data.config import ImagesConfig
from treadle.data.prepare.account import account, some, warn_of_losses
from treadle.data.prepare.build import prepare, work_key
from treadle.data.prepare.shard import Job
from treadle.data.read.sources import Sources, find_sources, standard_library
from treadle.data.rules import Rules
from treadle.data.store import foreign
from treadle.data.store.dataset import (
    MANIFEST,
    Dataset,
    ensure_checked,
    is_dataset,
    open_prepared,
    warn_if_outdated,
)
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage import Location, is_url, listed, locate
from treadle.terminal import say, warn

if TYPE_CHECKING:
    from treadle.data.images.records import Images


@dataclass(frozen=True)
class Opener:
    """Opens paths for one tokenizer and one way of reading records."""

    tokenizer: Tokenizer
    text_field: str | None = None
    skip_bad: bool = False
    images: ImagesConfig | None = None
    """None leaves raw files' images unread."""
    rules: Rules = Rules()

    def open(self, origin: Dataset | Sources) -> Dataset:
        """The dataset for what `find` found. Raw text is prepared, unless the cache has it."""
        if isinstance(origin, Dataset):
            if origin.tokenizer.identity not in {
                one.identity for one in (self.tokenizer, *self.tokenizer.earlier)
            }:
                raise InputError(
                    f"{origin.name} was prepared with the tokenizer {origin.tokenizer.name}, not with "
                    f"{self.tokenizer.name}. Use that tokenizer, or prepare the text again with this one."
                )
            warn_if_outdated(origin.manifest, origin.name)
            ensure_checked(origin)
            return origin
        if tokens := token_files(origin):
            if others := [str(file.path) for file in origin.files if not _is_tokens(file.path)]:
                warn(f"Left out, beside token files: {some(others)}.")
            return foreign.open_foreign(origin.name, tokens, self.tokenizer)
        images = self._images(origin)
        if self.images and not images:
            warn(f"{origin.name} starts with no images, so it is read as text. See data.images.field.")
        folder = self._cached(origin, images)
        hold = cache.Hold(folder)
        fresh = not (folder / MANIFEST).exists()
        manifest = prepare(
            origin,
            folder,
            self.tokenizer,
            text_field=self.text_field,
            skip_bad=self.skip_bad,
            images=images,
            rules=self.rules,
        )
        if fresh:
            say(f"Prepared {origin.name}: {account(manifest)}")
        warn_of_losses(manifest | {"left_out": manifest["left_out"] | origin.left_out}, self.tokenizer)
        note_sources(folder, origin, self.text_field, images)
        return open_prepared(folder, origin.name, hold)

    def unprepared_bytes(self, origin: Dataset | Sources) -> int:
        if (
            isinstance(origin, Dataset)
            or token_files(origin)
            or (self._cached(origin, images := self._images(origin)) / MANIFEST).exists()
        ):
            return 0
        return sum(file.size for file in origin.files) + (images.size if images else 0)

    def _images(self, sources: Sources) -> "Images | None":
        if self.images is None:
            return None
        from treadle.data.images.records import survey

        return survey(sources, self.text_field, self.images.field)

    def _cached(self, sources: Sources, images: "Images | None") -> Path:
        job = Job(
            cache.folder(), self.tokenizer, self.text_field, self.skip_bad, images=images, rules=self.rules
        )
        return cache.folder() / work_key(sources.files, job, [file.left_out for file in sources.files])[:24]


def find(path: str | Location | None) -> Dataset | Sources:
    """The prepared dataset at `path`, or else its files. None is Python's standard library."""
    if path is None:
        return standard_library()
    folder = locate(path)
    folder = listed(folder.parent if folder.name == MANIFEST and is_dataset(folder.parent) else folder)
    if str(path) and is_dataset(folder):
        return open_prepared(folder, hold=cache.hold_if_cached(folder) if isinstance(folder, Path) else None)
    return find_sources([folder if is_url(folder) else path])


def token_files(sources: Sources) -> list[Location]:
    """The token files among `sources`, unless they are strays among raw text."""
    tokens = [file.path for file in sources.files if file.path.suffix in foreign.SUFFIXES]
    # What nanoGPT's and others' scripts leave beside their output.
    beside = re.compile(r"(?i)input\.txt|readme.*|license.*|.*\.(py|pkl|sh|log|ya?ml)|meta.*\.json")
    rest = [f for f in sources.files if not _is_tokens(f.path) and not beside.fullmatch(f.path.name)]
    code = sum(file.path.suffix == ".py" for file in sources.files)
    return tokens if not rest and code <= len(tokens) else []


def _is_tokens(path: Location) -> bool:
    return path.suffix in foreign.SUFFIXES or path.name.endswith(foreign.COMPANIONS)
