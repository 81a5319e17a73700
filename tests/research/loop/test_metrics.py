import json
import shutil
import time

import numpy as np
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


def write_rows(run, rows):
    run.mkdir(parents=True)
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return treadle.Metrics(run)


def drawn(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_a_plot_has_the_rate_the_norm_hidden_peaks_and_the_relatives_of_a_run(tmp_path):
    def rows(*losses):
        return [
            {"step": 10 * at, "loss": each, "lr": at, "grad_norm": 2 * at}
            for at, each in enumerate(losses, 1)
        ]

    peaked = rows(5, 4, 3)
    peaked[1] |= {"loss_max": 11, "loss_max_step": 14}
    peaked[2] |= {"loss_max": 4.1, "loss_max_step": 21}
    trunk, far = write_rows(tmp_path / "trunk", peaked), tmp_path / "far/away"
    for path in (far, tmp_path / "near"):
        branch = write_rows(path, rows(5, 4, 2))
        record = {"format": 2, "trunk": str(trunk.run), "step": 20, "config": {}}
        (path / "branch.json").write_text(json.dumps(record))
    losses, norms, rates = trunk.plot(branches=[far]).axes
    assert drawn(losses)["branch: near"] == drawn(losses)["branch: away"] == [[20, 4], [30, 2]]
    assert losses.collections[0].get_offsets().tolist() == [[14, 11]]
    assert [list(each.lines[0].get_ydata()) for each in (norms, rates)] == [[2, 4, 6], [1, 2, 3]]
    assert drawn(branch.plot().axes[0])["trunk: trunk"] == [[20, 4], [30, 3]]
    with pytest.raises(treadle.InputError, match="not a branch"):
        branch.plot(branches=[far])
    shutil.rmtree(trunk.run)
    write_rows(trunk.run, rows(9, 9, 9))
    assert list(drawn(branch.plot().axes[0])) == ["loss", "branch or change"]


def test_a_map_has_each_layer_by_step_with_gaps_for_what_is_missing(tmp_path):
    rows = [
        {"step": 5, "grad_norm/layers.0": 1, "grad_norm/layers.10": None},
        {"step": 9, "grad_norm/layers.2": 50},
    ]
    grid = write_rows(tmp_path / "run", rows).plot_layers().axes[0].collections[0].get_array()
    assert grid.shape == (11, 2) and (grid[0, 0], grid[2, 1], np.ma.count(grid)) == (1, 50, 2)
    with pytest.raises(treadle.InputError, match="diagnostics_every"):
        write_rows(tmp_path / "plain", [{"step": 1}]).plot_layers()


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
