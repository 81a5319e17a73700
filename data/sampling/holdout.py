"""The part of a dataset that is kept for validation. It depends on the data and the fraction alone."""

import numpy as np

from treadle.data.sampling.order import epoch_keys, permute
from treadle.data.store.dataset import Dataset

MOST_TOKENS = 2**22


def split_text(dataset: Dataset, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The ranges of training and of validation tokens, each int64[n, 2].

    Validation takes whole documents from up to 64 evenly spaced places, since a corpus is often sorted
    by origin. Where the documents are too long for that, it takes the end.
    """
    total = len(dataset.tokens)
    size = min(total - int((total - 1) * (1 - fraction)), MOST_TOKENS)
    found = (_edges(dataset, size // places, places) for places in (64, 32, 16, 8, 4, 2, 1))
    edges = next(filter(None, found), [total - size, total])
    return np.array([0, *edges[:-1]]).reshape(-1, 2), np.array(edges).reshape(-1, 2)


def _edges(dataset: Dataset, size: int, places: int) -> list[int] | None:
    """The starts and stops of runs of whole documents of about `size` tokens, if there are such."""
    total, edges = len(dataset.tokens), []

    def run(place: int) -> tuple[int | None, int | None]:
        stop = total if place == places else _document_edge(dataset, total * place // places, size // 4)
        return stop and _document_edge(dataset, stop - size, size // 4), stop

    for start, stop in dataset.tokens.map(run, range(1, places + 1)):
        if not start or not stop:
            return None
        edges += [start, stop]
    return edges


def _document_edge(dataset: Dataset, position: int, reach: int) -> int | None:
    first = max(0, position - reach)
    nearby = dataset.tokens.read(first, position + reach - first)
    edges = first + 1 + np.flatnonzero(nearby == dataset.tokenizer.eos_id)
    return int(edges[np.abs(edges - position).argmin()]) if len(edges) else None


def held_records(spans: np.ndarray, fraction: float) -> np.ndarray:
    """bool[records]: which are for validation. `spans` is int64[records, 2]."""
    count = max(1, round(len(spans) * min(fraction, MOST_TOKENS / spans[-1, 1])))
    held = np.zeros(len(spans), bool)
    held[permute(np.arange(count), len(spans), epoch_keys(0, "holdout", np.zeros(1)))] = True
    return held
