"""Two races for a lease on a disk."""

import fcntl
import threading

import pytest

from treadle.errors import Held
from treadle.storage.lease import Lease


def test_a_lease_is_taken_from_a_holder_that_is_still_syncing_its_release(tmp_path):
    (path := tmp_path / "lock").write_text('{"released": true, "seconds": 10, "pid": 1}')
    with path.open("rb") as releasing:
        fcntl.flock(releasing, fcntl.LOCK_EX)
        threading.Timer(0.3, releasing.close).start()
        with Lease(path), pytest.raises(Held):
            Lease(path, wait=False)


def test_the_loser_of_a_race_without_flock_is_told_that_the_lease_is_held(tmp_path, monkeypatch):
    path, sign = tmp_path / "lock", Lease._sign

    def overtaken(lease, **more):
        sign(lease, **more)
        path.write_text('{"token": "another", "seconds": 10, "pid": 1}')

    monkeypatch.setattr(Lease, "_sign", overtaken)
    with pytest.raises(Held):
        Lease(path)
