import itertools
import signal

import jax
import numpy as np
import pytest
from runs import config, losses, write_text

from treadle import Callback, Diverged, InputError, Preempted, Trainer, TreadleError
from treadle.research.runs.index import saved_steps


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    with Trainer(config(text), tmp_path_factory.mktemp("unbroken")) as trainer:
        trainer.train()
    return trainer


def assert_same_run(trainer, unbroken):
    assert losses(trainer.path) == losses(unbroken.path)
    jax.tree.map(np.testing.assert_array_equal, trainer.state, unbroken.state)


class After(Callback):
    """Calls `action(trainer)` once, after a step."""

    def __init__(self, step, action):
        self.actions = {step: action}

    def on_step(self, trainer):
        self.actions.pop(trainer.step, lambda trainer: None)(trainer)


def test_a_run_learns_and_logs_each_step_once(unbroken):
    rows = unbroken.metrics.rows
    assert [row["step"] for row in rows] == [*range(1, 21), 20]
    assert {"loss", "lr", "grad_norm", "tokens_per_second", "mfu", "data_wait"} <= rows[0].keys()
    assert rows[-1]["eval_loss"] < rows[0]["loss"] - 1
    assert saved_steps(unbroken.path) == [20]


def test_a_row_has_the_peaks_since_the_one_before_even_across_a_resume(text, unbroken, tmp_path):
    for steps in (14, None):
        with Trainer(config(text, {"log_every": 10}), tmp_path) as trainer:
            sparse = trainer.train(steps)
    assert sparse["loss_max_step"][20] < 14
    for name, (before, step) in itertools.product(("loss", "grad_norm"), [(0, 1), (1, 10), (10, 20)]):
        each = unbroken.metrics[name]
        peak = max(range(before + 1, step + 1), key=each.get)
        assert (sparse[f"{name}_max"][step], sparse[f"{name}_max_step"][step]) == (each[peak], peak)


@pytest.mark.slow
def test_diagnostics_turned_on_in_a_resume_add_rows_and_change_no_loss(text, unbroken, tmp_path):
    for steps, every in ((5, 0), (None, 4)):
        with Trainer(config(text, {"log_every": 10, "diagnostics_every": every}), tmp_path) as trainer:
            metrics = trainer.train(steps)
    assert list(metrics["attention_logit_max/layers.0"]) == [8, 12, 16, 20]
    assert metrics["loss"] == pytest.approx(
        {step: unbroken.metrics["loss"][step] for step in (1, 8, 10, 12, 16, 20)}
    )


def test_a_run_resumed_twice_and_across_an_epochs_end_equals_the_unbroken_one(text, unbroken, tmp_path):
    assert unbroken.corpus.epochs(6)[""] < 1 < unbroken.corpus.epochs(13)[""]
    for steps, began in ((6, 0), (7, 6), (None, 13)):
        with Trainer(config(text), tmp_path) as trainer:
            assert trainer.step == began
            trainer.train(steps)
    assert_same_run(trainer, unbroken)


@pytest.mark.soak
@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_other_layout(text, tmp_path):
    model = {"layers": 2, "experts": 4, "scan": True}
    experiment = config(text, {"model": model, "optim.name": "muon"})
    meshes = [
        {"stage": 2, "expert": 2, "tensor": 2},
        {"data": 2, "fsdp": 2, "context": 2, "shard_optimizer": True},
    ]
    for mesh in meshes:
        with Trainer(experiment.override({"mesh": mesh}), tmp_path / "moved") as trainer:
            trainer.train(7)
    for name in ("moved", "whole"):
        with Trainer(experiment, tmp_path / name) as trainer:
            trainer.train()
    np.testing.assert_allclose(losses(tmp_path / "moved"), losses(tmp_path / "whole"), rtol=0, atol=1e-4)


def test_dali_gives_the_same_run_as_numpy(text, unbroken, tmp_path):
    pytest.importorskip("nvidia.dali", reason="DALI has no wheel for this system")
    with Trainer(config(text, {"data.feed": "dali"}), tmp_path) as trainer:
        trainer.train(7)
        trainer.train()
    assert_same_run(trainer, unbroken)


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_a_second_call_goes_on(text, unbroken, tmp_path, kind):
    with Trainer(
        config(text), tmp_path, callbacks=[After(7, lambda _: signal.raise_signal(kind))]
    ) as trainer:
        with pytest.raises(Preempted, match="saved step 7"):
            trainer.train()
        assert saved_steps(tmp_path) == [7]
        trainer.train()
    assert_same_run(trainer, unbroken)


