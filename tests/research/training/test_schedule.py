import math

import optax
import pytest

from treadle import ScheduleConfig


@pytest.mark.parametrize(
    ("kind", "after_warmup"),
    [
        ("linear", optax.linear_schedule(1, 0, 16)),
        ("cosine", optax.cosine_decay_schedule(1, 16)),
        ("constant", optax.constant_schedule(1)),
        ("sqrt", lambda since: 1 - math.sqrt(since / 16)),
        ("inverse_sqrt", lambda since: 2 / math.sqrt(since + 5)),
    ],
)
def test_each_kind_warms_up_and_then_follows_its_curve(kind, after_warmup):
    found = [ScheduleConfig(kind, warmup_steps=4).factor(done, 20) for done in range(20)]
    expected = [0.25, 0.5, 0.75, 1, *(float(after_warmup(since)) for since in range(16))]
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_constant_rate_with_decay_steps_is_wsd():
    constant, wsd = (ScheduleConfig(kind, decay_steps=5, final=0.1) for kind in ("constant", "wsd"))
    assert [constant.factor(done, 20) for done in range(20)] == [wsd.factor(done, 20) for done in range(20)]
