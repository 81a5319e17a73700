import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.sampling.order import BatchSchedule, Mixture, epoch_keys, permute, shuffle


def order(size, seed=0, epoch=0, first=None):
    return permute(np.arange(first or size), size, epoch_keys(seed, "", np.array([epoch])))


@given(size=st.integers(1, 3000), seed=st.integers(0, 2**64), epoch=st.integers(0, 2**40))
def test_an_epoch_visits_every_row_once(size, seed, epoch):
    assert sorted(order(size, seed, epoch)) == list(range(size))


def test_the_order_of_released_runs_never_changes():
    assert order(10).tolist() == [5, 8, 4, 6, 2, 0, 9, 3, 7, 1]
    assert order(10**12, seed=7, epoch=3, first=2).tolist() == [364488009679, 391237229208]


@pytest.mark.parametrize("size", [4096, 10_007, 10**12])
def test_the_order_is_as_mixed_as_a_random_one(size):
    """A linear congruential order has one step between neighbours, and fails the first two."""
    rows = order(size, first=4096)
    assert len(set(np.diff(rows) % size)) > 2400  # 4096 draws from 4096 values give 2589 distinct ones.
    cells = np.bincount(rows[:-1] * 8 // size * 8 + rows[1:] * 8 // size)
    assert ((cells - 64) ** 2 / 64).sum() < 110  # Chi-squared with 63 degrees of freedom, p = 0.0002.
    for other in (np.arange(4096), order(size, seed=1, first=4096), order(size, epoch=1, first=4096)):
        assert abs(np.corrcoef(rows, other)[0, 1]) < 4 / 64


def test_each_order_of_a_few_rows_is_equally_likely():
    keys = epoch_keys(0, "", np.arange(6000))
    orders = sum(permute(np.full(6000, place), 3, keys) * 3**place for place in range(3))
    counts = np.unique(orders, return_counts=True)[1]
    assert len(counts) == 6
    assert np.abs(counts - 1000).max() < 120


WEIGHTS = st.lists(st.sampled_from([0, 1e-3, 0.1, 0.3, 1, 7]), min_size=4, max_size=4).filter(any)


@given(weights=WEIGHTS, start=st.integers(0, 2**38), length=st.integers(1, 5000))
def test_any_stretch_of_a_mixture_has_each_share_to_within_a_few_rows(weights, start, length):
    sources, _ = Mixture({0: weights}).deal(np.arange(start, start + length))
    counts = np.bincount(sources, minlength=4)
    assert np.abs(counts - length * np.array(weights) / sum(weights)).max() < 3
    assert not counts[np.array(weights) == 0].any()


@given(first=WEIGHTS, second=WEIGHTS, change=st.integers(1, 200))
def test_when_weights_change_each_source_goes_on_from_where_it_was(first, second, change):
    mixture = Mixture({0: first, change: second})
    sources, draws = mixture.deal(np.arange(400))
    for source, count in enumerate(mixture.counts(400)):
        assert draws[sources == source].tolist() == list(range(count))
    assert np.array_equal(sources[change:], Mixture({0: second}).deal(np.arange(400 - change))[0])


@given(st.integers(1, 40), st.dictionaries(st.integers(1, 100), st.integers(1, 9), max_size=4))
def test_a_new_seed_keeps_the_past_and_each_epoch_still_has_each_row_once(size, later):
    draws, seeds = np.arange(4 * size), {0: 0}
    for first, seed in sorted(later.items()):
        before = shuffle(draws, size, "a", seeds)
        seeds[first] = seed
        rows, keys = shuffle(draws, size, "a", seeds)
        assert np.array_equal(rows[:first], before[0][:first])
        assert np.array_equal(np.sort(rows.reshape(4, size)), np.tile(np.arange(size), (4, 1)))
        assert (keys.reshape(4, size) == keys[::size, None]).all()  # Text is cut alike all through an epoch.


def test_seeds_that_begin_in_the_middle_of_an_epoch_differ_at_once():
    rests = {tuple(shuffle(np.arange(50, 100), 100, "a", {0: 0, 50: seed})[0]) for seed in (1, 2, 3)}
    assert len(rests) == 3


STEPS = st.dictionaries(st.integers(0, 12), st.integers(1, 5), max_size=4)


@given(STEPS, STEPS)
def test_batches_take_consecutive_rows_through_ramps_and_skips(sizes, skips):
    sizes = {0: 3} | sizes
    pace, position, size = BatchSchedule(sizes, skips), 0, 0
    for index in range(15):
        size = sizes.get(index, size)
        assert pace.passed(index) == position
        position += skips.get(index, 0) * size
        assert (pace.first(index), pace.size(index)) == (position, size)
        position += size
