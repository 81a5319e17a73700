"""A branch goes on from its trunk, and its config.json, trained from step 0, gives it again."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from runs import config, contents, losses, trained, write_text

import treadle
from treadle import InputError, Trainer
from treadle.research.loop import preflight
from treadle.research.loop.changes import continued
from treadle.research.loop.trunk import _warn_of_rates

STABLE = {"steps": 16, "schedule": {"kind": "wsd", "warmup_steps": 2, "decay_steps": 3}, "eval.every": 4}


@dataclass(frozen=True)
class Halving:
    every: int = 2

    def factor(self, done, steps):
        return 0.5 ** (done // self.every)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with `text.txt`, `other.txt`, and a finished `trunk` with checkpoints 4, 8, 12 and 16."""
    folder = tmp_path_factory.mktemp("trunk")
    write_text(folder / "other.txt", seed=1)
    settings = config(write_text(folder / "text.txt"), STABLE | {"checkpoint": {"every": 4, "keep": 0}})
    return folder, trained(Trainer(settings, folder / "trunk"))


@pytest.fixture
def eighth(home):
    return home[0] / "trunk/checkpoints/8"


def test_a_branch_with_no_change_equals_its_trunk_bit_for_bit_and_leaves_it_alone(home, eighth, tmp_path):
    folder, trunk = home
    before = contents(folder / "trunk")
    branch = treadle.branch(eighth, out=tmp_path / "same")
    assert branch.step == 8 and branch.config.history is None
    np.testing.assert_equal(trained(branch), trunk)
    assert losses(tmp_path / "same") == losses(folder / "trunk")
    assert contents(folder / "trunk") == before
    record = json.loads((tmp_path / "same/branch.json").read_text())
    assert (record["trunk"], record["step"]) == (str(folder / "trunk"), 8)


@pytest.mark.slow
def test_a_cooldown_equals_the_run_that_was_planned_so_on_any_mesh(home, eighth, tmp_path):
    changes = {"steps": 13, "schedule.decay_steps": 5}
    planned = trained(Trainer(config(home[0] / "text.txt", STABLE).override(changes), tmp_path / "planned"))
    np.testing.assert_equal(trained(treadle.branch(eighth, changes, out=tmp_path / "a")), planned)
    assert losses(tmp_path / "a") == losses(tmp_path / "planned") != losses(home[0] / "trunk")[:17]
    trained(treadle.branch(eighth, changes | {"mesh.fsdp": 2, "mesh.tensor": 2}, out=tmp_path / "b"))
    np.testing.assert_allclose(losses(tmp_path / "b"), losses(tmp_path / "planned"), rtol=1e-5)


@pytest.mark.slow
def test_changes_that_need_another_compiled_step_apply_from_the_branch_on(home, eighth, tmp_path):
    changes = {
        "steps": 12,
        "model.dropout": 0.1,
        "loss.z_loss": 0.1,
        "optim.groups.embed.lr_scale": 0,
        "schedule": Halving(),
        "seed": 3,
        "data.train": {"old": {"path": home[0] / "text.txt"}, "new": {"path": home[0] / "other.txt"}},
    }
    branch = treadle.branch(eighth, changes, out=tmp_path / "a")
    embed = np.array(branch.state["weights"]["embed"])
    state = trained(branch)
    assert np.array_equal(state["weights"]["embed"], embed)
    assert [branch.metrics["lr"][step] for step in (8, 9, 11)] == [3e-3, 3e-3 / 16, 3e-3 / 32]
    np.testing.assert_equal(
        trained(Trainer(treadle.recipe(tmp_path / "a/config.json"), tmp_path / "b")), state
    )
    assert branch.metrics["loss"] == treadle.Metrics(tmp_path / "b")["loss"]


def test_a_skip_gives_a_step_the_batch_of_a_later_one(home, eighth, tmp_path):
    with (
        treadle.branch(eighth, out=tmp_path / "a") as plain,
        treadle.branch(eighth, {"skip_batches": {10: 2}}, out=tmp_path / "b") as skipping,
    ):
        for step, instead in {1: 1, 9: 9, 10: 12, 11: 13}.items():
            np.testing.assert_equal(skipping.batch(step), plain.batch(instead))


