import asyncio
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from treadle.errors import InputError, TreadleError
from treadle.research.runs import checksums
from treadle.research.runs.checkpoints import Checkpoints, read_weights
from treadle.research.runs.config import CheckpointConfig
from treadle.research.runs.index import lasting_steps, saved_steps
from treadle.research.runs.items import ItemWriter


def values(step):
    matrix = np.random.default_rng(step).normal(size=(64, 32)).astype(np.float32)
    return {"weights": {"block.0.w": matrix}, "optimizer": {"mu.block.0.w": -matrix, "count": np.int32(step)}}


def placed(step, devices=4, spec=("x", None)):
    mesh = jax.make_mesh((devices,), ("x",), devices=jax.devices()[:devices])
    return jax.tree.map(
        lambda value: jax.device_put(value, jax.NamedSharding(mesh, jax.P(*spec[: value.ndim]))), values(step)
    )


def like(**layout):
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), placed(0, **layout)
    )


def save(path, *steps, keep=3):
    checkpoints = Checkpoints(path, CheckpointConfig(keep=keep))
    for step in steps:
        checkpoints.save(step, placed(step))
    checkpoints.close()


def assert_restores(path, step, **layout):
    found, state = Checkpoints(path, CheckpointConfig()).restore(like(**layout))
    assert found == step
    jax.tree.map(np.testing.assert_array_equal, state, values(step))
    return state


def arrays_file(path, step, part="weights"):
    return max((path / f"checkpoints/{step}/{part}").rglob("d/*"), key=lambda file: file.stat().st_size)


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    save(path, 9, 10)
    return path


@pytest.fixture
def run(saved, tmp_path):
    """A moved copy of a run with checkpoints 9 and 10."""
    return shutil.copytree(saved, tmp_path / "run [1] é")


def test_a_checkpoint_restores_exactly_onto_another_mesh(run):
    state = assert_restores(run, 10, devices=8, spec=(None, "x"))
    assert state["weights"]["block.0.w"].addressable_shards[0].data.shape == (64, 4)


def test_a_new_run_has_nothing_to_restore(tmp_path):
    assert Checkpoints(tmp_path, CheckpointConfig()).restore(like()) is None


def test_state_may_be_donated_as_soon_as_save_returns_even_under_an_event_loop(tmp_path):
    async def cell():
        checkpoints, state = Checkpoints(tmp_path, CheckpointConfig()), placed(1)
        checkpoints.save(1, state)
        jax.block_until_ready(jax.jit(lambda s: jax.tree.map(lambda a: a * 0, s), donate_argnums=0)(state))
        checkpoints.close()
        assert_restores(tmp_path, 1)

    asyncio.run(cell())


def test_only_the_newest_are_kept_and_a_killed_save_is_swept_up(run):
    (run / "checkpoints/.saving-11-dead/weights").mkdir(parents=True)
    assert_restores(run, 10)
    save(run, 11, keep=2)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["10", "11"]


@pytest.mark.parametrize(
    "harm",
    [
        lambda run: flip(arrays_file(run, 10)),
        lambda run: flip(arrays_file(run, 10, "optimizer")),
        lambda run: os.truncate(arrays_file(run, 10), 100),
        lambda run: arrays_file(run, 10).unlink(),
        lambda run: os.truncate(run / "checkpoints/10/checksums.json", 30),
        lambda run: (run / "checkpoints/10/checksums.json").unlink(),
    ],
    ids=["flipped", "flipped-optimizer", "truncated", "missing", "torn-list", "no-list"],
)
def test_a_damaged_checkpoint_is_set_aside_loudly_and_the_one_before_is_used(run, harm, capsys):
    harm(run)
    assert_restores(run, 9)
    assert "CHECKPOINT 10 IS DAMAGED" in capsys.readouterr().err
    assert saved_steps(run) == [9]
    assert len(list(run.glob("checkpoints/damaged-10-*/weights"))) == 1


def test_an_older_model_never_stands_in_for_a_damaged_one(run):
    flip(arrays_file(run, 10))
    with pytest.raises(InputError, match=r"checkpoints/10 is damaged .* name .*checkpoints/9\.$"):
        read_weights(run, like()["weights"])


def test_with_every_checkpoint_damaged_no_attempt_starts_from_scratch(run):
    for step in (9, 10):
        flip(arrays_file(run, step))
    for _ in range(2):
        with pytest.raises(InputError, match="No intact checkpoint"):
            Checkpoints(run, CheckpointConfig()).restore(like())


def test_a_sound_checkpoint_of_another_shape_is_refused_and_not_set_aside(run):
    other = like() | {"weights": {"block.0.w": jax.ShapeDtypeStruct((32, 32), np.float32)}}
    with pytest.raises(InputError, match="does not fit"):
        Checkpoints(run, CheckpointConfig()).restore(other)
    assert saved_steps(run) == [9, 10]


def test_weights_are_read_without_the_optimizer_and_without_changing_the_run(run):
    shapes = {"block.0.w": jax.ShapeDtypeStruct((64, 32), np.float32)}
    shutil.rmtree(run / "checkpoints/9/optimizer")
    flip(arrays_file(run, 10))
    step, weights = read_weights(run, shapes, step=9)
    assert (step, saved_steps(run)) == (9, [9, 10])
    np.testing.assert_array_equal(weights["block.0.w"], values(9)["weights"]["block.0.w"])
    with pytest.raises(InputError, match="It has 9, 10"):
        read_weights(run, shapes, step=4)


