import os
import shutil
import signal

import jax
import pytest
from ablations import small_config

import treadle
from treadle.experiments.ablation.folder import SweepFolder
from treadle.research.training import placement

RATES = [1e-2, 2e-2, 1e-6]


class Starts(treadle.Callback):
    """Lists the trials that train, and does `act` after each step."""

    def __init__(self, act=lambda trainer: None):
        self.seen, self.on_step = [], act

    def on_start(self, trainer):
        self.seen.append((trainer.config.optim.lr, trainer.config.seed, trainer.step))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """3 learning rates × 3 seeds, and the names of the functions that JAX compiled for them."""
    folder, compiled = tmp_path_factory.mktemp("sweep"), []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    placement._executables.clear()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        config = small_config(folder)
        return config, treadle.sweep(config, {"optim.lr": RATES}, seeds=3, out=folder / "lr"), compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def copy(swept, tmp_path):
    return shutil.copytree(swept[1][0].path.parents[1], tmp_path / "lr")


@pytest.mark.slow
def test_three_rates_by_three_seeds_compile_their_step_once(swept):
    _, trials, compiled = swept
    assert [trial.status for trial in trials] == ["done"] * 9
    assert sum("step" in name for name in compiled) == 1


@pytest.mark.slow
def test_a_trial_has_the_losses_of_the_same_run_alone(swept, tmp_path):
    config, trials, _ = swept
    with treadle.Trainer(config.override({"optim.lr": 2e-2, "seed": 2}), tmp_path) as trainer:
        alone = trainer.train()
    assert (trials[5].metrics["loss"], trials[5].metrics["eval_loss"]) == (alone["loss"], alone["eval_loss"])
    assert len({trial.metrics["eval_loss"][12] for trial in trials}) == 9


@pytest.mark.slow
def test_variants_share_their_first_weights_and_batch(swept):
    norms = [trial.metrics["grad_norm"][1] for trial in swept[1]]
    assert norms[:3] == norms[3:6] == norms[6:]
    assert len(set(norms)) == 3


@pytest.mark.slow
def test_a_crippled_learning_rate_is_worse(swept, copy):
    for runs in (swept[1], copy):
        result = treadle.compare(runs)
        assert (result.baseline, result["optim.lr=1e-06"].verdict) == ("optim.lr=0.01", "worse")
        assert result.warnings == []


@pytest.mark.slow
def test_only_new_values_new_seeds_and_deleted_runs_are_trained(swept, copy):
    starts = Starts()
    shutil.rmtree(copy / "optim.lr=0.02/seed-0")
    treadle.sweep(swept[0], {"optim.lr": ["2e-2", 3e-2]}, seeds=1, out=copy, callbacks=[starts])
    treadle.sweep(swept[0], {"optim.lr": [1e-6]}, seeds=4, out=copy, callbacks=[starts])
    assert starts.seen == [(2e-2, 0, 0), (3e-2, 0, 0), (1e-6, 3, 0)]
    assert [len(each.values) for each in treadle.compare(copy).variants] == [3, 3, 4, 1]


@pytest.mark.slow
def test_variants_keep_their_runs_under_new_names(swept, copy):
    starts = Starts()
    treadle.sweep(swept[0], {"optim.lr": RATES[::-1], "clip_norm": [1]}, out=copy, callbacks=[starts])
    assert starts.seen == []
    assert treadle.compare(copy).baseline == "optim.lr=1e-06 clip_norm=1.0"


@pytest.mark.slow
def test_a_name_that_holds_another_experiment_is_refused(swept, copy, tmp_path):
    (tmp_path / "other.txt").write_text("Some other text. " * 99)
    for changes, message in (
        ({"steps": 13}, "steps: 12 → 13"),
        ({"data.train": tmp_path / "other.txt"}, "data.train"),
    ):
        with pytest.raises(treadle.InputError, match=message):
            treadle.sweep(swept[0].override(changes), {"optim.lr": [5e-2, *RATES]}, out=copy)
    assert len(SweepFolder(copy).trials()) == 9


@pytest.mark.parametrize(
    "changes",
    [
        {"optim.rl": 1},
        {"mesh.fsdp": 3},
        {"data.validation": "absent.txt"},
        {"model.attention": "cudnn"},
        {"init_from": "absent"},
    ],
    ids=str,
)
def test_a_bad_variant_stops_the_sweep_before_its_first_trial(tmp_path, changes):
    with pytest.raises(treadle.InputError, match="In variant last"):
        treadle.sweep(small_config(tmp_path), variants={"last": changes}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_things_is_left_alone(tmp_path):
    with pytest.raises(treadle.InputError, match="not a sweep"):
        treadle.sweep(small_config(tmp_path), out=tmp_path)


@pytest.mark.slow
def test_failures_are_recorded_and_run_again_only_when_asked(swept, tmp_path):
    def run(act, **options):
        starts, grid = Starts(act), {"optim.lr": [1e30, 0.03]}
        trials = treadle.sweep(swept[0], grid, seeds=1, out=tmp_path, callbacks=[starts], **options)
        return trials, [trial.status for trial in trials], len(starts.seen)

    trials, *outcome = run(lambda trainer: 1 / (trainer.config.optim.lr - 0.03))
    assert outcome == [["diverged", "crashed"], 2]
    assert "ZeroDivisionError" in trials[1].error
    assert [each.verdict for each in treadle.compare(tmp_path).variants] == ["failed", "failed"]
    assert run(id)[1:] == (["diverged", "crashed"], 0)
    assert run(id, retry=True)[1:] == (["diverged", "done"], 2)


@pytest.mark.slow
def test_a_signal_stops_the_sweep_and_repeating_it_goes_on(swept, tmp_path):
    config, whole, _ = swept
    preempt = Starts(lambda trainer: trainer.step == 5 and os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(treadle.Preempted):
        treadle.sweep(config, seeds=2, out=tmp_path, callbacks=[preempt])
    starts = Starts()
    trials = treadle.sweep(config, seeds=1, out=tmp_path, callbacks=[starts])
    assert (preempt.seen, starts.seen) == ([(1e-2, 0, 0)], [(1e-2, 0, 5)])
    assert trials[0].metrics["eval_loss"] == whole[0].metrics["eval_loss"]


@pytest.mark.slow
def test_a_trial_that_another_worker_holds_is_left_to_it(swept, copy):
    trial, starts = SweepFolder(copy).trials()[4], Starts()
    shutil.rmtree(trial.path)
    lock = trial.claim()
    treadle.sweep(swept[0], {"optim.lr": RATES}, out=copy, callbacks=[starts])
    lock.release()
    assert (starts.seen, trial.status) == ([], "waiting")


def test_any_name_gets_a_folder_of_its_own_inside_the_sweep(tmp_path):
    names = ["../up", "/root", "a", "A", "a/b", "a_b", ".", "sweep.json", "-x", "世" * 300, "\n\0"]
    SweepFolder(tmp_path).register(dict.fromkeys(names, treadle.Config()), {name: {} for name in names}, [0])
    trials = SweepFolder(tmp_path).trials()
    for trial in trials:
        trial.path.mkdir(parents=True)
    assert [trial.variant for trial in trials] == names
    assert {trial.path.resolve().parents[1] for trial in trials} == {tmp_path}
    assert len({str(trial.path).lower() for trial in trials}) == len(names)
