"""What records lose when they are longer than a row, and the refusal when that is too much."""

import math
from typing import NamedTuple

import numpy as np

from treadle.data.store.dataset import Dataset, chunks
from treadle.errors import InputError
from treadle.terminal import warn


class Fit(NamedTuple):
    """What rows make of a dataset. Each array has an entry for every record."""

    lengths: np.ndarray
    """The tokens that it needs. A row holds `seq_len + 1`."""
    kept: np.ndarray
    """Whether any of it goes into a row."""
    lost: np.ndarray
    """How many of its replies are cut or left out. A reply is a stretch of tokens under the loss."""


def fit_records(dataset: Dataset, spans: np.ndarray, seq_len: int) -> Fit:
    """A long record loses its end, so that no prompt is lost. One whose prompt fills the row is left out."""
    stream = dataset.mask
    assert stream is not None
    lengths = spans[:, 1] - spans[:, 0]
    kept, lost = np.ones(len(spans), bool), np.zeros(len(spans), np.int32)
    long = np.flatnonzero(lengths > seq_len + 1)
    masks = stream.map(lambda span: stream.read(span[0], span[1] - span[0]), spans[long].tolist())
    for record, mask in zip(long.tolist(), masks, strict=True):
        kept[record], lost[record] = mask[1 : seq_len + 1].any(), count_replies(mask[seq_len + 1 :])
    return Fit(lengths, kept, lost)


def count_replies(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask[1:] > mask[:-1])) + int(mask[:1].sum())


def check_losses(
    dataset: Dataset, fit: Fit, seq_len: int, max_lost: float, noun: str = "records", other_fix: str = ""
) -> None:
    """Refuses to lose more than `max_lost` of the records or of the replies, and tells of a smaller loss.

    `other_fix` is advice for those records that no `seq_len` would fit.
    """
    harmed = (fit.lost > 0) | ~fit.kept
    if not harmed.any():
        return
    records, left_out, lost = len(harmed), int((~fit.kept).sum()), int(fit.lost.sum())
    longest = int(fit.lengths[harmed].max())
    fixes = [f"seq_len={longest - 1} would fit them all."] if longest > seq_len + 1 else []
    fix = " ".join([*fixes, other_fix]).strip()
    if left_out == records:
        fault = "no record fits a row of" if other_fix else "every prompt is longer than"
        raise InputError(f"In {dataset.name}, {fault} seq_len={seq_len}. {fix}")
    problem = (
        f"{harmed.sum():,} of {records:,} {noun} in {dataset.name} do not fit a row of seq_len={seq_len}: "
        f"{harmed.sum() - left_out:,} are cut short at the end, and {left_out:,} are left out."
    )
    # Each record has a reply, so a loss this small is settled without reading all of the mask.
    if max_lost == 1 or max(lost, harmed.sum()) / records <= max_lost:
        warn(f"{problem} {fix}")
        return
    replies = _replies_in(dataset)
    share = max(harmed.sum() / records, lost / replies)
    if share <= max_lost:
        warn(f"{problem} {fix}")
        return
    if not other_fix and (enough := _enough(fit, harmed, replies, max_lost)) < longest:
        fix += f" seq_len={enough - 1} would fit enough."
    raise InputError(
        f"{problem} That loses {lost:,} of {replies:,} replies, whole or in part, and "
        f"data.max_lost={max_lost:g} allows {100 * max_lost:g}% of either. {fix} "
        f"To accept the loss, set data.max_lost={math.ceil(100 * share) / 100:g}."
    )


def _replies_in(dataset: Dataset) -> int:
    assert dataset.mask is not None
    replies, last = 0, 0
    for _, mask in chunks(dataset.mask):
        replies += count_replies(mask) - int(last and mask[0])
        last = mask[-1]
    return max(replies, dataset.manifest["documents"])  # With no prompt between them, two look like one.


def _enough(fit: Fit, harmed: np.ndarray, replies: int, max_lost: float) -> int:
    """A row's tokens with which the records that are still too long lose no more than `max_lost`."""
    longest_first = np.flatnonzero(harmed)[np.argsort(-fit.lengths[harmed])]
    of_records = np.arange(1, len(longest_first) + 1) / len(harmed)
    of_replies = np.cumsum(fit.lost[longest_first]) / replies
    return int(fit.lengths[longest_first[np.argmax(np.maximum(of_records, of_replies) > max_lost)]])