def test_a_reader_moves_on_when_the_writer_removes_its_checkpoint(run, monkeypatch):
    def overtaken(*arguments, **options):
        monkeypatch.undo()
        save(run, 11, keep=1)

    monkeypatch.setattr(checksums, "damage", overtaken)
    assert read_weights(run, like()["weights"])[0] == 11


def test_saves_fall_due_by_step_and_by_the_clock(tmp_path):
    by_step = Checkpoints(tmp_path, CheckpointConfig(every=4, minutes=0))
    assert [step for step in range(1, 10) if by_step.due(step)] == [4, 8]
    timed = Checkpoints(tmp_path, CheckpointConfig(every=0, minutes=0.01))
    assert not timed.due(1)
    time.sleep(0.6)
    assert timed.due(2)
    timed.save(2, placed(2))
    assert not timed.due(3)
    timed.close()


def test_an_interim_checkpoint_comes_when_it_is_cheap_and_displaces_no_other(tmp_path, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("treadle.research.runs.checkpoints.time", SimpleNamespace(monotonic=lambda: now[0]))
    checkpoints = Checkpoints(tmp_path, CheckpointConfig(every=7, minutes=5, keep=2))

    def after(seconds, step, stall=0):
        """The steps on the disk, once `step` has taken so long."""
        now[0] += seconds
        if checkpoints.due(step):
            with monkeypatch.context() as patch:
                start = ItemWriter.start
                patch.setattr(
                    ItemWriter, "start", lambda *given: (start(*given), now.append(now.pop() + stall))
                )
                checkpoints.save(step, placed(step))
            checkpoints.wait()
            assert not checkpoints.due(1)  # The clock starts at the next step.
        return saved_steps(tmp_path)

    assert [after(0, 1), after(59, 2), after(1, 3), after(60, 4)] == [[], [], [3], [4]]
    assert lasting_steps(tmp_path) == []
    assert [after(1, 7), after(60, 8, stall=1)] == [[7], [7, 8]]
    assert [after(198, 9), after(1, 10)] == [[7, 8], [7, 10]]  # A stall of 1 s is cheap once in 200.
    assert [after(40, 11), after(60, 12), after(1, 14)] == [
        [7, 11],
        [7, 11, 12],
        [11, 14],
    ]  # 11 is by `minutes`.
    checkpoints.close()


def test_a_save_that_fails_behind_the_loop_is_raised_at_a_later_step(run, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checksums, "write_json", full)
    checkpoints = Checkpoints(run, CheckpointConfig(keep=1))
    checkpoints.save(11, placed(11))
    with pytest.raises(TreadleError, match=r"Could not save step 11.*No space"):
        for step in range(12, 3000):
            checkpoints.due(step)
            time.sleep(0.01)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["10", "9"]


def fill_the_disk(path):
    save(path, 1)
    for free in (0, 8192, 24576, 49152):
        (path / "ballast").write_bytes(b"")
        (path / "ballast").write_bytes(bytes(shutil.disk_usage(path).free - free))
        with pytest.raises(TreadleError, match=r"Could not save step 2.*No space left"):
            save(path, 2, keep=1)
        assert_restores(path, 1)
    many = {"weights": {f"w{number}": jax.device_put(np.zeros(2**14, np.float32)) for number in range(40)}}
    checkpoints = Checkpoints(path, CheckpointConfig())
    with pytest.raises(TreadleError, match="No space left"):  # Other writes are under way when one fails.
        checkpoints.save(2, many)
        checkpoints.close()
    (path / "ballast").unlink()
    save(path, 2, keep=1)
    assert [entry.name for entry in (path / "checkpoints").iterdir()] == ["2"]


@pytest.mark.slow
def test_a_really_full_disk_is_an_error_that_leaves_the_older_checkpoint_whole(tmp_path):
    mounted = 'mount -t tmpfs -o size=1m none "$1" && exec "$0" "$2" "$1"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mounted,
        sys.executable,
        tmp_path,
        __file__,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


if __name__ == "__main__":
    fill_the_disk(Path(sys.argv[1]))


def test_milestones_are_saved_and_outlast_a_resume_that_forgets_them(tmp_path):
    checkpoints = Checkpoints(tmp_path, CheckpointConfig(every=3, minutes=0, keep=1, keep_every=4))
    due = [step for step in range(1, 7) if checkpoints.due(step)]
    for step in due:
        checkpoints.save(step, placed(step))
    checkpoints.close()
    assert (due, saved_steps(tmp_path)) == ([3, 4, 6], [4, 6])
    save(tmp_path, 7, keep=1)
    assert saved_steps(tmp_path) == [4, 7]


@pytest.mark.parametrize("undo", [lambda saves: saves.remove_from(2), lambda saves: saves.settle(good=False)])
def test_going_back_keeps_the_files_of_a_checkpoint_marked_keep(tmp_path, undo):
    save(tmp_path, 1, 2)
    (tmp_path / "checkpoints/2/KEEP").touch()
    undo(Checkpoints(tmp_path, CheckpointConfig()))
    assert saved_steps(tmp_path) == [1]
    save(tmp_path, 2, 3, keep=1)
    (kept,) = tmp_path.glob("checkpoints/kept-2-*")
    kept.rename(tmp_path / "checkpoints/2")
    weights = read_weights(tmp_path, like()["weights"], 2)[1]
    jax.tree.map(np.testing.assert_array_equal, weights, values(2)["weights"])
