import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle.errors import InputError
from treadle.parallel.cluster.environment import Launch
from treadle.parallel.cluster.rollcall import roll_call
from treadle.parallel.cluster.tls import Credentials

OURS, THEIRS = "a" * 64, "b" * 64


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def call(port, places, seconds=30, key=OURS):
    """What each (rank, size) gets from the roll call: an address, or an error."""
    with ThreadPoolExecutor(len(places)) as pool:
        jobs = [Launch(*place, coordinator=f"127.0.0.1:{port}") for place in places]
        futures = [pool.submit(roll_call, job, seconds, key and Credentials(key)) for job in jobs]
    return [future.exception() or future.result() for future in futures]


def test_every_rank_present_is_told_which_ranks_never_joined(port):
    for error in call(port, [(0, 4), (2, 4)], seconds=2):
        assert "ranks 1, 3 had not joined" in str(error)


def test_a_rank_without_a_coordinator_names_rank_0(port):
    assert "rank 0 had not answered" in str(call(port, [(1, 2)], seconds=0.3)[0])


@pytest.mark.parametrize(
    ("places", "words"), [([(0, 3), (1, 3), (1, 3)], "claim to be rank 1"), ([(0, 2), (1, 3)], "counts 3")]
)
def test_ranks_that_contradict_each_other_are_bad_input(port, places, words):
    for error in call(port, places):
        assert isinstance(error, InputError)
        assert words in str(error)


def test_a_port_that_another_job_holds_is_refused(port):
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        assert "free port" in str(call(port, [(0, 2)])[0])


def test_a_health_check_on_the_port_is_not_taken_for_a_rank(port):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(call, port, [(0, 2)])
        for _ in range(300):
            with socket.socket() as stray:
                if stray.connect_ex(("127.0.0.1", port)) == 0:
                    stray.sendall(b"GET / HTTP/1.0\r\n\r\n")
                    break
            time.sleep(0.05)
        assert call(port, [(1, 2)]) + first.result() == ["127.0.0.1"] * 2


def test_ranks_that_have_no_key_find_each_other(port):
    assert call(port, [(0, 2), (1, 2)], key=None) == ["127.0.0.1"] * 2


@pytest.mark.parametrize("key", [None, THEIRS], ids=["no key", "another key"])
def test_a_rank_of_another_job_neither_joins_nor_ends_this_one(port, key):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(call, port, [(0, 2)])
        assert "had not answered" in str(call(port, [(1, 3)], seconds=0.5, key=key)[0])
        assert call(port, [(1, 2)]) + first.result() == ["127.0.0.1"] * 2


def test_silent_connections_do_not_keep_a_rank_out(port):
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as silent:
        first, opened = pool.submit(call, port, [(0, 2)]), 0
        while opened < 8 and not first.done():
            opened += silent.enter_context(socket.socket()).connect_ex(("127.0.0.1", port)) == 0
            time.sleep(0.02)
        assert call(port, [(1, 2)]) + first.result() == ["127.0.0.1"] * 2


def test_a_key_that_could_be_guessed_is_refused():
    with pytest.raises(InputError, match="TREADLE_JOB_KEY"):
        Credentials("secret")