def test_a_signal_after_the_loops_last_look_is_not_swallowed(text, tmp_path):
    class Late(Callback):
        def on_log(self, trainer, row):
            signal.raise_signal(signal.SIGTERM)

    with Trainer(config(text), tmp_path, callbacks=[Late()]) as trainer, pytest.raises(Preempted):
        trainer.train(1)


def test_after_a_forced_interrupt_training_goes_on_from_the_newest_checkpoint(text, unbroken, tmp_path):
    def interrupt(trainer):
        jax.tree.map(lambda array: array.delete(), trainer.state)  # As when it lands inside a step.
        raise KeyboardInterrupt

    with Trainer(
        config(text, {"checkpoint.every": 8}), tmp_path, callbacks=[After(20, interrupt)]
    ) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        trainer.train()
    assert_same_run(trainer, unbroken)


@pytest.mark.parametrize("step", [pytest.param(10, marks=pytest.mark.slow), 20])
def test_running_out_of_memory_in_evaluation_loses_no_step_and_no_row(text, unbroken, tmp_path, step):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.")

    settings = config(text, {"checkpoint.every": 10, "eval.every": 10})
    starve = After(step, lambda trainer: setattr(trainer, "evaluate", exhausted))
    with (
        Trainer(settings, tmp_path, callbacks=[starve]) as trainer,
        pytest.raises(TreadleError, match="memory"),
    ):
        trainer.train()
    assert saved_steps(tmp_path)[-1] == step and "done" not in repr(trainer.metrics)
    for _ in range(2):
        with Trainer(settings, tmp_path) as trainer:
            rows = trainer.train().rows
    assert [row["step"] for row in rows if "eval_loss" in row] == [10, 20]
    assert [each for each in losses(tmp_path) if each != (10, trainer.metrics["eval_loss"][10])] == losses(
        unbroken.path
    )


@pytest.mark.slow
def test_last_weights_that_evaluate_to_nan_displace_no_checkpoint(text, tmp_path):
    def spoil(trainer):
        trainer.state["weights"] = jax.tree.map(lambda array: array * np.nan, trainer.state["weights"])

    settings = config(text, {"checkpoint.every": 10, "checkpoint.keep": 1})
    with Trainer(settings, tmp_path, callbacks=[After(20, spoil)]) as trainer:
        with pytest.raises(Diverged, match="step 10 is intact"):
            trainer.train()
        assert saved_steps(tmp_path) == [10]
        trainer.train()
    assert saved_steps(tmp_path) == [20]


def test_a_cell_run_twice_closes_the_earlier_trainer(text, tmp_path):
    first = Trainer(config(text), tmp_path)
    first.train(2)
    with Trainer(config(text), tmp_path) as second:
        assert second.step == 2
        with pytest.raises(InputError, match="closed"):
            first.train()


def test_a_step_that_is_not_finite_is_skipped_and_logged_between_logs(text, tmp_path, capsys):
    with Trainer(config(text, {"log_every": 10}), tmp_path) as trainer:
        rate = trainer.program.learning_rate
        trainer.program.learning_rate = lambda done: np.nan if done == 3 else rate(done)
        trainer.train(3)
        before = jax.tree.map(np.array, trainer.state)
        trainer.train(1)
        jax.tree.map(np.testing.assert_array_equal, trainer.state, before)
        assert trainer.train()["skipped"] == {1: False, 4: True, 10: False, 20: False}
    assert "Step 4 was not finite" in capsys.readouterr().err


def test_a_run_of_them_diverges_and_leaves_the_last_good_checkpoint(text, tmp_path):
    def spoil(trainer):
        trainer.state["weights"] = jax.tree.map(lambda array: array * np.nan, trainer.state["weights"])

    settings = config(text, {"checkpoint.every": 3, "checkpoint.keep": 1})
    with (
        Trainer(settings, tmp_path, callbacks=[After(7, spoil)]) as trainer,
        pytest.raises(Diverged) as caught,
    ):
        trainer.train()
    assert caught.value.exit_status == 3
    assert "step 12: 5 steps in a row" in str(caught.value)
    with Trainer(settings, tmp_path) as trainer:
        assert trainer.step == 6
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(trainer.state))
