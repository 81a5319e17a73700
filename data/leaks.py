"""Finds validation documents that the training data holds too, token for token."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treadle.data.store.dataset import Dataset, chunks, shard_file
from treadle.data.store.hashes import DocumentHashes
from treadle.data.store.stream import Extent, Stream
from treadle.terminal import say, warn

# What is searched of each source, so that a start waits a second or two at most.
STORED_DOCUMENTS = 2**24
HASHED_TOKENS = 2**26  # Where a dataset does not keep its documents' hashes.
_FROM_A_BUCKET, _SHARDS_FROM_A_BUCKET = 16, 8  # That many times less is searched there, in so many shards.
_VALIDATION_DOCUMENTS = 2**20


class Use(NamedTuple):
    """A dataset, and the part of it that is held out for validation."""

    dataset: Dataset
    held: np.ndarray
    """int64[n, 2]: starts and stops in order."""


def warn_of_leaks(train: list[Use], validation: list[Dataset]) -> None:
    sets = {f"held-out documents of {use.dataset.name}": _held_hashes(use) for use in train}
    sets |= {f"validation documents of {dataset.name}": _first_hashes(dataset) for dataset in validation}
    wanted = np.unique(np.concatenate(list(sets.values())))
    if not len(wanted):
        return
    leaked, bound = np.zeros(len(wanted), bool), ""
    for dataset, held in train:
        reached = 0
        for hashes, starts, stops in _documents(dataset):
            # These meet no held-out range: as many ranges begin before their end as end by their start.
            trained = np.searchsorted(held[:, 0], stops) == np.searchsorted(held[:, 1], starts, "right")
            found = np.sort(hashes[trained])
            places = np.searchsorted(wanted, found).clip(max=len(wanted) - 1)
            leaked[places[wanted[places] == found]] = True
            reached = int(stops.max(initial=reached))
        if reached < len(dataset.tokens):
            bound = "At least "
            share = f"{100 * reached / len(dataset.tokens):.2g}%"
            say(f"Only the first {share} of {dataset.name} is searched for copies of validation documents.")
    for name, hashes in sets.items():
        if count := int(leaked[np.searchsorted(wanted, hashes)].sum()):
            warn(
                f"{bound}{count:,} of the {len(hashes):,} {name} {'is' if count == 1 else 'are'} also in the "
                "training data, so the validation loss will be too low. `treadle prepare` drops copies with "
                "--dedup, and an evaluation set's text with --exclude."
            )


def _held_hashes(use: Use) -> np.ndarray:
    dataset, held = use
    if not len(held):
        return np.zeros(0, np.uint64)
    if dataset.tokens.remote and dataset.mask is not None:  # Each held-out record would cost a request.
        return np.concatenate(
            [found[np.isin(starts, held[:, 0])] for found, starts, _ in _documents(dataset)]
        )
    stream = dataset.tokens
    tokens = np.concatenate(
        [*stream.map(lambda span: stream.read(span[0], span[1] - span[0]), held.tolist())]
    )
    ends = np.cumsum(held[:, 1] - held[:, 0])
    if dataset.mask is None:
        ends = 1 + np.flatnonzero(tokens == dataset.tokenizer.eos_id)
    hashes = DocumentHashes().add(tokens.astype(dataset.tokenizer.dtype), ends)
    # The end of one long text is no document.
    whole = dataset.mask is not None or dataset.tokens.read(held[0, 0] - 1, 1)[0] == dataset.tokenizer.eos_id
    return hashes[np.diff(ends, prepend=0) > 1][0 if whole else 1 :]


def _first_hashes(dataset: Dataset) -> np.ndarray:
    found = [np.zeros(0, np.uint64)]
    for hashes, starts, stops in _documents(dataset):
        found.append(hashes[stops - starts > 1])
        if sum(map(len, found)) >= _VALIDATION_DOCUMENTS:
            break
    return np.concatenate(found)


def _documents(dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Chunks of the first documents' hashes, starts and stops."""
    last, stored = 0, "checksums" in dataset.manifest
    most = STORED_DOCUMENTS if stored else HASHED_TOKENS
    if dataset.tokens.remote:
        most //= _FROM_A_BUCKET
        if stored and dataset.index:
            dataset = replace(dataset, index=dataset.index[:_SHARDS_FROM_A_BUCKET])
    for hashes, stops in _stored(dataset, most) if stored else _computed(dataset, most):
        edges = np.concatenate([[last], stops])
        yield hashes, edges[:-1], stops
        last = edges[-1]


def _stored(dataset: Dataset, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    assert dataset.folder
    shards, count = dataset.manifest["shards"], 0
    paths = [(shard_file(dataset.folder, shard["name"], "hashes"), shard["documents"]) for shard in shards]
    hashes = Stream(Extent(path, np.dtype("<u8"), length) for path, length in paths)
    for stops in dataset.document_ends():
        stops = stops[: most - count]
        yield hashes.read(count, len(stops)), stops
        if (count := count + len(stops)) == most:
            return


def _computed(dataset: Dataset, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    hashes, pending, ends = DocumentHashes(), np.zeros(0, np.int64), dataset.document_ends()
    for start, tokens in chunks(dataset.tokens.select([(0, min(most, len(dataset.tokens)))])):
        if dataset.index is None:  # Its ends come in the same chunks.
            pending = next(ends)
        while dataset.index and pending.max(initial=0) < start + len(tokens):
            pending = np.concatenate([pending, next(ends)])
        stops, pending = np.split(pending, [np.searchsorted(pending, start + len(tokens), "right")])
        yield hashes.add(tokens.astype(dataset.tokenizer.dtype), stops - start), stops
