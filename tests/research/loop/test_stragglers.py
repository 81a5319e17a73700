import json
import random

import pytest
from runs import SETTINGS, write_text

from treadle.research.loop.stragglers import BUDGET, Slowdown


def timings(pace, steps=3000, cost=0.1):
    """The steps at which a run whose steps take `pace(step)` seconds times its devices, and why."""
    slowdown, seconds, found = Slowdown(0, 0.0), 0.0, {}
    for step in range(1, steps + 1):
        seconds += pace(step)
        if step % 10 == 0 and (reason := slowdown.reason(step, seconds)):
            found[step] = reason
            slowdown.timed(seconds, cost)
    return found


def test_a_short_run_times_nothing_and_a_steady_one_times_once_despite_jitter_and_stalls():
    assert timings(lambda step: 0.003) == {}
    chance = random.Random(0)
    assert list(timings(lambda step: chance.uniform(0.7, 1.3) + 20 * (step % 170 == 0))) == [10]


def test_steps_that_stay_slower_call_for_one_timing():
    found = timings(lambda step: 1.3 if step > 500 else 1)
    assert found == {10: "The run has begun", 530: "Steps take 30% longer than before"}


def test_timings_keep_to_their_budget_however_the_pace_swings():
    found = timings(lambda step: 1 + step // 50 % 3, steps=30_000, cost=10)
    assert 10 < len(found) <= 3 + BUDGET * 60_000 / 10


def test_a_slowdown_that_must_wait_for_the_budget_is_not_forgotten():
    assert list(timings(lambda step: 1 + (step > 100) + (step > 200), cost=10)) == [10, 130, 820]


SCRIPT = """
import json, sys, time
import jax, treadle
from bigram import Bigram
from treadle.research.loop import stragglers

stragglers.FIRST_AFTER = stragglers.SECONDS = 0
stragglers.BUDGET = 1e9
matmul_seconds, is_slow = stragglers.matmul_seconds, False
stragglers.matmul_seconds = lambda *matmul: matmul_seconds(*matmul) * (1000 if is_slow else 1)

class Throttle(treadle.Callback):
    def on_step(self, trainer):
        global is_slow
        if is_slow := trainer.step > 70 and jax.process_index() == 1:
            time.sleep(0.4)

config = treadle.recipe("tiny").override(json.loads(sys.argv[1]) | {"model": Bigram()})
with treadle.Trainer(config, "run", callbacks=[Throttle()]) as trainer:
    trainer.train()
"""


@pytest.mark.soak
def test_a_device_that_slows_down_in_a_job_is_named(cli, tmp_path):
    import bigram

    (tmp_path / "bigram.py").write_text(bigram.__loader__.get_source("bigram"))
    (tmp_path / "script.py").write_text(SCRIPT)
    settings = {key: value for key, value in SETTINGS.items() if not key.startswith("model.")}
    settings |= {"data.train": str(write_text(tmp_path / "text.txt")), "steps": 110, "log_every": 5}
    done = cli(
        "launch", "--processes=2", "--devices=1", "--", "script.py", json.dumps(settings), cwd=tmp_path
    )
    first, *_, last = json.loads((tmp_path / "run/attempts/1/speeds.json").read_text())["timings"]
    assert (first["step"], first["slow"], len(first["device_tflops"]), len(first["links"])) == (10, [], 2, 1)
    assert [line.partition(" (")[0] for line in last["slow"]] == ["The device cpu:0 of rank 1"]
    assert last["slow"][0] in done.stderr
