import math

import numpy as np
import pytest
from scipy import stats

from treadle.research.evaluation import results
from treadle.research.evaluation.results import Result, TaskScore


@pytest.mark.parametrize(
    ("estimate", "formula"),
    [
        (results.bits_per_byte, lambda x, n, axis: -x.sum(axis) / n.sum(axis) / math.log(2)),
        (results.perplexity, lambda x, n, axis: np.exp(-x.sum(axis) / n.sum(axis))),
    ],
)
def test_a_ratio_has_its_formulas_value_and_the_bootstraps_standard_error(estimate, formula):
    random = np.random.default_rng(0)
    sizes = random.integers(1, 30, 400)
    log_probs = -sizes * random.gamma(2, 1, 400)
    found = estimate(log_probs, sizes)
    drawn = stats.bootstrap((log_probs, sizes), formula, paired=True, n_resamples=2000, method="basic", rng=0)
    assert found.value == pytest.approx(formula(log_probs, sizes, 0), rel=1e-12)
    assert found.stderr == pytest.approx(drawn.standard_error, rel=0.06)


def test_a_result_reads_back_whatever_its_name_and_stays_in_its_folder(tmp_path):
    result = Result("../group::task", 2, True, [{"id": "a", "responses": ["é"]}, {"id": "b"}])
    result.add("exact_match,strict", TaskScore.of([0, 1]), higher_is_better=True)
    results.save([result], tmp_path / "out")
    assert results.read(tmp_path / "out", result.name) == result
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
    assert result.scores == {"exact_match,strict": 0.5, "exact_match_stderr,strict": 0.5}
