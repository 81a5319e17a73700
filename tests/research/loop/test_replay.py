import json
import random

import jax
import numpy as np
import optax
import pytest
from runs import config, contents

import treadle
from treadle.research.analysis.replay import largest_spike

PLANTED = 471  # Its start comes at step 33, in a row with the end of another document.
NOISE = "\x1b[2J<b>#sat low"


def test_the_largest_spike_is_the_largest_rise_or_the_first_skip():
    rows = [
        {"step": 1, "loss": 12.0},
        {"step": 10, "loss": 4.0, "loss_max": 11.5, "loss_max_step": 2},
        {"step": 10, "eval_loss": 99.0},
        {"step": 20, "loss": 3.0, "loss_max": 11.0, "loss_max_step": 14},
        {"step": 30, "loss": 5.0},
    ]
    assert largest_spike(rows) == 14
    assert largest_spike(rows, changes=[13]) == 30
    assert largest_spike([*rows, {"step": 33, "loss": None, "skipped": True}]) == 33
    with pytest.raises(treadle.InputError, match="never rises"):
        largest_spike(rows[:3])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One epoch of documents that are each a row long, with one of noise, and a rate that changes."""
    folder, choose = tmp_path_factory.mktemp("spike"), random.Random(0).choice
    texts = [f"the {choose(['cat', 'dog'])} sat {choose(['low', 'off'])}" for _ in range(500)]
    texts[PLANTED - 1] = NOISE
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    changes = {
        "steps": 60,
        "log_every": 10,
        "optim.lr": 2e-2,
        "history": {"25": {"optim.lr": 3e-2}},
        "data.holdout": 0,
        "checkpoint.keep_every": 20,
    }
    with treadle.Trainer(config(folder / "text.jsonl", changes), folder / "run") as trainer:
        trainer.train()
    return trainer


@pytest.fixture(scope="module")
def spike(run):
    before = contents(run.path)
    found = treadle.replay(run.path)
    changed = {path.name for path, _ in contents(run.path).items() ^ before.items()}
    assert changed <= {"rank-0.log"}  # The process that trained still logs there.
    return found


@pytest.mark.slow
def test_a_replay_finds_the_planted_document_and_repeats_the_logged_losses(run, spike):
    assert (spike.step, spike.checkpoint) == (33, 20)
    worst = max(spike.rows[0]["documents"], key=lambda each: each["excess_nats"])
    assert worst["line"] == PLANTED and spike.rows[0]["gradient_share"] > 0.5
    (own,) = (each for each in spike.steps if each["step"] == spike.step)
    assert own["loss"] == pytest.approx(own["logged_loss"], rel=1e-5)
    assert np.mean([row["loss"] for row in spike.rows]) == pytest.approx(own["loss"], rel=1e-5)
    assert spike.sizes["head"]["grad_norm"]["value"] > 2 * spike.sizes["head"]["grad_norm"]["usual"]
    assert f"line {PLANTED}" in repr(spike) and "\x1b" not in repr(spike) and "<b>" not in spike._repr_html_()


@pytest.mark.slow
def test_a_rows_gradient_is_the_trainers_for_that_row_alone(run, spike, tmp_path):
    with treadle.Trainer(run.config, tmp_path) as again:
        again.train(spike.step - 1)
        alone = {name: np.repeat(x[[spike.rows[0]["row"]]], 8, 0) for name, x in again.batch().items()}
        own, whole = jax.device_get((again.gradients(alone), again.gradients()))
    assert spike.rows[0]["grad_norm"] == pytest.approx(float(optax.tree.norm(own)), rel=1e-3)
    share = optax.tree.vdot(own, whole) / 8 / optax.tree.norm(whole) ** 2
    assert spike.rows[0]["gradient_share"] == pytest.approx(float(share), rel=1e-3)


@pytest.mark.slow
def test_inspect_replays_from_the_first_weights_on_fewer_devices(run, cli):
    done = cli("inspect", run.path, "--spike", "--step", 10, "--json", "microbatches=2")
    report = json.loads(done.stdout)
    assert report["checkpoint"] == 0 and "Warning" not in done.stderr
    assert report["steps"][4]["loss"] == pytest.approx(run.metrics["loss"][10], rel=1e-4)


@pytest.mark.slow
def test_a_replay_refuses_another_experiment_and_a_step_that_the_run_lacks(run):
    with pytest.raises(treadle.InputError, match="another clip_norm"):
        treadle.replay(run.path, overrides={"clip_norm": 5})
    with pytest.raises(treadle.InputError, match="from 1 to 60"):
        treadle.replay(run.path, 61)
