import itertools
import random

import jax
import pytest

from treadle.parallel.fabric.outliers import Speeds, look, time_copies


def cluster(chance, nodes=4, slow=lambda *ends: 1, noise=0.0):
    """Measures GPUs that differ by up to a tenth. With a chance of `noise`, a timing is disturbed."""
    names = [f"n{node}" for node in range(nodes)]
    gpus = [[f"gpu:{gpu} of {name}" for gpu in range(4)] for name in names]
    own = {}

    def speed(usual, *ends):
        disturbed = chance.uniform(0.1, 0.9) if chance.random() < noise else 1
        return usual * own.setdefault(ends, chance.uniform(0.9, 1)) * slow(*ends) * disturbed

    return lambda: Speeds(
        {gpu: speed(700, gpu) for node in gpus for gpu in node},
        [{pair: speed(370, *pair) for pair in itertools.combinations(node, 2)} for node in gpus],
        {pair: speed(45, *pair) for pair in itertools.combinations(names, 2)},
    )


@pytest.mark.parametrize(
    ("is_slow", "named"),
    [
        (lambda *ends: ends == ("gpu:2 of n1",), "The device gpu:2 of n1"),
        (
            lambda *ends: ends[1:] and "gpu:3 of n0" in ends,
            "The link of gpu:3 of n0 to its host's other GPUs",
        ),
        (lambda *ends: "n2" in ends, "The network link of n2"),
        (lambda *ends: ends == ("n0", "n3"), "The link between n0 and n3"),
    ],
)
def test_the_slow_part_is_named_and_no_other_despite_noise(is_slow, named):
    for seed in range(30):
        measure = cluster(random.Random(seed), slow=lambda *ends: 0.55 if is_slow(*ends) else 1, noise=0.01)
        assert [line.partition(" is slow")[0] for line in look(measure, "gpu", None)[1]] == [named]


def test_noise_that_would_mislead_one_measurement_names_nothing():
    misled = 0
    for seed in range(200):
        measure = cluster(random.Random(seed), noise=0.02)
        misled += bool(look(lambda once=measure(): once, "gpu", None)[1])  # noqa: B008
        assert look(measure, "gpu", None)[1] == []
    assert misled > 30


def test_the_only_link_of_two_nodes_is_held_against_its_own_past():
    first = cluster(random.Random(0), 2)()
    later = cluster(random.Random(0), 2, slow=lambda *ends: 0.3 if ends == ("n0", "n1") else 1)
    assert look(later, "gpu", None)[1] == []
    assert "between n0 and n1" in look(later, "gpu", first)[1][0]


def test_each_pair_of_a_process_s_devices_is_timed():
    assert list(time_copies(jax.devices()[:3], 1024)) == [(0, 1), (0, 2), (1, 2)]
