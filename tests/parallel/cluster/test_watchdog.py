import time

from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.cluster.watchdog import Watchdog


def test_a_long_compile_is_no_hang_and_a_stall_shows_its_stack(capsys):
    with Watchdog(ClusterConfig(hang_timeout=1)) as watchdog:
        with watchdog.patient("compiling"):
            time.sleep(2)
        assert capsys.readouterr().err == ""
        said, deadline = "", time.monotonic() + 30
        while "No progress for 1 s" not in said and time.monotonic() < deadline:
            time.sleep(0.1)
            said += capsys.readouterr().err
    assert "No progress for 1 s" in said
    assert "in test_a_long_compile_is_no_hang" in said
