"""Finds what the records of an evaluation set share, such as a system prompt or an instruction.

A document that shares only that with the set has seen none of its questions.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from treadle.data.prepare import engine
from treadle.data.prepare.words import Words
from treadle.data.read.nested import wording
from treadle.data.read.text import Part
from treadle.storage import Location

RUN = 5
"""Words in the shortest phrase that can be boilerplate."""
TEXTS, LONE_RECORDS = 0, 1
"""The groups of all plain texts, whose lines count as records, and of all files that hold one record."""
_GROUPS = 2**20  # A run's group takes the place of its hash's low bits.
_FEWEST, _ALWAYS = 3, 100  # Records that share a phrase.
_SHARED = f"""
    SELECT run FROM numbers
    QUALIFY row_number() OVER (PARTITION BY run) BETWEEN {_FEWEST} AND {_ALWAYS}
"""


class Batch(NamedTuple):
    """Some of the evaluation sets' records."""

    parts: list[Part]
    groups: list[int]
    """For each, the records that it is compared with: those of its file, `TEXTS` or `LONE_RECORDS`."""


class Boilerplate:
    def __init__(self, batches: Iterable[Batch], values: Iterable[Any], scratch: Location) -> None:
        """`batches` and `values` both go through the sets, as text and as parsed records."""
        sizes: Counter[int] = Counter()
        seen: set[int] = set()
        runs = (_distinct_runs(batch, seen, sizes)[:, None] for batch in batches)
        found = np.concatenate([np.zeros(0, np.uint64), *engine.query(_SHARED, ["run"], runs, scratch)])
        shared, counts = np.unique(found, return_counts=True)
        records = np.array([sizes[group] for group in (shared % _GROUPS).tolist()])
        self._shared = shared[_is_common(counts + _FEWEST - 1, records)]
        self._system = np.unique(Words(_system_prompts(values)).runs(RUN)[0])

    def covers(self, words: Words, groups: list[int]) -> np.ndarray:
        """bool[words]: which are part of it. `groups` has an entry for each of their texts."""
        hashes, firsts = words.runs(RUN)
        in_group = _in_groups(hashes, np.array(groups, np.uint64)[words.owners[firsts]])
        firsts = firsts[np.isin(in_group, self._shared) | np.isin(hashes, self._system)]
        covered = np.zeros(len(words.owners), bool)
        covered[firsts[:, None] + np.arange(RUN)] = True
        return covered


def _is_common(count: np.ndarray, records: np.ndarray) -> np.ndarray:
    """The bar is above a passage with a few questions about it, which does give the set away."""
    return (count > records / 2) | ((count >= 10) & (count >= records / 20)) | (count >= _ALWAYS)


def _in_groups(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return hashes - hashes % _GROUPS + groups % _GROUPS


def _distinct_runs(batch: Batch, seen: set[int], sizes: Counter[int]) -> np.ndarray:
    """Each record's runs, once. It counts the records in `sizes`, but for those that it has `seen`."""
    texts, groups = [], []
    for part, group in zip(*batch, strict=True):
        lines = [line for line in part.text.split("\n") if line.strip()]
        if group != TEXTS:
            # A question that is asked many times is no boilerplate, even if each copy has an id of its own.
            content = [line for line in lines if " " in line or not line.isascii()]
            key = xxh3_64_intdigest(repr(content).encode(), group)
            lines = [] if key in seen else [part.text]
            seen.add(key)
        texts += lines
        groups += [group] * len(lines)
    sizes.update(group % _GROUPS for group in groups)
    hashes, firsts = (words := Words(texts)).runs(RUN)
    owners = words.owners[firsts]
    once = np.unique(hashes + owners.astype(np.uint64), return_index=True)[1]
    return _in_groups(hashes, np.array(groups, np.uint64)[owners])[once]


def _system_prompts(records: Iterable[Any]) -> list[str]:
    """Those that records share, or the only one. One that is a record's own may hold its question."""
    counts: Counter[int] = Counter()
    shared, last = [], []
    for text in itertools.chain.from_iterable(map(_system_texts, records)):
        counts[key := xxh3_64_intdigest(ascii(text).encode())] += 1
        last = [text]
        if counts[key] == 2:
            shared.append(text)
    return last if len(counts) == 1 else shared


def _system_texts(record: Any) -> Iterator[str]:
    for name, value in record.items() if isinstance(record, dict) else [("", record)]:
        if str(name).lower() in ("system", "system_prompt", "system_message"):
            yield "\n".join(wording(value))
        for message in value if isinstance(value, list) else []:
            if isinstance(message, dict) and message.get("role", message.get("from")) in (
                "system",
                "developer",
            ):
                yield "\n".join(wording(message))
