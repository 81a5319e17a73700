"""What `status`, `compare` and the report say of searches that were written by hand."""

import cProfile
import json
import math
import random
import shutil

import pytest
from ablations import small_arguments, written_run, written_sweep

import treadle
from treadle.experiments.ablation import status
from treadle.experiments.ablation.folder import SweepFolder
from treadle.experiments.ablation.space import Axis
from treadle.research.runs.metrics import read_all_metrics, read_last_metrics

RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1.0]


def bowl(config, share):
    """Its lowest point is at 2e-3, and a rate of 1 diverges."""
    if config.optim.lr < 1:
        return 3 + math.log(config.optim.lr / 2e-3) ** 2 / 10 - share + config.seed % 2 / 100
    return None


@pytest.fixture
def search(tmp_path):
    return written_sweep(tmp_path / "search", {"optim.lr": RATES}, bowl, prune=True)


def test_variants_are_ranked_and_the_pruned_follow_by_how_far_they_got(search):
    result = treadle.compare(search)
    assert result.to_dict()["best"] == "optim.lr=0.003"
    assert [(x.name.partition("=")[2], x.rank) for x in result.ranked()] == [
        *[("0.003", 1), ("0.001", 2)],
        *[("0.01", None), ("0.0003", None), ("0.0001", None), ("1.0", None)],
    ]
    assert [x.verdict for x in result.ranked()[2:]] == ["pruned"] * 3 + ["failed"]
    assert "inconclusive" not in repr(result) and "--confirm 3" in repr(result)
    assert (result.warnings, result.edges) == ([], {})
    assert treadle.compare(search, higher_is_better=True).best == "optim.lr=0.001"


@pytest.mark.parametrize(
    ("values", "best", "edge"),
    [
        ([1, 2, 4], 4, "high"),
        ([1, 2, 4], 1, "low"),
        ([1, 2, 4], 2, None),
        ([1, 2], 2, None),
        ([0, 0.1, 0.2], 0, None),
        (["a", "b", "c"], "c", None),
        ([2**n for n in range(21)], 2, "low"),
        ([2**n for n in range(21)], 64, None),  # On a linear scale it would be at the very edge.
        (list(range(1, 22)), 20, "high"),
    ],
)
def test_an_edge_is_judged_on_the_scale_that_was_searched(values, best, edge):
    assert Axis("key", {str(value): value for value in values}).edge(str(best)) == edge


def test_a_random_search_whose_best_is_at_an_edge_says_so(tmp_path):
    result = treadle.compare(written_sweep(tmp_path, {"optim.lr": "log:1e-2..0.5"}, bowl, samples=15))
    assert result.edges == {"optim.lr": "low"} and "Try lower values" in repr(result)


def test_fresh_seeds_overrule_the_search_until_it_has_a_new_leader(tmp_path):
    out = written_sweep(tmp_path / "out", {"optim.lr": RATES[:5]}, bowl)

    def unlucky(config, share):
        return bowl(config, share) + (config.optim.lr == 3e-3) + config.optim.lr * (config.seed % 2)

    written_sweep(out / "confirmation", {"optim.lr": [1e-4, 3e-3, 1e-3]}, unlucky, seeds=[1000, 1001])
    result = treadle.compare(out)
    assert (result.ranked()[0].name, result.best) == ("optim.lr=0.003", "optim.lr=0.001")
    assert "It is better than the baseline" in repr(result) and "--confirm" not in repr(result)
    with (SweepFolder(out).trials()[4].path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 100, "eval_loss": 0.5}\n')
    assert (treadle.compare(out).confirmation, treadle.compare(out).best) == (None, "optim.lr=0.01")


def test_only_a_finished_search_can_be_confirmed(search, tmp_path):
    SweepFolder(search).trials()[3].record("waiting")
    for folder, message in [(search, "1 unfinished"), (tmp_path, "holds no sweep")]:
        with pytest.raises(treadle.InputError, match=message):
            treadle.confirm(folder)


def test_the_frame_has_a_row_for_each_trial(search):
    pytest.importorskip("pandas")
    frame = treadle.compare(search).to_pandas()
    assert list(frame["optim.lr"]) == [3e-3, 1e-3, 1e-2, 3e-4, 1e-4, 1]
    assert list(frame.status) == ["done"] * 2 + ["pruned"] * 3 + ["diverged"]
    assert list(frame.step) == [100, 100, 16, 8, 8, 1]
    assert [frame[name].count() for name in ("rung_1", "rung_2", "eval_loss")] == [5, 3, 2]


def test_the_report_plots_each_key_and_the_pruned_in_grey(tmp_path):
    grid = {"optim.lr": RATES[:3], "optim.name": ["adamw", "muon"]}
    result = treadle.compare(written_sweep(tmp_path, grid, bowl, prune=True, log_every=2))
    rates, names = result.plot_keys().axes
    assert (rates.get_xscale(), names.get_xlabel()) == ("log", "optim.name")
    drawn = {points.get_label(): points.get_offsets().tolist() for points in rates.collections}
    assert drawn["best"] == [[1e-3, result[result.best].mean]]
    assert [x for x, _ in drawn["pruned at rung 1"]] == [1e-4, 1e-4]
    grey = result.plot().axes[0].collections[-1]
    assert sorted(curve[-1, 0] for curve in grey.get_segments()) == [8, 8, 16, 16]


