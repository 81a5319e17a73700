"""What is in a dataset or in one batch, as plain values for `treadle inspect`."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.data.corpus import Corpus
from treadle.data.prepare.account import totals
from treadle.data.sampling.rows import Shift, TokenSource
from treadle.data.store.dataset import CHUNK, Dataset, chunks, shard_file
from treadle.data.store.stream import Extent, Stream
from treadle.errors import InputError

_MOST_COUNTED = 2**24  # Tokens of a plain text in which lines are counted, for one answer.


class Origins:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._index = dataset, dataset.index or []
        self._ends = [Stream([extent]) for _, extent in self._index]
        self._before = [0, *itertools.accumulate(map(len, self._ends))]
        self._shards = dataset.manifest.get("shards", [])

    def of(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """An entry for each stretch of these tokens that lies in one document.

        It has the stretch's `position` and its number of `tokens`. The `document`, counted from 0, and the
        `file`, `unit` and `line` are None where the dataset does not keep them.
        """
        while start < stop:
            entry: dict[str, Any] = dict.fromkeys(["document", "file", "unit", "line"])
            end = stop
            if self._index:
                entry["document"] = number = bisect.bisect_right(
                    range(self._before[-1]), start, key=self._end
                )
                end = min(stop, self._end(number))
            if self._shards and "pieces" in self._shards[0]:
                entry |= self._source(entry["document"], start)
            elif self._dataset.folder is None:
                extent, skip = self._dataset.tokens.place(start)
                end = min(end, start + extent.length - skip)
                entry |= {"file": extent.path, "unit": "token", "line": skip}
            yield {"position": start, "tokens": end - start, **entry}
            start = end

    def _place(self, document: int) -> tuple[int, int]:
        """The shard in which a document ends, and its number among those that do."""
        shard = bisect.bisect_right(self._before, document) - 1
        return shard, document - self._before[shard]

    def _end(self, document: int) -> int:
        shard, number = self._place(document)
        return self._index[shard][0] + int(self._ends[shard].read(number, 1)[0])

    def _source(self, document: int, position: int) -> dict[str, Any]:
        shard, number = self._place(document)
        pieces, folder = self._shards[shard]["pieces"], self._dataset.folder
        piece = bisect.bisect_right(list(itertools.accumulate(pieces["documents"])), number)
        source = self._dataset.manifest["sources"][pieces["source"][piece]]
        if source["format"] == "text":
            line = self._line_in_text(self._end(document - 1) if document else 0, position)
        else:
            assert folder
            path = shard_file(folder, self._shards[shard]["name"], "lines")
            lines = Stream([Extent(path, np.dtype("<u8"), len(self._ends[shard]))])
            line = pieces["lines_before"][piece] + int(lines.read(number, 1)[0])
        return {"file": source["path"], "unit": source["unit"], "line": line}

    def _line_in_text(self, start: int, position: int) -> int | None:
        """The line of `position` in a plain text that begins at `start`, if its tokens can tell."""
        manifest, tokenizer, line = self._dataset.manifest, self._dataset.tokenizer, 1
        shard = bisect.bisect_right(self._index, position, key=lambda entry: entry[0]) - 1
        if start < self._index[shard][0]:
            start, line = self._index[shard][0], 1 + self._shards[shard]["pieces"]["lines_before"][0]
        altered = (
            manifest["skipped"]
            or manifest["rewritten"]
            or "\n" not in tokenizer.decode(tokenizer.encode("a\nb"))
        )
        if position > start and (altered or position - start > _MOST_COUNTED):
            return None
        for _, tokens in chunks(self._dataset.tokens.select([(start, position)])):
            counts = np.bincount(tokens)
            line += sum(
                self._newlines(token) * int(counts[token]) for token in np.flatnonzero(counts).tolist()
            )
        return line

    @functools.cached_property
    def _newlines(self) -> Any:
        decode = self._dataset.tokenizer.decode
        return functools.cache(lambda token: decode([token]).count("\n"))


_SAMPLE_TOKENS = 256
_SURVEY_TOKENS = 2**28  # Other tools' files have no index, so their documents are found by reading.


def describe(dataset: Dataset, samples: int) -> dict[str, Any]:
    """Counts, a histogram of document lengths in tokens, and the starts of `samples` documents."""
    bins, last, longest = np.zeros(64, np.int64), 0, 0
    wanted = [len(dataset.tokens) * i // samples for i in range(samples)]
    spans: dict[int, int] = {}
    for chunk, ends in enumerate(dataset.document_ends(), 1):
        edges = np.concatenate([[last], ends])
        lengths, last = np.diff(edges), int(edges[-1])
        bins += np.bincount(np.frexp(lengths.clip(1))[1] - 1, minlength=64)
        longest = max(longest, int(lengths.max(initial=0)))
        for at in np.searchsorted(edges, [p for p in wanted if edges[0] <= p < last], "right").tolist():
            spans[int(edges[at - 1])] = int(lengths[at - 1])
        if dataset.index is None and chunk * CHUNK >= _SURVEY_TOKENS:
            break
    tokenizer, used = dataset.tokenizer, np.flatnonzero(bins).tolist()
    counts = (
        totals(dataset.manifest)
        if dataset.manifest
        else {
            "documents": int(bins.sum()) if last == len(dataset.tokens) else None,
            "tokens": len(dataset.tokens),
            "shards": len(dataset.tokens.extents),
            "tokenizer": tokenizer.name,
            "vocab_size": tokenizer.vocab_size,
        }
    )
    return counts | {
        "longest": longest,
        "histogram": [
            {"from": 2**k, "to": 2 ** (k + 1) - 1, "documents": int(bins[k])}
            for k in range(min(used, default=0), max(used, default=-1) + 1)
        ],
        "samples": [
            {
                "position": start,
                "tokens": n,
                "text": tokenizer.decode(dataset.tokens.read(start, min(n, _SAMPLE_TOKENS))),
            }
            for start, n in spans.items()
        ],
    }


def documents_as_json(dataset: Dataset) -> Iterator[str]:
    """Pieces of text that make a line for each document: a JSON string, without its BOS and separator."""
    tokenizer, start = dataset.tokenizer, 0
    for stop in itertools.chain.from_iterable(ends.tolist() for ends in dataset.document_ends()):
        first, last = start, stop - int(dataset.tokens.read(stop - 1, 1)[0] == tokenizer.eos_id)
        if tokenizer.bos_id is not None and first < last:
            first += int(dataset.tokens.read(first, 1)[0] == tokenizer.bos_id)
        yield '"'
        yield from (json.dumps(text)[1:-1] for text in _decode(dataset, first, last))
        yield '"\n'
        start = stop


def loss_as_json(dataset: Dataset) -> Iterator[str]:
    """Pieces of text that make a line for each document: a JSON list of its stretches under the loss."""
    start = 0
    for stop in itertools.chain.from_iterable(ends.tolist() for ends in dataset.document_ends()):
        edges = [start, stop]
        if dataset.mask is not None:
            mask = dataset.mask.read(start, stop - start)
            edges = (start + np.flatnonzero(np.diff(mask, prepend=0, append=0))).tolist()
        yield "["
        for number, (first, last) in enumerate(zip(edges[::2], edges[1::2], strict=True)):
            yield ', "' if number else '"'
            yield from (
                json.dumps(text)[1:-1] for text in _decode(dataset, first, last, lead=min(8, first - start))
            )
            yield '"'
        yield "]\n"
        start = stop


def _decode(dataset: Dataset, start: int, stop: int, size: int = 2**18, *, lead: int = 0) -> Iterator[str]:
    """The text of a document of any length, in pieces. `lead` tokens before `start` are of the same one."""
    decode, before = dataset.tokenizer.decode, lead
    while start < stop:
        # The tokens before a piece decide whether it starts with a space. A piece ends on a whole character.
        ids = dataset.tokens.read(start - before, before + min(size, stop - start))
        for end in range(len(ids), len(ids) - 8, -1):
            if start + size >= stop or not decode(ids[end - 8 : end]).endswith("\ufffd"):
                break
        yield decode(ids[:end])[len(decode(ids[:before])) :]
        start, before = start + end - before, 8


def describe_step(corpus: Corpus, step: int) -> dict[str, Any]:
    """Each row of the batch of update `step`, which counts from 1 as metrics do."""
    train, plan = corpus.readable, corpus.readable.order.plan(step - 1)
    if not corpus.datasets or any(source.calls_user for source in train.sources.values()):
        raise InputError("This run's rows come from no dataset, or through code. See trainer.batch(STEP).")
    shift = next(stage for stage in train.stages if isinstance(stage, Shift))
    batch, names = shift.on_host(train.read(step - 1, range(plan.shape[1]))), list(train.sources)
    rows, origins = [], {name: Origins(dataset) for name, dataset in corpus.datasets.items()}
    for row, (source, epoch, place) in enumerate(plan.T.tolist()):
        arrays = {name: array[row].tolist() for name, array in batch.items()}
        sides = [name.removesuffix("inputs") for name in arrays if name.endswith("inputs")]
        texts = {
            f"{side}text": spelled(corpus, [arrays[f"{side}inputs"][0], *arrays[f"{side}targets"]])
            for side in sides
        }
        name = names[source]
        own = train.sources[name]
        assert isinstance(own, TokenSource)
        documents = [one for span in own.spans(place) for one in origins[name].of(*span)]
        if corpus.datasets[name].images:
            for one, added in zip(documents, own.added(place), strict=True):
                one["tokens"] += added
        origin = {"source": name, "epoch": epoch + 1, "position": documents[0]["position"]}
        rows.append({**origin, "documents": documents, **texts, **arrays})
    return {"step": step, "rows": rows}


def spelled(corpus: Corpus, ids: list[int]) -> str:
    """The text of a row's tokens, with `<image>` for each image's placeholders."""
    if not corpus.images:
        return corpus.text_tokenizer.decode(ids)
    layout = corpus.images
    runs = ((held, list(run)) for held, run in itertools.groupby(ids, lambda one: one == layout.placeholder))
    return "".join(
        "<image>" * (len(run) // layout.tokens) if held else corpus.text_tokenizer.decode(run)
        for held, run in runs
    )


def step_sheet(corpus: Corpus, step: int) -> tuple[Any, int]:
    """A contact sheet of the first rows of a step's batch, and how many rows those are."""
    from treadle.data.images.sheet import MOST, contact_sheet

    assert corpus.images
    train, layout = corpus.readable, corpus.images
    rows = min(train.order.plan(step - 1).shape[1], max(1, MOST // layout.per_row))
    batch = train.read_arrays(step - 1, range(rows))
    captions, eos = {}, corpus.text_tokenizer.eos_id
    for row in range(rows):
        inputs, targets, weights = (batch[name][row] for name in ("inputs", "targets", "weights"))
        for slot, at in enumerate(np.flatnonzero(inputs == layout.placeholder)[:: layout.tokens]):
            later = targets[at:][weights[at:] > 0].tolist()  # A packed row has other records after this one.
            captions[row, slot] = corpus.text_tokenizer.decode(later[: [*later, eos].index(eos)])
    return contact_sheet(batch["images"], layout, captions), rows


def origin_of(document: dict[str, Any]) -> str:
    """In words, for one of the `documents` of a row."""
    if document["file"] is None:
        return f"document {document['document']:,}, counted from 0"
    return document["file"] + ("" if document["line"] is None else f", {document['unit']} {document['line']}")
