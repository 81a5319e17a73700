import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle.parallel.cluster.signals import StopRequest


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_at_the_next_step_and_its_handler_is_put_back(kind):
    before = signal.getsignal(kind)
    with StopRequest() as stop:
        assert not stop.reached(1)
        signal.raise_signal(kind)
        assert stop.reached(2)
    assert stop.signal == kind
    assert signal.getsignal(kind) is before


def test_a_second_ctrl_c_gives_up_but_a_second_sigterm_does_not():
    with StopRequest():
        for kind in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(kind)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_training_may_run_outside_the_main_thread():
    def train():
        with StopRequest() as stop:
            return stop.reached(1)

    assert ThreadPoolExecutor().submit(train).result() is False
