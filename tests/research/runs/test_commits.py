"""Checkpoints in a bucket, on a real server."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jobs import results, run_ranks
from proxy import Proxy
from seaweed import endpoint

from treadle.errors import InputError, Lost, TreadleError
from treadle.research.runs import lock
from treadle.research.runs.checkpoints import Checkpoints, read_base, read_weights
from treadle.research.runs.config import CheckpointConfig
from treadle.research.runs.index import index_of, saved_steps
from treadle.storage import copy_tree, locate
from treadle.storage.lease import Lease

pytestmark = pytest.mark.slow
LIKE = {part: {"w": jax.ShapeDtypeStruct((64, 32), np.float32)} for part in ("weights", "optimizer")}


def state(step):
    matrix = np.random.default_rng(step).normal(size=(64, 32)).astype(np.float32)
    return {"weights": {"w": jax.device_put(matrix)}, "optimizer": {"w": jax.device_put(-matrix)}}


@contextlib.contextmanager
def job(run, **options):
    with contextlib.ExitStack() as held:
        held.callback(lock.take(run).release)
        yield held.enter_context(contextlib.closing(Checkpoints(run, CheckpointConfig(**options))))


def save(run, *steps, **options):
    with job(run, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state(step))


def assert_restores(run, step):
    with job(run) as checkpoints:
        found = checkpoints.restore(LIKE)
    jax.tree.map(np.testing.assert_array_equal, found, (step, state(step)))


def folders(run):
    return sorted({file.relative_to(run).parts[1] for file in (run / "checkpoints").files()})


@pytest.fixture
def proxy(bucket):
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy, endpoint(proxy.url, TREADLE_STORE_PATIENCE="20"):
        yield proxy


@pytest.fixture
def run(bucket, proxy):
    return locate(bucket) / "run [1] é+"


def test_old_ones_go_but_for_milestones_and_the_base(run):
    with job(run, keep=1, keep_every=2) as checkpoints:
        checkpoints.save_base(state(7)["weights"])
    with job(run, keep=1, keep_every=2) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save_base(state(step)["weights"])
            checkpoints.save(step, state(step), peaks={"loss_max": step})
        checkpoints.wait()
        assert checkpoints.peaks(3) == {"loss_max": 3}
    save(run, 4, keep=1)
    assert (saved_steps(run), folders(run)) == ([2, 4], ["2", "4", "base"])
    np.testing.assert_array_equal(read_base(run, LIKE["weights"])["w"], state(1)["weights"]["w"])


def test_a_kept_checkpoint_from_a_backup_is_not_swept_up(run, tmp_path, capsys):
    save(run, 1)
    copy_tree(run / "checkpoints/1", tmp_path / "backup")
    save(run, 2, keep=1)
    copy_tree(tmp_path / "backup", run / "checkpoints/1")
    (run / "checkpoints/1/KEEP").touch()
    save(run, 3, keep=1)
    assert list((run / "checkpoints/1").glob("*/checksums.json"))
    assert "commits.json does not name it" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("beside_its_files", [False, True])
def test_going_back_keeps_the_files_of_a_checkpoint_marked_keep(run, beside_its_files):
    with job(run, keep=2) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state(step))
        checkpoints.wait()
        kept = index_of(run).path(2)
        before = {file: file.read_bytes() for file in kept.files()}
        ((kept if beside_its_files else kept.parent) / "KEEP").touch()
        checkpoints.remove_from(2)
        assert saved_steps(run) == [1]
        checkpoints.save(2, state(9))
    save(run, 3, keep=1)
    assert saved_steps(run) == [3]
    assert {file: file.read_bytes() for file in before} == before


def test_a_save_returns_before_its_upload_and_does_not_exist_until_its_commit(run, proxy):
    reached, go_on = threading.Event(), threading.Event()

    def hold_back(request):
        if request.method == "PUT" and request.path.endswith("commits.json"):
            reached.set()
            go_on.wait(60)

    with job(run) as checkpoints:
        proxy.rule = hold_back
        checkpoints.save(1, state(1))
        assert reached.wait(60)
        assert (folders(run), saved_steps(run)) == (["1"], [])
        go_on.set()
    assert saved_steps(run) == [1]


def test_a_failed_save_leaves_the_older_one_and_the_next_job_sweeps_it_up(run, proxy):
    save(run, 1)
    proxy.rule = lambda request: (
        "expired" if "/optimizer/" in request.path and "/2/" in request.path else None
    )
    with pytest.raises(TreadleError, match=r"Could not save step 2.*expired"):
        save(run, 2, keep=1)
    assert folders(run) == ["1", "2"]
    proxy.rule = lambda request: None
    assert_restores(run, 1)
    assert folders(run) == ["1"]


def test_a_flipped_bit_sets_a_checkpoint_aside_but_a_refusal_does_not(run, proxy, capsys):
    save(run, 1, 2)
    proxy.rule = lambda request: "denied" if request.path.endswith(".bin") else None
    with pytest.raises(InputError, match="access is denied"):
        assert_restores(run, 2)
    proxy.rule = lambda request: None
    (file,) = index_of(run).path(2).glob("optimizer/*.bin")
    file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
    proxy.requests.clear()
    assert read_weights(run, LIKE["weights"])[0] == 2
    assert proxy.bytes < 1.5 * 64 * 32 * 4 and {each.method for each in proxy.requests} <= {"GET", "HEAD"}
    assert_restores(run, 1)
    assert "CHECKPOINT 2 IS DAMAGED" in capsys.readouterr().err and saved_steps(run) == [1]
    save(run, 2)
    assert_restores(run, 2)
    assert file.exists()


@pytest.mark.parametrize(
    "method, where", [("PUT", ".bin"), ("HEAD", "commits.json"), ("PUT", "commits.json"), ("DELETE", "")]
)
def test_a_holder_that_wakes_after_its_lease_commits_and_removes_nothing(
    run, proxy, monkeypatch, method, where
):
    stalled, awake = threading.Event(), threading.Event()

    def hold_back(request):
        if request.method == method and request.path.endswith(where) and not stalled.is_set():
            stalled.set()
            awake.wait(60)

    def stale():
        with job(run, keep=1) as checkpoints:
            checkpoints.save(1, state(1))
            checkpoints.wait()
            proxy.rule = hold_back
            checkpoints.save(2, state(98))
            checkpoints.save(3, state(97))

    # Each job has a table of claims of its own, as a process would, and neither renews its lease.
    monkeypatch.setenv("TREADLE_LEASE_SECONDS", "0.2")
    monkeypatch.setattr(Lease, "_pulse", lambda self: None)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(stale)
        assert stalled.wait(60)
        with monkeypatch.context() as other:
            other.setattr(lock, "_held", {})
            with job(run) as checkpoints:
                checkpoints.remove_from(2)
                for step in (1, 2):
                    checkpoints.save(step, state(step))
        awake.set()
        assert isinstance(first.exception(), Lost)
    assert saved_steps(run) == [1, 2]
    assert_restores(run, 2)
    np.testing.assert_array_equal(read_weights(run, LIKE["weights"], 1)[1]["w"], state(1)["weights"]["w"])


def test_a_run_may_be_copied_to_a_bucket_and_back_and_goes_on_each_time(run, tmp_path):
    (first := tmp_path / "first").mkdir()
    save(first, 1, 2)
    copy_tree(first, run)
    assert_restores(run, 2)
    save(run, 3, keep=2)
    assert folders(run) == ["2", "3"]
    copy_tree(run, again := tmp_path / "again")
    assert_restores(again, 3)
    save(again, 4, keep=2)
    copy_tree(again, last := run.with_name("last"))
    assert saved_steps(last) == [3, 4]
    assert_restores(last, 4)


def test_without_the_list_of_commits_nothing_is_swept_away(run):
    save(run, 1)
    (run / "commits.json").unlink()
    with pytest.raises(InputError, match=r"has lost its commits\.json"):
        assert_restores(run, 1)
    assert folders(run) == ["1"]


def test_two_ranks_restore_each_its_half_of_either_layout(run, tmp_path):
    save(tmp_path, 1)
    (tmp_path / "config.json").write_text('{"format": 2}')
    copy_tree(tmp_path, run)
    code = f"""
        import jax, numpy as np
        from treadle.research.runs.checkpoints import Checkpoints, read_state
        from treadle.research.runs.config import CheckpointConfig
        from treadle.research.runs.folder import RunFolder
        start(ClusterConfig())
        def like(*axes):
            place = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P(*axes))
            leaf = jax.ShapeDtypeStruct((64, 32), np.float32, sharding=place)
            return dict(weights=dict(w=leaf), optimizer=dict(w=leaf))
        (folder := RunFolder("{run}")).claim()
        checkpoints = Checkpoints(folder.path, CheckpointConfig())
        checkpoints.save(2, checkpoints.restore(like("x"))[1])
        checkpoints.close()
        step, state = read_state(folder.path, like(None, "x"), [1, 2])
        folder.release()
        print("RESULT", [step, np.asarray(state["weights"]["w"].addressable_data(0)).tolist()])
    """
    halves = np.split(np.asarray(state(1)["weights"]["w"]), 2, axis=1)
    assert results(run_ranks(code)) == [str([2, half.tolist()]) for half in halves]
