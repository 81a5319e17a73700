import time

import pytest
from ablations import written_run

import treadle
from treadle.terminal import console


def test_a_plot_shows_the_losses_or_the_metrics_named(tmp_path):
    metrics = treadle.Metrics(written_run(tmp_path / "a $\\frac$ 世", 2.0))
    training, validation = metrics.plot().axes[0].lines
    assert (training.get_ydata()[-1], list(validation.get_ydata())) == (2.5, [2.0])
    assert metrics.plot("seconds")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(treadle.InputError, match="Did you mean seconds"):
        metrics.plot("second")


@pytest.mark.slow
def test_a_frame_joins_a_steps_training_and_validation_rows(tmp_path):
    frame = treadle.Metrics(written_run(tmp_path / "run", 2.0)).to_pandas()
    assert list(frame.index) == list(range(1, 11))
    assert (frame.loc[10, "loss"], frame.loc[10, "eval_loss"], frame["eval_loss"].count()) == (2.5, 2.0, 1)


def test_following_waits_for_the_job_and_ends_with_it(tmp_path, monkeypatch):
    run = tmp_path / "run"
    events = [
        lambda: written_run(run, 2.0),
        lambda: None,
        lambda: (run / "checkpoints/10").mkdir(parents=True),
    ]
    monkeypatch.setattr(time, "sleep", lambda _: events.pop(0)())
    with console.capture() as said:
        treadle.Metrics(run).follow()
    waiting, stalled, done = said.get().splitlines()
    assert waiting.endswith("no run has started here")
    assert stalled.endswith("not running")
    assert done == "run: step 10 of 10, loss 2.5000, done"
