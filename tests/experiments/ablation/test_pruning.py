import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from ablations import small_arguments, small_config
from bigram import Bigram

import treadle
from treadle.experiments.ablation import pruning
from treadle.experiments.ablation.folder import MOST_DEATHS, SweepFolder, Trial
from treadle.experiments.ablation.pruning import Rung, Score

RATES = [1e-4, 1e-3, 1e-2, 3e-2, 1e-1]


def bigram_config(folder, changes=None):
    settings = {"model": Bigram(), "steps": 50, "schedule.kind": "cosine", "log_every": 3, "eval.every": 0}
    return small_config(folder).override(settings | (changes or {}))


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
    for variants in range(27, 300):
        field, done, cost = variants, 0, 0
        for rung in pruning.rungs_of(0, steps):
            cost += field * (rung.step - done + rung.cooldown)
            field, done = len(survivors({str(n): scored(n) for n in range(field)})), rung.step
        assert cost + field * (steps - done) <= variants * steps / 3, variants
        if variants > 70:
            break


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


class Count(treadle.Callback):
    steps = 0

    def on_step(self, trainer):
        self.steps += 1


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("pruned"), Count()
    config, out = bigram_config(folder), folder / "out"
    trials = treadle.sweep(config, {"optim.lr": RATES}, seeds=1, out=out, prune=True, callbacks=[count])
    return config, out, trials, count.steps


@pytest.mark.slow
def test_a_trial_that_goes_on_equals_the_same_run_alone(pruned, tmp_path):
    config, out, trials, steps = pruned
    assert [trial.status for trial in trials] == ["pruned"] * 3 + ["done"] * 2
    assert [list(trial.scores) for trial in trials] == [[4], [4], [4, 8], [4, 8], [4, 8]]
    with treadle.Trainer(config.override({"optim.lr": RATES[-1]}), tmp_path) as trainer:
        alone = trainer.train()
    for name in ("loss", "lr", "grad_norm_max", "eval_loss"):
        assert trials[-1].metrics[name] == alone[name]
    assert treadle.status(out)["steps_trained"] == steps == 5 * (4 + 1) + 3 * (4 + 2) + 2 * 42
