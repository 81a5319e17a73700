"""Sweeps of branches: paired ablations from a checkpoint, and cooldowns."""

import json
import shutil

import numpy as np
import pytest
from runs import config, losses, trained, write_text

import treadle
from treadle import InputError, Trainer

STABLE = {"steps": 16, "schedule": {"kind": "wsd", "decay": 0.25, "warmup_steps": 1}}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    """It has checkpoints 4, 8, 12 and 16, and decays after step 12."""
    folder = tmp_path_factory.mktemp("trunk")
    write_text(folder / "other.txt", seed=1)
    trained(
        Trainer(
            config(write_text(folder / "text.txt"), STABLE | {"checkpoint.keep_every": 4}), folder / "run"
        )
    )
    return folder / "run"


@pytest.mark.slow
def test_seeds_reorder_the_data_to_come_alike_for_each_variant_and_outlive_the_trunk(trunk, tmp_path):
    own = shutil.copytree(trunk, tmp_path / "trunk")
    sweep = {"grid": {"optim.lr": [3e-3, 0]}, "out": tmp_path / "sweep"}
    treadle.sweep(own / "checkpoints/12", seeds=1, **sweep)
    shutil.rmtree(own)
    trials = treadle.sweep(own / "checkpoints/12", seeds=2, **sweep)
    assert [trial.status for trial in trials] == ["done"] * 4
    assert losses(trials[0]) == losses(trunk)
    assert all(losses(trial)[:12] == losses(trunk)[:12] for trial in trials)
    same, reseeded, frozen, frozen_reseeded = (trial.metrics["loss"][13] for trial in trials)
    assert same == frozen != reseeded == frozen_reseeded
    result = treadle.compare(trials)
    assert result.variants[1].changes == {"optim.lr": 0} and not result.warnings
    trained(Trainer(treadle.recipe(trials[1].path / "config.json"), tmp_path / "again"))
    assert losses(tmp_path / "again") == losses(trials[1])
    for trial in trials[:2]:
        shutil.copytree(trial, tmp_path / "loose" / trial.path.name)
    assert [len(each.values) for each in treadle.compare(tmp_path / "loose").variants] == [2]


@pytest.mark.slow
def test_one_command_gives_cooldowns_that_equal_planned_runs_and_fits_them(trunk, tmp_path, cli):
    out = tmp_path / "sweep"
    options = ["--cooldowns", "6,11,16,28", "--seeds", 1, "--devices", 8, "--json", "--out", out]
    fit = json.loads(cli("sweep", "--from", trunk, *options).stdout)["fit"]
    assert fit["against"] == "tokens" and list(fit["points"]) == [str(n * 128) for n in (6, 11, 16, 28)]
    left = [json.loads((out / f"steps={n}/seed-0/branch.json").read_text())["step"] for n in (6, 11, 16, 28)]
    assert left == [4, 8, 12, 12]
    trained(Trainer(config(trunk.with_name("text.txt"), STABLE | {"steps": 28}), tmp_path / "planned"))
    np.testing.assert_equal(losses(out / "steps=28/seed-0"), losses(tmp_path / "planned"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "words"),
    [
        ({"grid": {"model.width": [32, 64], "steps": [20]}}, "cannot change from step 16 on: model.width"),
        ({"ladder": [32, 64]}, "no --ladder"),
        ({"cooldowns": [4]}, "checkpoint from step 3 or earlier.*offers 4, 8, 12, 16"),
        ({"cooldowns": [8], "changes": {"steps": 9}}, "Leave out `steps`"),
        ({"cooldowns": [8], "changes": {"data.train": "other.txt"}}, "data.train is not the same content"),
    ],
)
def test_what_a_trial_would_refuse_is_refused_before_any(trunk, monkeypatch, design, words):
    monkeypatch.chdir(trunk.parent)
    with pytest.raises(InputError, match=words):
        treadle.sweep(trunk, out="sweep", **design)
    assert not trunk.with_name("sweep").exists()
