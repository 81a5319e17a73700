"""The sample order and the mixture, as functions of position. Changing either changes every experiment."""

import bisect
import functools
import hashlib
import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Protocol

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: each bit of a uint64 flips half of the result's."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def epoch_keys(seed: int, name: str, epochs: np.ndarray) -> np.ndarray:
    """uint64[n]: an unrelated key for each seed, source and epoch."""
    base = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8], "little")
    return _mix(np.uint64(base) + epochs.astype(np.uint64) * _GOLDEN)


def permute(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """int64[n]: where the permutation of range(size) that each key picks sends each place.

    It is a Feistel network on the two digits of a place in base ceil(sqrt(size)). A result past
    `size` goes through again until it is inside, which keeps the map one to one.
    """
    base = np.uint64(max(4, math.isqrt(size - 1) + 1))
    results, keys = places.astype(np.uint64), np.broadcast_to(keys, places.shape)
    pending = np.arange(len(places))
    while len(pending):
        high, low = np.divmod(results[pending], base)
        key = keys[pending]
        for _ in range(8):
            key = key + _GOLDEN
            high, low = low, (high + _mix(key ^ low) % base) % base
        results[pending] = high * base + low
        pending = pending[results[pending] >= size]
    return results.astype(np.int64)


def shuffle(draws: np.ndarray, size: int, name: str, seeds: dict[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """For each of a source's draws, which of its `size` rows that is, and the key of its epoch.

    `seeds` gives the seed from each draw on. A new seed in the middle of an epoch reorders the rows that are
    still to come, so the epoch has each row once whatever the seeds.
    """
    epochs, turns = np.divmod(draws, size)
    keys = np.zeros(len(draws), np.uint64)
    for first, seed in sorted(seeds.items()):
        keys = np.where(epochs * size >= first, epoch_keys(seed, name, epochs), keys)
    for first, seed in sorted(seeds.items(), reverse=True):
        epoch, taken = divmod(first, size)
        if taken and (here := (epochs == epoch) & (draws >= first)).any():
            key = epoch_keys(seed, f"{name}/{first}", np.zeros(1))
            turns[here] = taken + permute(turns[here] - taken, size - taken, key)
    return permute(turns, size, keys), keys


class BatchSchedule:
    """Where each batch lies among all the rows drawn, when the batch size ramps and batches are skipped."""

    def __init__(self, sizes: dict[int, int], skips: dict[int, int]) -> None:
        """`sizes` gives the size from each batch on, and `skips` how many to pass over before a batch."""
        self.sizes, self._skips = dict(sorted(sizes.items())), skips
        self._turns = sorted({*sizes, *skips})
        self._firsts = [0]
        for turn, following in itertools.pairwise(self._turns):
            self._firsts.append(self._firsts[-1] + (following - turn + skips.get(turn, 0)) * self.size(turn))

    def size(self, index: int) -> int:
        return self.sizes[max(start for start in self.sizes if start <= index)]

    def passed(self, index: int) -> int:
        """The rows that were used or skipped once `index` batches are done."""
        return self.first(index) - self._skips.get(index, 0) * self.size(index)

    def first(self, index: int) -> int:
        """The position of a batch's first row."""
        at = bisect.bisect_right(self._turns, index) - 1
        turn = self._turns[at]
        return self._firsts[at] + (index - turn + self._skips.get(turn, 0)) * self.size(index)

    def since_turn(self, index: int) -> int:
        """How many batches of this size lie right before this one."""
        return index - self._turns[bisect.bisect_right(self._turns, index) - 1]


class Mixture:
    """Deals positions to sources, so that over any stretch each gets its share to within a few.

    The first source takes a position whenever its running quota passes a whole number. The second
    does the same among the positions left over, and so on.
    """

    def __init__(self, phases: dict[int, list[float]]) -> None:
        """`phases` gives the sources' weights from each position on, and starts at 0."""
        self._starts = sorted(phases)
        self._shares = [_shares(phases[start]) for start in self._starts]

    def counts(self, position: int) -> list[int]:
        """How many of the positions before `position` each source took."""
        counts = [0] * len(self._shares[0])
        for start, stop, shares in zip(
            self._starts, [*self._starts[1:], position], self._shares, strict=True
        ):
            left = max(0, min(stop, position) - start)
            for source, share in enumerate(shares):
                taken = math.floor(left * share)
                counts[source] += taken
                left -= taken
        return counts

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position (below 2**39), its source and how many that source took before it."""
        sources, draws = np.zeros_like(positions), np.zeros_like(positions)
        phases = np.searchsorted(self._starts, positions, side="right") - 1
        for phase in np.unique(phases):
            undealt = np.flatnonzero(phases == phase)
            places = positions[undealt] - self._starts[phase]
            earlier = self.counts(self._starts[phase])
            for source, share in enumerate(self._shares[phase]):
                before = places * share.numerator // share.denominator
                taken = (places + 1) * share.numerator // share.denominator > before
                sources[undealt[taken]], draws[undealt[taken]] = source, earlier[source] + before[taken]
                undealt, places = undealt[~taken], (places - before)[~taken]
        return sources, draws


def _shares(weights: list[float]) -> list[Fraction]:
    """Each weight as a fraction of itself and those after it."""
    exact = [Fraction(weight) for weight in weights]
    return [(w / sum(exact[i:])).limit_denominator(2**24) if w else w for i, w in enumerate(exact)]


class Drawable(Protocol):
    """As much of a source as its order needs."""

    @property
    def count(self) -> int: ...

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray: ...


class SampleOrder:
    """Which row of which source fills each place of each batch. Each source goes through its own epochs."""

    def __init__(
        self,
        sources: Mapping[str, Drawable],
        phases: dict[int, list[float]],
        pace: BatchSchedule,
        seeds: dict[int, int],
    ) -> None:
        """From each step on, `phases` gives the weights of `sources`, in order, and `seeds` the seed."""
        self._sources, self.pace, self._seed_from = sources, pace, seeds
        self._mixture = Mixture({pace.passed(step): weights for step, weights in phases.items()})
        drawn = [(self._mixture.counts(pace.passed(step)), seed) for step, seed in sorted(seeds.items())]
        self._seeds = [{counts[source]: seed for counts, seed in drawn} for source in range(len(sources))]
        self._passed_over = [0] * len(sources)
        self._plan_group = functools.lru_cache(maxsize=2)(self._plan_group)  # type: ignore[method-assign]

    def follow(self, earlier: "SampleOrder", step: int) -> list[str]:
        """Has the batches after `step` go on from `earlier`, whose sources were cut into rows otherwise.

        A source with another number of rows begins its next epoch. Returns those that leave one unfinished.
        """
        drawn, names, unfinished = self._mixture.counts(self.pace.passed(step)), list(earlier._sources), []
        for number, (name, source) in enumerate(self._sources.items()):
            if not drawn[number]:
                continue
            own, before = self._seeds[number], names.index(name)
            place, count = drawn[number] + earlier._passed_over[before], earlier._sources[name].count
            seeds = {first: seed for first, seed in earlier._seeds[before].items() if first < place}
            if count != source.count:
                unfinished += [name] if place % count else []
                place, seeds = -(-place // count) * source.count, {0: seeds[max(seeds)]}
            self._passed_over[number] = ahead = place - drawn[number]
            self._seeds[number] = seeds | {at + ahead: own[at] for at in own if at >= drawn[number]}
        return unfinished

    def seed(self, index: int) -> int:
        return self._seed_from[max(step for step in self._seed_from if step <= index)]

    def epochs(self, steps: int) -> dict[str, float]:
        """How many times `steps` batches go through each source."""
        drawn = self._mixture.counts(self.pace.passed(steps))
        return {
            name: n / source.count for n, (name, source) in zip(drawn, self._sources.items(), strict=True)
        }

    def plan(self, index: int) -> np.ndarray:
        """int64[3, batch_size]: each row's source (by its order), epoch, and place in the source."""
        size = self.pace.size(index)
        # NumPy's cost is nearly all per call at the size of one batch, so many are worked out at once.
        group = max(1, 8192 // size)
        within = self.pace.since_turn(index) % group * size
        return self._plan_group(self.pace.first(index) - within, group * size)[:, within : within + size]

    def _plan_group(self, first: int, size: int) -> np.ndarray:
        chosen, draws = self._mixture.deal(np.arange(first, first + size))
        epochs, places = np.zeros_like(draws), np.zeros_like(draws)
        for number, (name, source) in enumerate(self._sources.items()):
            here = chosen == number
            draws[here] += self._passed_over[number]
            epochs[here] = draws[here] // source.count
            places[here] = source.locate(*shuffle(draws[here], source.count, name, self._seeds[number]))
        return np.stack([chosen, epochs, places])
