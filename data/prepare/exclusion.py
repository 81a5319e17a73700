"""Finds the documents that share a run of words with an evaluation set, other than its boilerplate."""

import functools
import itertools
import math
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from treadle.data.prepare import engine
from treadle.data.read.base import Reader, Records
from treadle.data.read.nested import wording
from treadle.data.read.raw import BLOCK, Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import Sources
from treadle.data.read.text import Part
from treadle.data.store.dataset import PartialFile
from treadle.errors import InputError
from treadle.storage import Location
from treadle.terminal import plural

_IGNORED, _LETTER, _SPACE, _IDEOGRAPH = range(4)
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.


@functools.cache
def _classes() -> np.ndarray:
    """uint8: the class of each code point."""
    characters = np.arange(sys.maxunicode + 1, dtype=np.uint32).view("U1")
    classes = np.strings.isalnum(characters) * np.uint8(_LETTER)
    for first, stop in ((0x3040, 0x3100), (0x3400, 0xA000), (0x20000, 0x40000)):
        classes[first:stop] *= _IDEOGRAPH
    classes[np.strings.isspace(characters)] = _SPACE
    return classes


@functools.lru_cache(maxsize=4)
def _powers(base: int, bits: int) -> np.ndarray:
    return np.cumprod(np.full(2**bits, base, np.uint64))


class Words:
    """The words of some texts, numbered from 0 through all of them."""

    def __init__(self, texts: list[str]) -> None:
        plain = [unicodedata.normalize("NFKC", text).casefold() + " " for text in texts]
        self._text, self._text_ends = "".join(plain), np.cumsum(list(map(len, plain)), dtype=np.int64)
        self._codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), "<u4")
        classes = _classes().take(self._codes)
        places = np.flatnonzero(classes)
        classes = classes.take(places)
        letters = classes != _SPACE
        begins = letters.copy()
        begins[1:] &= (classes[:-1] != _LETTER) | (classes[1:] == _IDEOGRAPH)
        places, starts = places[letters], np.flatnonzero(begins[letters])
        # A polynomial in the letters, of which any stretch is the difference of two running sums.
        bits = max(16, len(places).bit_length())
        terms = self._codes.take(places) * _powers(_BASE, bits)[: len(places)]
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(np.add.reduceat(terms, starts))])
        self._scales = _powers(pow(_BASE, -1, 2**64), bits).take(starts)
        self._places = places.take(starts)
        self.owners = np.searchsorted(self._text_ends, self._places, "right")
        """For each word, the index of its text."""

    def runs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A uint64 for each run of `length` words within a text, and the number of its first word."""
        count = max(0, len(self.owners) - length + 1)
        hashes = (self._sums[length:] - self._sums[:count]) * self._scales[:count]
        within = self.owners[:count] == self.owners[length - 1 :]
        return hashes[within], np.flatnonzero(within)

    def hash_of(self, first: int, length: int) -> int:
        """What `runs` gives for one run."""
        return (int(self._sums[first + length]) - int(self._sums[first])) * int(self._scales[first]) % 2**64

    def lines(self) -> np.ndarray:
        """For each word, a number that grows from line to line of its text."""
        return np.searchsorted(np.flatnonzero(self._codes == ord("\n")), self._places)

    def phrase(self, first: int, length: int) -> str:
        """A run, for a person to read."""
        stop = self._text_ends[self.owners[first]]
        if first + length < len(self._places):
            stop = min(stop, self._places[first + length])
        return " ".join(self._text[self._places[first] : stop].split())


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
        repeated = np.concatenate([np.zeros(0, np.uint64), *engine.query(_SHARED, ["run"], runs, scratch)])
        shared, counts = np.unique(repeated, return_counts=True)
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


FEWEST_WORDS = 6
"""A question that is shorter than a run matches whole, if it has this many."""
_OWN = 0.6  # The share of a run's words that must not be boilerplate.
_OVERLAP = 2**14  # Characters of a long document's part that are read again with the next.
_BELOW_SIEVE = 41  # Bits.
_SHOWN, _COUNTED = 5, 1000  # Phrases in the manifest, and in a shard's receipt.


class _Joiner:
    """Gives documents that come in parts the runs that cross from one part into the next."""

    def __init__(self) -> None:
        self._tail = ""

    def texts(self, parts: list[Part]) -> list[str]:
        texts = []
        for part in parts:
            texts.append(self._tail + part.text)
            self._tail = "" if part.last else texts[-1][-_OVERLAP:]
        return texts


class Index:
    """The hashes that `write_index` wrote. They stay on disk.

    Numbers below `words`, which sort first, are no hashes. They give the lengths of the shorter runs.
    """

    def __init__(self, path: Location, words: int) -> None:
        self._known, self._joiner = engine.mapped(path), _Joiner()
        self._lengths = [words, *(int(length) for length in self._known[:words][::-1] if 0 < length < words)]
        # Most runs are ruled out by their hashes' high bits, unless the set is large enough to have them all.
        self._sieve = np.ones(2 ** (64 - _BELOW_SIEVE), bool)
        if len(self._known) < len(self._sieve):
            self._sieve[:] = False
            self._sieve[self._known >> _BELOW_SIEVE] = True
        self._phrases: Counter[str] = Counter()
        self._counted = False  # Whether an earlier part of the document at hand matched.

    def matches(self, parts: list[Part]) -> np.ndarray:
        """bool[len(parts)]: which share a run with the evaluation sets."""
        words, first_match = Words(self._joiner.texts(parts)), dict[int, tuple[int, int]]()
        for length in self._lengths:
            hashes, firsts = words.runs(length)
            likely = self._sieve[hashes >> _BELOW_SIEVE]
            hashes, firsts = hashes[likely], firsts[likely]
            ordered = np.sort(hashes)  # In order, the searches stay in the processor's cache.
            hits = ordered[self._known.take(np.searchsorted(self._known, ordered), mode="clip") == ordered]
            firsts = firsts[np.isin(hashes, hits)]
            for owner, at in zip(*np.unique(words.owners[firsts], return_index=True), strict=True):
                first_match.setdefault(int(owner), (int(firsts[at]), length))
        for number, part in enumerate(parts):
            if number in first_match and not self._counted:
                self._phrases[words.phrase(*first_match[number])] += 1
            self._counted = not part.last and (self._counted or number in first_match)
        return np.isin(np.arange(len(parts)), list(first_match))

    def phrases(self) -> dict[str, int]:
        """For a shard's receipt: how many documents had each phrase as their first match."""
        return dict(self._phrases.most_common(_COUNTED))


