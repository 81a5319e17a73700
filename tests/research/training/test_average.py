"""The moving average of `optim.ema`, and the mean of several checkpoints."""

import jax
import numpy as np
import optax
import pytest
from runs import config, write_text
from safetensors.numpy import load_file

import treadle

pytestmark = pytest.mark.slow
SETTINGS = {
    "steps": 12,
    "optim.ema": 0.8,
    "freeze": ["embed"],
    "model.qk_norm": False,
    "mesh": {"fsdp": 2, "shard_optimizer": True},
    "checkpoint": {"every": 4, "keep": 0},
}


class Trail(treadle.Callback):
    def __init__(self):
        self.weights = {}

    def on_step(self, trainer):
        self.weights[trainer.step] = jax.tree.map(np.array, trainer.state["weights"])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    """It is resumed once."""
    folder, trail = tmp_path_factory.mktemp("run"), Trail()
    settings = config(text, SETTINGS | {"data.validation": str(text), "data.score_leaked": True})
    for steps in (5, None):
        with treadle.Trainer(settings, folder, callbacks=[trail]) as trainer:
            trainer.train(steps)
    return trainer, trail.weights


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-7, err_msg=name)


def test_the_average_is_optaxs_across_a_resume_and_is_what_loads(run):
    trainer, trail = run
    ema = optax.ema(0.8, debias=True)
    state = ema.init(trail[1])
    for weights in trail.values():
        expected, state = ema.update(weights, state)
    assert "embed" not in trainer.state["average"]
    assert trainer.state["average"]["head"].addressable_shards[0].data.size == trail[1]["head"].size / 8
    assert_close(treadle.load(trainer.path).weights, expected)
    assert_close(treadle.load(trainer.path / "checkpoints/12/weights").weights, trail[12])


def test_both_the_average_and_the_raw_weights_are_evaluated(run, text):
    trainer, _ = run
    logged = [trainer.metrics[name][12] for name in ("eval_loss", "eval_loss_raw")]
    loaded = [
        treadle.load(trainer.path / part).evaluate(text)["loss"] for part in ("", "checkpoints/12/weights")
    ]
    assert logged == pytest.approx(loaded, abs=1e-5) and logged[0] > logged[1] + 0.01


def test_the_average_changes_no_loss_and_a_skipped_step_leaves_it(run, text, tmp_path):
    with treadle.Trainer(run[0].config.override({"optim.ema": None}), tmp_path / "plain") as trainer:
        assert trainer.train()["loss"] == run[0].metrics["loss"]
    with treadle.Trainer(run[0].config, tmp_path / "skips") as trainer:
        trainer.train(3)
        before = jax.tree.map(np.array, trainer.state["average"])
        trainer.program.learning_rate = lambda done: np.nan
        assert trainer.train(1)["skipped"][4]
        jax.tree.map(np.testing.assert_array_equal, trainer.state["average"], before)


def test_a_branch_changes_the_decay_and_a_groups_rate_as_its_config_would_from_the_start(run, tmp_path):
    checkpoint = run[0].path / "checkpoints/8"
    changes = {"optim.ema": 0.5, "optim.groups": {"layers.mlp.*": {"lr_scale": 0.0}}}
    with treadle.branch(checkpoint, changes, out=tmp_path / "branch") as branch:
        branch.train()
    with treadle.Trainer(treadle.recipe(str(branch.path / "config.json")), tmp_path / "anew") as anew:
        anew.train()
    jax.tree.map(np.testing.assert_array_equal, branch.state, anew.state)
    still = [name for name, x in branch.state["weights"].items() if np.array_equal(x, run[1][8][name])]
    assert still == ["embed", *(f"layers.mlp.{each}.kernel" for each in ("down", "gate", "up"))]
    with pytest.raises(treadle.InputError, match=r"optim\.ema"):
        treadle.branch(checkpoint, {"optim.ema": None}, out=tmp_path / "without")


def test_a_list_of_checkpoints_loads_as_their_mean(run):
    trainer, trail = run
    found = treadle.load([trainer.path / f"checkpoints/{step}/weights" for step in (4, 8, 12)]).weights
    assert_close(found, jax.tree.map(lambda *each: np.mean(each, 0), trail[4], trail[8], trail[12]))
    np.testing.assert_array_equal(found["embed"], trail[1]["embed"])


def test_export_averages_the_last_checkpoints_and_refuses_unlike_ones(run, cli, tmp_path):
    path = run[0].path
    cli("export", path, "--last", 2, "--out", tmp_path / "mean")
    heads = [treadle.load(path / f"checkpoints/{step}").weights["head"] for step in (8, 12)]
    found = load_file(next((tmp_path / "mean").glob("*.safetensors")))["lm_head.weight"]
    np.testing.assert_allclose(found, np.mean(heads, 0), rtol=1e-5, atol=1e-7)

    other = tmp_path / "rope_theta=5"
    other.mkdir()
    (other / "tokenizer").symlink_to(path / "tokenizer")
    (other / "config.json").write_text((path / "config.json").read_text().replace("10000.0", "5.0"))
    assert (
        "differ in model.rope_theta" in cli("export", path, other, "--out", tmp_path / "no", status=2).stderr
    )