@pytest.mark.parametrize(
    ("step", "changes", "words"),
    [
        (8, {"model.width": 64, "optim.lr": 1}, r"from step 8 on: model.width \(32 → 64\)\. Leave"),
        (8, {"seq_len": 4000}, "too short"),
        (8, {"optim.name": "muon"}, "optim.name"),
        (8, {"optim.ema": 0.9}, "optim.ema"),
        (8, {"freeze": ["embed"]}, "freeze"),
        (8, {"data.holdout": 0.2}, "data.holdout"),
        (8, {"history": {4: {"optim.lr": 1}}}, "history is the record"),
        (8, {"skip_batches": {8: 1}}, "earlier checkpoint"),
        (8, {"batch_size": 12}, "batch_size=12 does not divide"),
        (8, {"data.train": "other.txt"}, "data.train: not the same content(.|\n)*add a source"),
        (8, {"data.validation": "other.txt"}, "A branch at step 8 (.|\n)*data.validation: not the same"),
        (8, {"schedule": {"kind": "constant", "decay": 0.5}}, "schedule.decay does nothing"),
        (8, {"data.train.other.path": "other.txt"}, "would stop training on .*weight=0"),
        (8, {"steps": 8}, "nothing to train"),
        (16, {}, "Raise steps"),
        (7, {}, "It has 4, 8, 12, 16"),
    ],
)
def test_what_cannot_apply_is_refused_by_name_and_leaves_nothing(home, monkeypatch, step, changes, words):
    monkeypatch.chdir(home[0])
    with pytest.raises(InputError, match=words):
        treadle.branch(f"trunk/checkpoints/{step}", changes, out="new")
    assert not (home[0] / "new").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"optim.lr": 1.0}, None),
        ({"steps": 160}, "the learning rate jumps"),
    ],
)
def test_a_schedule_that_may_not_be_what_was_meant_gets_a_warning(changes, words, capsys):
    trunk = treadle.Config(steps=16)
    _warn_of_rates(trunk, continued(trunk, 12, changes), 12)
    said = " ".join(capsys.readouterr().err.split())
    assert words in said if words else not said


def test_a_folder_that_holds_something_else_is_left_alone(home, eighth, tmp_path):
    treadle.branch(eighth, out=tmp_path / "a").close()
    for out, words in (
        (home[0] / "trunk", "another run"),
        (tmp_path / "a", "at step 8"),
        (home[0], "not a run"),
    ):
        before = contents(out)
        with pytest.raises(InputError, match=words):
            treadle.branch(home[0] / "trunk/checkpoints/4", out=out)
        assert contents(out) == before


def test_a_damaged_checkpoint_is_named_and_no_other_stands_in(home, tmp_path):
    trunk = shutil.copytree(home[0] / "trunk", tmp_path / "trunk")
    (trunk / "checkpoints/8/weights/_METADATA").write_text("")
    with pytest.raises(InputError, match="trunk/checkpoints/8 is damaged"):
        treadle.branch(trunk / "checkpoints/8", out=tmp_path / "a")
    assert not (tmp_path / "a").exists()


@pytest.mark.slow
def test_a_branch_of_a_running_trunk_resumes_extends_and_branches_once_the_trunk_is_gone(home, tmp_path):
    changes, trunk = {"optim.lr": 1e-3, "steps": 10}, tmp_path / "trunk"
    with Trainer(config(home[0] / "text.txt", {"schedule.warmup": 0.1}), trunk) as running:
        running.train(4)
        with treadle.branch(trunk, changes, out=tmp_path / "a") as branch:
            branch.train(2)
        running.train(1)
    shutil.rmtree(trunk)
    with treadle.branch(trunk, changes, out=tmp_path / "a") as branch:
        assert (branch.step, branch.config.schedule.warmup_steps) == (6, 2)
    with pytest.raises(InputError, match=r"optim.lr: 0.001 → 0.002"):
        treadle.branch(trunk, changes | {"optim.lr": 2e-3}, out=tmp_path / "a")
    with treadle.branch(trunk, changes | {"steps": 14}, out=tmp_path / "a", extend=True) as branch:
        branch.train(2)
    state = trained(treadle.branch(tmp_path / "a", {"clip_norm": 0.1}, out=tmp_path / "b"))
    again = treadle.recipe(tmp_path / "b/config.json")
    assert list(again.history) == [4, 6, 8]
    np.testing.assert_equal(trained(Trainer(again, tmp_path / "again")), state)


@pytest.mark.slow
def test_two_launched_ranks_branch_with_a_ramp_through_dali(eighth, cli, tmp_path):
    changes = ["steps=12", 'batch_size={"0": 8, "10": 16}', "skip_batches.9=1", "data.feed=dali"]
    cli("launch", "--processes", 2, "--devices", 1, "--", "branch", eighth, *changes, "--out", tmp_path / "a")
    assert (tmp_path / "a/loss.png").exists()
    assert list(treadle.Metrics(tmp_path / "a")["tokens"].values())[8:] == [1152, 1280, 1536, 1792]
    again = treadle.recipe(tmp_path / "a/config.json").override({"data.feed": "numpy"})
    trained(Trainer(again, tmp_path / "again"))
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "again"), rtol=1e-5)


@pytest.mark.slow
def test_launch_takes_the_checkpoint_before_the_job_is_queued(home, tmp_path):
    trunk = shutil.copytree(home[0] / "trunk", tmp_path / "trunk")
    preflight.get_branch_ready(str(trunk / "checkpoints/12"), {}, tmp_path / "a", several_hosts=True)
    shutil.rmtree(trunk)
    np.testing.assert_equal(trained(treadle.branch(trunk / "checkpoints/12", out=tmp_path / "a")), home[1])