def most_matched(phrases: Iterable[dict[str, int]]) -> dict[str, int]:
    """For the manifest, from each shard's `Index.phrases`."""
    total: Counter[str] = Counter()
    for counts in phrases:
        total.update(counts)
    return dict(total.most_common(_SHOWN))


def describe_phrases(exclude: dict[str, Any]) -> str:
    """Lines for a person, from a manifest's account of --exclude. Each follows a line break."""
    text = ""
    for key, noun, heading in (
        ("phrases", "document", "The phrases that excluded most:"),
        ("boilerplate", "record", "Boilerplate in the evaluation set, which is no match:"),
    ):
        if counts := exclude.get(key):
            text += f"\n{heading}" + "".join(
                f"\n  {plural(n, noun)}: {phrase}" for phrase, n in counts.items()
            )
    return text


def write_index(path: Location, sources: Sources, words: int) -> dict[str, Any]:
    """Writes the sorted hashes of the runs in `sources`.

    It counts the `records`, those `too_short` to match, and those that have each kind of `boilerplate`.
    """
    chooser = _Chooser(Boilerplate(_batches(sources, words), _values(sources), path.parent), words)

    def chunks() -> Iterator[np.ndarray]:
        yield from (chooser.hashes(batch)[:, None] for batch in _batches(sources, words))
        yield np.array(sorted(chooser.lengths), np.uint64)[:, None]

    with ExitStack() as cleanup:
        file = PartialFile(path.parent, cleanup)
        for hashes in engine.query("SELECT run FROM numbers ORDER BY run", ["run"], chunks(), path.parent):
            file.write(hashes.data)
        if not file.size:
            raise InputError(
                f"{sources.name} has no text of {min(words, FEWEST_WORDS)} words that is not boilerplate, so "
                "--exclude could match nothing. Check the path, or lower --exclude-words."
            )
        file.finish(path)
    return dict(chooser.counts) | {"boilerplate": dict(chooser.boilerplate.most_common(_SHOWN))}


