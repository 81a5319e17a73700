import pytest

from treadle.experiments.benchmarks.search import hyperband


def test_hyperband_is_charged_only_for_the_steps_before_it_prunes():
    pytest.importorskip("optuna")

    def curves(levels):
        return {str(x): {step: x + 1 / step for step in range(10, 271, 10)} for x in levels}

    assert hyperband(curves(range(27, 0, -1)), "each leads") == ("1", 27 * 270)
    found, steps = hyperband(curves(range(1, 28)), "the first leads")
    assert found == "1" and 270 + 26 * 10 <= steps < 27 * 270 / 2
