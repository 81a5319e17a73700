import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import bigram
import pytest
from ablations import example, small_config
from jobs import run_ranks

import treadle
from treadle.experiments.ablation import pruning, taking
from treadle.experiments.ablation.folder import MOST_DEATHS, SweepFolder, Trial
from treadle.experiments.ablation.pruning import Rung, Score
from treadle.research.runs.index import saved_steps

RATES = [1e-4, 1e-3, 1e-2, 3e-2, 1e-1]


@dataclass(frozen=True)
class Listed:
    shares: tuple[float, ...]

    def factor(self, done, steps):
        return self.shares[min(done, len(self.shares) - 1)]


def bigram_config(folder, changes=None):
    settings = {
        "model": bigram.Bigram(),
        "steps": 50,
        "schedule.kind": "cosine",
        "log_every": 3,
        "eval.every": 0,
    }
    return small_config(folder).override(settings).override(changes or {})


def outcome(trials):
    return [
        (trial.variant, trial.seed, trial.status, trial.scores, trial.metrics["eval_loss"])
        for trial in trials
    ]


def scored(*values, higher=False):
    return [value if value is None else Score(8, 2, value, higher) for value in values]


def survivors(scores):
    return pruning.survivors(scores, {name: name for name in scores})


def test_the_better_half_goes_on_whatever_the_order():
    for seed in range(50):
        rng, higher = random.Random(seed), bool(seed % 2)
        values = {f"v{n}": [rng.random() for _ in range(3)] for n in range(rng.randint(3, 30))}
        best = sorted(values, key=lambda name: sum(values[name]), reverse=higher)
        for names in (list(values), rng.sample(list(values), len(values))):
            kept = survivors({name: scored(*values[name], higher=higher) for name in names})
            assert set(kept) == set(best[: (len(values) + 1) // 2])


def test_a_variant_that_lost_a_seed_falls_out_and_a_tie_goes_on():
    scores = {"lost": scored(0.0, None), "a": scored(1, 1), "b": scored(2, 2), "c": scored(2, 2)}
    assert survivors(scores) == ["a", "b", "c"]
    assert survivors({"a": scored(None), "b": scored(None), "c": scored(None)}) == []


def test_variants_whose_schedules_have_not_parted_yet_are_not_told_apart_by_rounding():
    config = treadle.Config().override({"steps": 100, "schedule.kind": "wsd"})
    configs = {str(decay): config.override({"schedule.decay": decay}) for decay in (0.1, 0.2, 0.3, 0.8)}
    scores = {name: scored(2 + n * 1e-4) for n, name in enumerate(configs)}

    def kept(step):
        return pruning.survivors(scores, {n: pruning.past_of(x, Rung(step, 1)) for n, x in configs.items()})

    assert [kept(8), kept(64), kept(85)] == [list(configs), ["0.1", "0.2", "0.3"], ["0.1", "0.2"]]


@pytest.mark.parametrize("steps", [240, 1000, 100_000])
def test_27_variants_or_more_cost_under_a_third(steps):
    for variants in [*range(27, 70), 200]:
        field, done, cost = variants, 0, 0
        for rung in pruning.rungs_of(0, steps):
            cost += field * (rung.step - done + rung.cooldown)
            field, done = len(survivors({str(n): scored(n) for n in range(field)})), rung.step
        assert cost + field * (steps - done) <= variants * steps / 3, variants


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"steps": [5, 50]}, {}, "--prune needs 10"),
        ({}, {"ladder": [32, 64]}, "--ladder fits"),
        ({"objective.beta": [0.1, 0.2]}, {"changes": {"objective.name": "dpo"}}, "--metric: eval_accuracy"),
    ],
)
def test_what_a_rung_cannot_judge_is_refused_before_anything_is_written(tmp_path, grid, options, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.sweep(treadle.Config(), grid, out=tmp_path / "out", prune=True, **options)
    assert not (tmp_path / "out").exists()


def test_a_trial_is_taken_to_kill_its_process_only_if_it_never_gets_further(tmp_path):
    trial = Trial("a", 0, tmp_path / "seed-0")
    for step in range(1, 5):
        (trial.path / "checkpoints" / str(step)).mkdir(parents=True)
        for _ in range(MOST_DEATHS - 1):
            trial.record_death("killed")
            assert trial.status == "waiting"
    trial.record_death("killed")
    assert (trial.status, trial.error) == ("crashed", "killed")


def test_a_signal_that_surfaces_as_another_error_is_no_crash(tmp_path, monkeypatch):
    def wrap(*arguments, **options):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            raise ValueError("as JAX does") from None

    monkeypatch.setattr(taking, "Trainer", wrap)
    with pytest.raises(treadle.Preempted):
        treadle.sweep(bigram_config(tmp_path), seeds=1, out=tmp_path / "out")
    assert [trial.status for trial in SweepFolder(tmp_path / "out").trials()] == ["waiting"]


class Count(treadle.Callback):
    def __init__(self):
        self.steps, self.compiled = 0, []

    def on_step(self, trainer):
        self.steps += 1
        self.compiled.append(trainer.program.latest_step)


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("pruned"), Count()
    config, out = bigram_config(folder), folder / "out"
    trials = treadle.sweep(config, {"optim.lr": RATES}, seeds=1, out=out, prune=True, callbacks=[count])
    return config, out, trials, count


@pytest.mark.slow
def test_a_trial_that_goes_on_equals_the_same_run_alone(pruned, tmp_path):
    config, out, trials, count = pruned
    assert [trial.status for trial in trials] == ["pruned"] * 3 + ["done"] * 2
    assert [list(trial.scores) for trial in trials] == [[4], [4], [4, 8], [4, 8], [4, 8]]
    with treadle.Trainer(config.override({"optim.lr": RATES[-1]}), tmp_path) as trainer:
        alone = trainer.train()
    for name in ("loss", "lr", "grad_norm_max", "eval_loss"):
        assert trials[-1].metrics[name] == alone[name]
    assert treadle.status(out)["steps_trained"] == count.steps == 5 * (4 + 1) + 3 * (4 + 2) + 2 * 42


@pytest.mark.slow
def test_all_trials_and_cooldowns_share_one_compiled_step(pruned):
    assert len(set(map(id, pruned[3].compiled))) == 1


@pytest.mark.slow
def test_a_rung_is_judged_on_a_run_that_follows_the_schedule_and_then_decays_to_zero(pruned, tmp_path):
    config, _, trials, _ = pruned
    config = config.override({"optim.lr": RATES[-1]})
    shares = [config.schedule.factor(done, 50) for done in range(9)]
    by_hand = config.override({"steps": 10, "schedule": Listed((*shares, shares[-1] / 2))})
    with treadle.Trainer(by_hand, tmp_path) as trainer:
        assert trials[-1].scores[8] == pytest.approx(trainer.train()["eval_loss"][10], rel=1e-6)
    assert not saved_steps(trials[-1].cooldown(8))


@pytest.mark.slow
def test_a_worker_waits_for_a_rung_and_takes_over_from_one_that_died(pruned, tmp_path, monkeypatch):
    config, out, whole, _ = pruned
    out = shutil.copytree(out, tmp_path / "out")
    # The third was pruned at the second rung. Here its worker has yet to score it there.
    held = SweepFolder(out).trials()[2]
    shutil.rmtree(held.cooldown(8))
    file = held.path.with_suffix(".json")
    stored = json.loads(file.read_text())
    file.write_text(json.dumps(stored | {"status": "started", "rung": None, "scores": stored["scores"][:1]}))
    claim, seen = held.claim(), []

    def die(seconds):
        seen.append(treadle.status(out)["trials"]["running"])
        claim.release()

    monkeypatch.setattr(taking, "time", SimpleNamespace(sleep=die, monotonic=time.monotonic))
    trials = treadle.sweep(config, {"optim.lr": RATES}, seeds=1, out=out, prune=True)
    assert seen == [1]
    assert outcome(trials) == outcome(whole)


@pytest.mark.soak
def test_a_pruned_trial_goes_on_if_the_field_grows_or_the_user_asks(pruned, tmp_path):
    config, out, _, _ = pruned
    options = {"seeds": 1, "out": shutil.copytree(out, tmp_path / "out")}
    trials = treadle.sweep(config, {"optim.lr": [*RATES, 1e-5, 1e-6]}, prune=True, **options)
    assert [len(trial.scores) for trial in trials] == [1, 2, 2, 2, 2, 1, 1]
    with pytest.raises(treadle.InputError, match="was pruned by --metric eval_loss"):
        treadle.sweep(config, {"optim.lr": RATES}, prune=True, metric="loss", **options)
    (first,) = treadle.sweep(config, {"optim.lr": RATES[:1]}, **options)
    assert first.status == "pruned"
    treadle.sweep(config, {"optim.lr": RATES[:1]}, retry=True, **options)
    assert [trial.status for trial in trials[:2]] == ["done", "pruned"]


@pytest.mark.slow
def test_the_verdict_comes_from_fresh_seeds_alone(pruned, tmp_path):
    out = shutil.copytree(pruned[1], tmp_path / "out")
    verdict = treadle.confirm(out, 1, seeds=2)
    assert {x.name: list(x.values) for x in verdict.variants} == {
        "optim.lr=0.0001": [1000, 1001],
        "optim.lr=0.1": [1000, 1001],
    }
    assert treadle.compare(out).confirmation.variants == verdict.variants
    assert treadle.status(out)["steps_trained"] == pruned[3].steps + 4 * 50


@pytest.mark.slow
def test_a_callback_prunes_and_the_row_that_it_saw_is_kept(tmp_path):
    class GiveUp(treadle.Callback):
        def on_log(self, trainer, row):
            if row["step"] == 6 and trainer.config.optim.lr < 1e-3:
                raise treadle.Pruned("too slow")

    config, out = bigram_config(tmp_path, {"steps": 9}), tmp_path / "out"
    trials = treadle.sweep(config, {"optim.lr": [0.1, 1e-4]}, seeds=1, out=out, callbacks=[GiveUp()])
    assert [(trial.status, trial.error) for trial in trials] == [("done", None), ("pruned", "too slow")]
    assert list(trials[1].metrics["loss"]) == [1, 3, 6]
    result = treadle.compare(out)
    assert (result.variants[1].verdict, result.warnings) == ("pruned", [])
    assert [treadle.status(path)["steps_trained"] for path in (out, trials[1])] == [15, 6]


@pytest.mark.soak
def test_branches_with_several_seeds_are_pruned_and_confirmed_after_their_trunk_is_gone(tmp_path):
    config = bigram_config(tmp_path, {"steps": 10, "seed": 7, "schedule.kind": "constant"})
    with treadle.Trainer(config, tmp_path / "trunk") as trainer:
        trainer.train()
    out, count = tmp_path / "out", Count()
    options = {"changes": {"steps": 60}, "seeds": 2, "prune": True, "callbacks": [count]}
    trials = treadle.sweep(tmp_path / "trunk", {"optim.lr": RATES[2:]}, out=out, **options)
    assert [(x.status, list(x.scores)) for x in trials] == [("pruned", [14])] * 2 + [("done", [14])] * 4
    assert treadle.status(out)["steps_trained"] == count.steps
    shutil.rmtree(tmp_path / "trunk")
    assert treadle.confirm(out, 1, seeds=2).best == "optim.lr=0.1"
    for trial in SweepFolder(out / "confirmation").trials():
        assert trial.metrics["loss"][9] == trials[0].metrics["loss"][9]


@pytest.mark.soak
@pytest.mark.parametrize(
    "changes",
    [
        {"batch_size": {"0": 8, "5": 16, "30": 24}, "optim.ema": 0.9, "rewind.times": 1},
        {"schedule": Listed(tuple(1 - n / 50 for n in range(50))), "data.holdout": 0},
        {"seq_len": {"0": 8, "4": 12, "30": 16}, "skip_batches": {"30": 1}},
        {"history": {"20": {"clip_norm": 0.5}}, "checkpoint.keep": 1},
    ],
)
def test_pruning_works_with_what_changes_in_mid_run(tmp_path, changes):
    config = bigram_config(tmp_path, changes)
    trials = treadle.sweep(config, {"optim.lr": RATES[2:]}, seeds=1, out=tmp_path / "out", prune=True)
    assert [trial.status for trial in trials] == ["pruned", "done", "done"]
    with treadle.Trainer(config.override({"optim.lr": RATES[-1]}), tmp_path / "alone") as trainer:
        assert trainer.train()["loss"] == trials[-1].metrics["loss"]


@pytest.mark.soak
def test_fine_tunings_of_a_run_are_pruned_and_confirmed(tmp_path):
    config = small_config(tmp_path)
    with treadle.Trainer(config, tmp_path / "base") as trainer:
        trainer.train()
    config = config.override({"init_from": tmp_path / "base", "lora.rank": 2, "steps": 25})
    trials = treadle.sweep(
        config, {"optim.lr": [1e-6, 1e-3, 1e-2]}, seeds=1, out=tmp_path / "out", prune=True
    )
    assert [trial.status for trial in trials] == ["pruned", "done", "done"]
    assert treadle.confirm(tmp_path / "out", 1, seeds=2).best == "optim.lr=0.01"


def command_in(folder):
    with treadle.Trainer(bigram_config(folder), folder / "recipe"):
        pass  # For its config.json.
    rates = ",".join(map(str, RATES))
    return [
        "sweep",
        "recipe/config.json",
        "--code",
        bigram.__file__,
        f"optim.lr={rates}",
        "--seeds",
        "1",
        "--prune",
        "--devices",
        "1",
    ]


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_workers_that_are_killed_and_stopped_at_any_moment_give_the_result_of_one(tmp_path):
    command, rng = [sys.executable, "-m", "treadle", *command_in(tmp_path)], random.Random(0)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    subprocess.run([*command, "--out", "one"], check=True, **options)

    def marks():
        return [trial.read().time for trial in SweepFolder(tmp_path / "many").trials()]

    workers, blows = [subprocess.Popen([*command, "--out", "many"], **options) for _ in range(2)], 0
    try:
        for kind in [signal.SIGKILL, signal.SIGTERM] * 3:
            before = marks()
            while (marks() == before or not any(marks())) and all(x.poll() is None for x in workers):
                time.sleep(0.1)
            time.sleep(rng.uniform(0, 1))
            if (victim := workers.pop(0)).poll() is None:
                victim.send_signal(kind)
                blows += 1
            assert victim.wait(200) in (0, 75, -kind)
            workers.append(subprocess.Popen([*command, "--out", "many"], **options))
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert blows >= 3
    one, many = (SweepFolder(tmp_path / out).trials() for out in ("one", "many"))
    assert outcome(many) == outcome(one)
    assert len({treadle.status(tmp_path / out)["steps_trained"] for out in ("one", "many")}) == 1


@pytest.mark.soak
def test_optuna_drives_a_sweep_as_the_guide_shows(tmp_path, monkeypatch, capsys):
    pytest.importorskip("optuna")
    monkeypatch.chdir(tmp_path)
    config = bigram_config(tmp_path, {"steps": 10, "optim.lr": 1e-4})
    monkeypatch.setattr(treadle, "recipe", lambda name: config, raising=False)
    names = {}
    exec(example("searches.md", "Adaptive sampling").replace("range(20)", "range(3)"), names)
    result = treadle.compare("runs/optuna")
    assert len(result.variants) == 4 and result.confirmation.baseline == "baseline"
    assert result.ranked()[0].mean == names["study"].best_value


ON_RANKS = """
import treadle
from treadle.research.config.run import load_config
import bigram

class Blow(treadle.Callback):
    def on_{hook}(self, trainer):
        if rank == 1 and trainer.config.optim.lr == 0.1 and trainer.step == {step}:
            os.kill(os.getpid(), {kind})

config = load_config("recipe/config.json")
treadle.sweep(config, {{"optim.lr": [0.01, 0.03, 0.1]}}, seeds=1, prune=True, out="out", callbacks=[Blow()])
"""


@pytest.mark.soak
def test_trials_that_span_ranks_outlive_a_killed_rank_and_a_signal(tmp_path):
    command_in(tmp_path)

    def job(hook, step, kind):
        code, env = (
            ON_RANKS.format(hook=hook, step=step, kind=kind),
            {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        return [rank.returncode for rank in run_ranks(code, cwd=tmp_path, env=env)]

    assert job("step", 2, "signal.SIGKILL")[1] == -signal.SIGKILL
    assert SweepFolder(tmp_path / "out").trials()[2].status in ("waiting", "started")
    assert job("end", 4, "signal.SIGTERM") == [75, 75]
    assert job("step", -1, 0) == [0, 0]
    assert [trial.status for trial in SweepFolder(tmp_path / "out").trials()] == ["pruned", "done", "done"]
    assert treadle.status(tmp_path / "out")["steps_trained"] == 3 * 5 + 2 * 46