def test_status_counts_states_and_steps_with_the_cooldowns(search):
    now = treadle.status(search)
    assert now["trials"] == {"waiting": 0, "running": 0, "pruned": 3, "failed": 1, "done": 2}
    assert now["steps_trained"] == 1 + 5 * (8 + 2) + 3 * (8 + 4) + 2 * 84
    assert [leader["name"] for leader in now["leaders"]] == ["optim.lr=0.003", "optim.lr=0.001"]
    assert (now["state"], now["seconds_left"]) == ("done", None)
    assert "3 pruned" in repr(now) and "<table>" in now._repr_html_()


def test_a_trial_runs_only_while_its_worker_has_it_and_the_time_left_follows_the_pace(tmp_path):
    out = written_sweep(tmp_path, {"optim.lr": RATES[:4]}, bowl)  # Each step took a second.
    *_, running, waiting = SweepFolder(out).trials()
    for trial in (running, waiting):
        shutil.rmtree(trial.path)
        trial.path.with_suffix(".json").unlink()
        trial.record("started")
    claim = running.claim()
    now = treadle.status(out)
    claim.release()
    assert (now["trials"]["running"], now["trials"]["waiting"]) == (1, 1)
    assert now["seconds_left"] == pytest.approx(200, rel=0.2)
    assert (treadle.status(out)["state"], treadle.status(out)["seconds_left"]) == ("waiting", None)


def test_the_steps_to_come_are_what_pruning_then_takes(tmp_path):
    grid = {"optim.lr": [n * 1e-4 for n in range(1, 12)]}
    out = written_sweep(tmp_path, grid, bowl, prune=True)
    taken = treadle.status(out)["steps_trained"]
    for folder in out.glob("optim*"):
        shutil.rmtree(folder)
    assert f"About {taken:,} steps are left" in repr(treadle.status(out))


def test_following_shows_each_change_and_ends_with_the_sweep(search, monkeypatch, capsys):
    last = SweepFolder(search).trials()[3]
    last.record("waiting")
    pauses = iter([lambda: None, lambda: last.record("done")])
    monkeypatch.setattr(status.time, "sleep", lambda seconds: next(pauses)())
    assert treadle.status(search).follow()["state"] == "done"
    heads = [line for line in capsys.readouterr().out.splitlines() if "6 trials" in line]
    assert ["1 waiting" in line for line in heads] == [True, False]


def test_status_shows_one_run_and_refuses_other_folders(tmp_path):
    whole, half = written_run(tmp_path / "whole", 2.0), written_run(tmp_path / "half", 2.0, stop=5)
    assert [(x["state"], x["steps_trained"]) for x in map(treadle.status, (whole, half))] == [
        ("done", 10),
        ("waiting", 5),
    ]
    assert treadle.status(written_run(tmp_path / "lost", None))["state"] == "failed"
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(treadle.InputError, match="Give the --out folder"):
            treadle.status(folder)


def test_the_end_of_a_file_of_metrics_has_the_rows_of_its_last_step(tmp_path):
    for seed in range(40):
        rng = random.Random(seed)
        steps = sorted(rng.choices(range(5), k=rng.randrange(8)))
        text = "".join(json.dumps({"step": x, "pad": "x" * rng.choice([1, 40_000])}) + "\n" for x in steps)
        (tmp_path / "metrics.jsonl").write_text(text[: len(text) - rng.choice([0, 0, 1, 5])])
        rows = read_all_metrics(tmp_path)
        assert read_last_metrics(tmp_path) == [row for row in rows if row["step"] == rows[-1]["step"]]


def test_work_grows_with_the_trials_and_not_with_their_length(tmp_path):
    def calls(samples, steps):
        out = tmp_path / f"{samples}-{steps}"
        written_sweep(out, {"optim.lr": "log:1e-5..0.1"}, bowl, samples=samples, steps=steps)
        counts = []
        for read in (treadle.status, treadle.compare):
            with cProfile.Profile() as profile:
                repr(read(out))
            counts.append(sum(entry.callcount for entry in profile.getstats()))
        return counts

    calls(2, 100)  # Imports and caches.
    for few, many, long in zip(calls(5, 100), calls(23, 100), calls(5, 5000), strict=True):
        assert many < 4.4 * few and long < 1.2 * few


@pytest.mark.slow
def test_a_sweep_in_which_every_trial_failed_exits_with_1(tmp_path, cli):
    arguments = ["optim.lr=1e38", *small_arguments(tmp_path), "--seeds", 1, "--out", tmp_path / "out"]
    assert "Every trial failed" in cli("sweep", *arguments, status=1).stderr
    figures = json.loads(cli("status", tmp_path / "out", "--json").stdout)
    assert (figures["state"], figures["trials"]["failed"]) == ("failed", 1)
