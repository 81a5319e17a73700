import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.parallel.mesh import MeshConfig
from treadle.parallel.schedule import schedule


@pytest.mark.parametrize(
    ("mesh", "microbatches", "expected", "bubble"),
    [
        ({}, 8, (1, 1, 1, 8), 0),
        ({"interleave": 4, "in_flight": 2}, 8, (1, 1, 1, 8), 0),
        ({"stage": 4}, 8, (4, 1, 8, 1), 3 / 11),  # GPipe: (stages - 1) / (microbatches + stages - 1).
        ({"stage": 4, "interleave": 20}, 32, (4, 20, 4, 8), 3 / 83),
        ({"stage": 4, "interleave": 7, "in_flight": 7}, 12, (4, 5, 6, 2), 3 / 33),
        ({"stage": 4, "interleave": 20, "in_flight": 8}, 32, (4, 20, 8, 4), 3 / 83),  # Four pairs.
    ],
)
def test_the_keys_are_limits_and_the_bubble_is_the_textbooks(mesh, microbatches, expected, bubble):
    found = schedule(MeshConfig(**mesh), microbatches, 80)
    assert found == expected and found.bubble == pytest.approx(bubble)


@given(st.integers(2, 5), st.integers(1, 6), st.integers(1, 24), st.none() | st.integers(1, 24))
def test_the_ticks_are_those_of_a_simulation(stages, interleave, microbatches, in_flight):
    found = schedule(MeshConfig(stages, interleave=interleave, in_flight=in_flight), microbatches, 6 * stages)
    assert found.in_flight * found.passes == microbatches and 6 % found.laps == 0
    stage_free, microbatch_free = [0] * stages, [0] * found.slots
    for _ in range(found.laps):
        for slot in range(found.slots):
            for stage in range(stages):
                stage_free[stage] = microbatch_free[slot] = max(stage_free[stage], microbatch_free[slot]) + 1
    assert found.ticks == stage_free[-1]
