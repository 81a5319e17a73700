import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from proxy import Proxy
from seaweed import endpoint

from treadle.errors import Held, InputError, Lost
from treadle.storage import locate
from treadle.storage.lease import Lease, holder

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(bucket):
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy, endpoint(proxy.url, TREADLE_LEASE_SECONDS="20"):
        yield proxy


@pytest.fixture
def url(bucket, proxy):
    return locate(bucket) / ".lock"


def asleep(url, monkeypatch):
    """A holder whose thread never renews, and whose term is soon over."""
    with monkeypatch.context() as patch:
        patch.setenv("TREADLE_LEASE_SECONDS", "0.2")
        patch.setattr(Lease, "_pulse", lambda self: None)
        return Lease(url)


def test_one_of_many_gets_it_and_the_next_has_it_once_released(url):
    def take(_):
        try:
            return Lease(url, wait=False)
        except Held:
            return None

    for _ in range(3):
        with ThreadPoolExecutor(6) as pool:
            (winner,) = filter(None, pool.map(take, range(6)))
        with pytest.raises(Held, match=f"process {os.getpid()} on "):
            Lease(url, wait=False)
        winner.release()
        winner.release()
        assert holder(url) is None


def test_a_newcomer_that_waits_sees_that_the_holder_lives(url):
    with Lease(url) as first:
        with pytest.raises(Held, match="Another job is writing s3://"):
            Lease(url)
        first.confirm()


def test_a_holder_that_slept_through_its_term_goes_on_unless_another_took_over(url, monkeypatch):
    first = asleep(url, monkeypatch)
    time.sleep(0.2)
    first.check()
    with pytest.raises(Held):
        Lease(url, wait=False)
    time.sleep(0.2)
    with Lease(url, wait=False) as second:
        with pytest.raises(Lost):
            first.check()
        with pytest.raises(Lost):
            first.write(url.with_name("file"), b"late")
        first.release()
        second.confirm()
        assert holder(url) and not url.with_name("file").exists()


@pytest.mark.parametrize("existed", [False, True])
def test_a_write_that_was_on_its_way_when_the_lease_was_lost_changes_nothing(
    url, proxy, monkeypatch, existed
):
    first, file = asleep(url, monkeypatch), url.with_name("f")
    stalled, awake = threading.Event(), threading.Event()
    if existed:
        first.write(file, b"early")

    def hold_back(request):
        if request.method == "PUT" and request.path.endswith("/f") and not stalled.is_set():
            stalled.set()
            awake.wait(60)

    proxy.rule = hold_back
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(first.write, file, b"late")
        assert stalled.wait(60)
        with Lease(url) as second:
            second.write(file, b"new")
            awake.set()
            assert isinstance(late.exception(), Lost)
    assert file.read_bytes() == b"new"


def test_lost_replies_do_not_lose_the_lease(url, proxy):
    answers = iter(["lost", None] * 100)
    proxy.rule = lambda request: next(answers) if request.method == "PUT" else None
    with Lease(url) as lease:
        lease.write(url.with_name("file"), b"content")
    assert holder(url) is None and url.with_name("file").read_bytes() == b"content"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whose process ids are ours")
def test_a_dead_process_of_this_system_is_not_waited_for_but_one_of_another_is(url):
    Lease(url).release()
    with subprocess.Popen(["true"]) as dead:
        record = json.loads(url.read_bytes()) | {"released": False, "pid": dead.pid}
    url.write_bytes(json.dumps(record | {"system": "another"}).encode())
    with pytest.raises(Held):
        Lease(url, wait=False)
    url.write_bytes(json.dumps(record).encode())
    Lease(url, wait=False).release()


def test_a_store_that_ignores_conditions_is_refused(url, proxy):
    proxy.ignore_conditions = True
    with pytest.raises(InputError, match="ignores conditional writes"):
        Lease(url)
    assert holder(url) is None