class _Chooser:
    """Chooses the runs by which each record of an evaluation set is known."""

    def __init__(self, boilerplate: Boilerplate, words: int) -> None:
        self._boilerplate, self._words, self._joiner = boilerplate, words, _Joiner()
        self.counts = Counter(records=0, too_short=0)
        self.boilerplate: Counter[str] = Counter()
        """How many records have each phrase as the first run that is all boilerplate."""
        self.lengths: set[int] = set()
        """Of the runs that are shorter than asked."""

    def hashes(self, batch: Batch) -> np.ndarray:
        texts, groups = self._joiner.texts(batch.parts), list(batch.groups)
        for part, group in zip(*batch, strict=True):
            if group == TEXTS:  # A line may be a question in a template, as a record may.
                templated = self._templated(part.text.split("\n"))
                texts += templated
                groups += [TEXTS] * len(templated)
        words = Words(texts)
        own = ~self._boilerplate.covers(words, groups)
        hashes, firsts = words.runs(self._words)
        owners, own_words = words.owners[firsts], _in_runs(own, firsts, self._words)
        best = np.zeros(len(texts), np.int64)
        np.maximum.at(best, owners, own_words)
        # A record with few words of its own is known by the runs that hold the most of them.
        chosen = own_words >= best.clip(1, math.ceil(_OWN * self._words))[owners]
        more, lines = [], words.lines()
        edges = np.searchsorted(words.owners, np.arange(len(texts) + 1)).tolist()
        for number, part in enumerate(batch.parts):
            self.counts["records"] += part.last
            if part.first and part.last and best[number] < self._words:
                start, stop = edges[number : number + 2]
                runs = self._question_runs(own[start:stop], lines[start:stop])
                more += [words.hash_of(start + first, length) for first, length in runs]
                self.lengths.update(length for _, length in runs if length < self._words)
                self.counts["too_short"] += not (runs or best[number])
        shared = firsts[(own_words == 0) & (owners < len(batch.parts))]
        for at in np.unique(words.owners[shared], return_index=True)[1]:
            self.boilerplate[words.phrase(shared[at], self._words)] += 1
        return np.concatenate([hashes[chosen], np.array(more, np.uint64)])

    def _templated(self, lines: list[str]) -> list[str]:
        """Those that have a whole run of boilerplate."""
        words = Words(lines)
        covered, firsts = self._boilerplate.covers(words, [TEXTS] * len(lines)), words.runs(self._words)[1]
        whole = firsts[_in_runs(covered, firsts, self._words) == self._words]
        return [lines[number] for number in np.unique(words.owners[whole])]

    def _question_runs(self, own: np.ndarray, lines: np.ndarray) -> list[tuple[int, int]]:
        """First words and lengths, for a record with no whole run of its own.

        Its question is taken to be the line with the most words of its own. These runs hold that without
        the id, the label or the boilerplate beside it, which a copy would lack.
        """
        if not own.any():
            return []
        _, starts, lengths = np.unique(lines, return_index=True, return_counts=True)
        line = np.lexsort([lengths, np.add.reduceat(own.astype(int), starts)])[-1]
        start, length = int(starts[line]), int(lengths[line])
        first_own, last_own = (start + np.flatnonzero(own[start : start + length])[[0, -1]]).tolist()
        wholes = [(0, len(own)), (start, length), (first_own, last_own + 1 - first_own)]
        runs = [run for run in wholes if FEWEST_WORDS <= run[1] < self._words]
        if (last := start + length - self._words) >= 0:
            firsts = np.arange(min(start, last), last + 1)
            own_words = _in_runs(own, firsts, self._words)
            runs += [(first, self._words) for first in firsts[own_words == own_words.max()].tolist()]
        return runs


def _in_runs(marked: np.ndarray, firsts: np.ndarray, length: int) -> np.ndarray:
    """How many words of each run are `marked`."""
    before = np.append(0, np.cumsum(marked))
    return before[firsts + length] - before[firsts]


def _readers(sources: Sources) -> Iterator[Reader]:
    for file in (file for file in sources.files if not file.left_out):
        if (reader := open_reader(Piece(file.path, file.size))) is None:
            raise InputError(f"{file.path} is a binary file. Give --exclude files of text or records only.")
        yield reader
        file.check_unchanged()


def _values(sources: Sources) -> Iterator[Any]:
    for reader in _readers(sources):
        if isinstance(reader, Records):
            yield from (item[1] for item in reader.values() if not isinstance(item, Fault))


def _batches(sources: Sources, words: int) -> Iterator[Batch]:
    batch, size = Batch([], []), 0
    for group, reader in enumerate(_readers(sources), LONE_RECORDS + 1):
        parts = _parts(reader, words)
        head = list(itertools.islice(parts, 2))
        if not isinstance(reader, Records):
            group = TEXTS
        elif len(head) < 2:
            group = LONE_RECORDS
        for part in itertools.chain(head, parts):
            batch.parts.append(part)
            batch.groups.append(group)
            if (size := size + len(part.text) + 100) >= BLOCK:
                yield batch
                batch, size = Batch([], []), 0
    yield batch


def _parts(reader: Reader, words: int) -> Iterator[Part]:
    if reader.header and len(Words([reader.header]).owners) >= words:  # MMLU's tables start with a question.
        yield Part(reader.header)
    for item in reader.read_everything():
        if isinstance(item, Fault):
            raise InputError(f"{item.describe(reader.piece, reader.unit)}. Fix it: --exclude skips nothing.")
        yield item
