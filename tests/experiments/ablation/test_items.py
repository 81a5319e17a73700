import json

import numpy as np
import pytest
from ablations import written_run
from scipy import stats

import treadle
from treadle.cli.compare import show
from treadle.experiments.ablation.items import crossed_effect
from treadle.research.evaluation import results
from treadle.research.evaluation.results import Result, TaskScore

METRIC = "eval_acc/quiz"


def scored_run(path, right, seed=0, changes=None, *, ids=None, shots=0, followed=False):
    """A finished run that got the items `right` of the task quiz."""
    written_run(path, 2.0, seed, changes)
    result = Result("quiz", shots, False, [{"id": str(n)} for n in ids or range(len(right))])
    result.add("acc", TaskScore.of(right), higher_is_better=True)
    results.save([result], path / "tasks/10")
    with (path / ("tasks/metrics.jsonl" if followed else "metrics.jsonl")).open("a") as file:
        print(json.dumps({"step": 10} | results.row_of([result])), file=file)
    return path


def compared(folder, baseline, variant, **options):
    runs = [scored_run(folder / f"a{seed}", each, seed) for seed, each in enumerate(baseline)]
    runs += [
        scored_run(folder / f"b{seed}", each, seed, {"optim.lr": 1}, **options)
        for seed, each in enumerate(variant)
    ]
    return treadle.compare(runs, metric=METRIC)


def answers(items, gain, seeds=3):
    """Items of very unequal difficulty, of which the variant gets a share more right."""
    random = np.random.default_rng(0)
    known, gained = random.random(items) < 0.5, random.random(items) < 2 * gain
    luck = random.random((2, seeds, items)) < 0.02
    return (known ^ luck[0]) * 1.0, ((known | gained) ^ luck[1]) * 1.0


def test_with_one_seed_the_interval_is_scipys_paired_one_over_the_items_and_gives_no_verdict():
    baseline, variant = answers(400, 0.1, seeds=1)
    effect = crossed_effect(baseline, variant, 2)
    expected = stats.ttest_rel(variant[0], baseline[0]).confidence_interval(1 - 0.05 / 2)
    assert effect.interval == pytest.approx(tuple(expected)) and effect.interval[0] > 0
    assert effect.sign == 0 and "one seed" in effect.note


@pytest.mark.parametrize(("seeds", "by_seed", "by_item"), [(2, 1, 0.3), (3, 0.1, 0.3), (5, 0, 1)])
def test_where_nothing_matters_at_most_5_percent_of_comparisons_claim_a_difference(
    seeds, by_seed, by_item, monkeypatch
):
    monkeypatch.setattr("treadle.experiments.ablation.items.MOST_SEEDS", 6)  # Only the verdict is wanted.
    random, trials, claims = np.random.default_rng(0), 600, 0
    for _ in range(trials):
        noise = random.normal(0, by_seed, (seeds, 1)) + random.normal(0, by_item, 50)
        variant = noise + random.normal(0, 0.3, (seeds, 50))
        claims += bool(crossed_effect(np.zeros((seeds, 50)), variant, 1).sign)
    assert stats.binomtest(claims, trials, 0.05, "greater").pvalue > 0.01
    assert claims > 0.01 * trials, "a test that never claims anything would pass the line above"


def test_pairing_by_item_finds_a_gain_that_the_two_standard_errors_would_hide(tmp_path):
    baseline, variant = answers(1000, 0.02, seeds=4)
    found = compared(tmp_path, baseline, variant[:, ::-1], ids=range(999, -1, -1), followed=True)
    assert found.variants[1].verdict == "better" and "by item" in found.caption
    assert found.variants[1].difference == pytest.approx((variant - baseline).mean())
    assert found.variants[1].difference < 1.96 * np.hypot(stats.sem(baseline[0]), stats.sem(variant[0]))


def test_seeds_that_agree_do_not_make_up_for_too_few_items(tmp_path):
    baseline, variant = np.zeros((2, 5, 40))
    baseline[:, :8], variant[:, 8:20] = 1, 1
    baseline[0, 30] = variant[0, 31] = variant[1, 32] = 1
    assert stats.ttest_rel(variant.mean(1), baseline.mean(1)).pvalue < 0.001
    found = compared(tmp_path, baseline, variant).variants[1]
    assert found.verdict == "inconclusive" and found.more_seeds is None
    assert "too small to tell: 40 items" in found.note and "needs about" in found.note


def test_three_items_that_all_go_one_way_are_no_verdict():
    effect = crossed_effect(np.zeros((3, 3)), np.ones((3, 3)), 1)
    assert effect.sign == 0 and "too small" in effect.note


def test_runs_that_were_scored_unlike_are_told_of(tmp_path):
    baseline, variant = answers(300, 0.2)
    found = compared(tmp_path / "items", baseline, variant[:, :200]).variants[1]
    assert found.verdict == "inconclusive" and "other items" in found.note
    assert "different shots" in compared(tmp_path / "shots", baseline, variant, shots=5).warnings[0]


def test_lost_or_damaged_items_give_no_verdict(tmp_path):
    compared(tmp_path, *answers(300, 0.2))
    for file in tmp_path.glob("*/tasks/10/quiz.json"):
        file.unlink()
        assert "lost its items" in treadle.compare(tmp_path, metric=METRIC).variants[1].note
    (tmp_path / "b1/tasks/10/quiz.json").write_text('{"format": 1}')
    with pytest.raises(treadle.InputError, match=r"quiz\.json does not hold"):
        treadle.compare(tmp_path, metric=METRIC)


def test_a_comparison_of_losses_names_the_scores_that_the_runs_have(tmp_path, capsys):
    compared(tmp_path, *answers(10, 0.2, seeds=1))
    show(treadle.compare(tmp_path), None, [], False)
    assert f"--metric {METRIC}" in capsys.readouterr().err
