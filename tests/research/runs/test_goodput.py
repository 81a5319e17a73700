"""A run accounts for all of its wall time."""

import itertools
import time
from types import SimpleNamespace

import pytest
import runs
from bigram import Bigram
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.research.runs import goodput
from treadle.research.runs.goodput import Timesheet, read_goodput

ATTEMPT = st.tuples(st.integers(0, 30), st.integers(0, 3), st.integers(0, 50))
"""Its steps, how many checkpoints further back than the newest it begins, and the seconds before it."""


@given(st.lists(ATTEMPT, min_size=1, max_size=5))
def test_each_step_counts_once_however_attempts_end_and_go_back(tmp_path_factory, attempts):
    """Steps take a second each, a save two, and one comes every ten steps."""
    run, now, saved, taken = tmp_path_factory.mktemp("run"), [0], [0], 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(goodput, "time", SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0]))
        for number, (steps, back, pause) in enumerate(attempts, 1):
            now[0] += pause * (number > 1)
            saved = saved[: max(1, len(saved) - back)]
            step, sheet = saved[-1], Timesheet()
            (folder := run / "attempts" / str(number)).mkdir(parents=True)
            sheet.keep_in(folder, step)
            with sheet.doing("training"):
                for _ in range(steps):
                    step, taken, now[0] = step + 1, taken + 1, now[0] + 1
                    if step % 10 == 0:
                        with sheet.doing("saving"):
                            sheet.mark_saved(step)
                            now[0] += 2
                        saved.append(step)
            sheet.close()
    found = read_goodput(run)
    assert (found.seconds["training"], found.seconds["repeated"]) == (step, taken - step)
    assert found.seconds["stopped"] == sum(pause for *_, pause in attempts[1:])
    assert (found.wall_seconds, found.attempts) == (now[0], len(attempts))


@pytest.mark.slow
def test_a_run_that_crashed_accounts_for_its_whole_time(tmp_path):
    class Crash(treadle.Callback):
        calls = itertools.count(1)

        def on_step(self, trainer):
            if next(self.calls) == 5:
                raise RuntimeError("crash")

    config = runs.config(runs.write_text(tmp_path / "text.txt"), {"model": Bigram(), "checkpoint.every": 3})
    assert read_goodput(tmp_path / "run") is None
    before = time.time()
    with treadle.Trainer(config.override({"steps": 6}), tmp_path / "run", callbacks=[Crash()]) as trainer:
        opened = time.time()
        with pytest.raises(RuntimeError, match="crash"):
            trainer.train()
        trainer.train()
        trained = time.time()
    found = read_goodput(tmp_path / "run")
    assert trained - opened < found.wall_seconds < time.time() - before
    assert found.attempts == 2 and all(found.seconds.values()), found
    status = treadle.status(tmp_path / "run")
    assert status["goodput"]["seconds"] == found.seconds
    assert f"Goodput: {found.share:.0%} of " in repr(status)
