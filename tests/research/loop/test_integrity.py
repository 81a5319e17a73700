"""A device that holds or computes wrong bits is named, and costs the run no loss."""

import random
import socket
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from bigram import Bigram, Table
from faults import flip_a_bit, flipped
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jobs import results, run_ranks

import treadle
from treadle.errors import Corrupted, InputError
from treadle.parallel.replicas import checksum, mismatches
from treadle.research.runs.index import saved_steps

SMALL = {"model": Bigram(), "steps": 6, "checkpoint.every": 2, "data.holdout": 0}


@pytest.fixture
def text(tmp_path):
    return runs.write_text(tmp_path / "text.txt")


class At(treadle.Callback):
    """Acts on the trainer after one step, once."""

    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step(self, trainer):
        if trainer.step == self.step:
            self.step = None
            self.act(trainer)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_every_flip_of_one_bit_changes_the_checksum(dtype):
    x = np.random.default_rng(0).normal(size=(3, 5)).astype(dtype)
    bits = np.unpackbits(x.view(np.uint8))
    changed = np.packbits(bits ^ np.eye(len(bits), dtype=np.uint8), axis=1).view(dtype).reshape(-1, *x.shape)
    *sums, own = jax.jit(jax.vmap(checksum))(np.concatenate([changed, x[None]])).tolist()
    assert own not in sums


def test_a_flipped_bit_is_placed_in_50_trials_of_50_and_no_intact_copy_is_blamed():
    mesh, chance = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "fsdp")), random.Random(0)
    values = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
    layouts = {"whole": (), "by rows": ("fsdp",), "by columns": (None, "fsdp"), "in pairs": ("data",)}
    arrays = {
        name: jax.device_put(values, NamedSharding(mesh, PartitionSpec(*x))) for name, x in layouts.items()
    }
    assert not mismatches(arrays, mesh.axis_names, {})
    for _ in range(50):
        name, device = chance.choice(list(arrays)), chance.choice(jax.devices())
        (found,) = mismatches(arrays | {name: flipped(arrays[name], device, chance)}, mesh.axis_names, {})
        pair = next(tuple(row) for row in mesh.devices if device in row)
        assert (found.name, found.devices) == (name, pair if name == "in pairs" else (device,))
        assert found.outvoted == (name != "in pairs")


@pytest.mark.parametrize("trials", [1, pytest.param(50, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_a_corrupted_state_is_never_saved_and_the_run_goes_back(text, tmp_path, trials):
    config, chance = runs.config(text, SMALL), random.Random(0)
    expected = runs.trained(treadle.Trainer(config, tmp_path / "unbroken"))
    for trial in range(trials):
        number, out = chance.randrange(8), tmp_path / str(trial)
        fault = At(4, lambda trainer, at=number: flip_a_bit(trainer.state, jax.devices()[at], chance))
        trainer = treadle.Trainer(config, out, callbacks=[fault])
        place = f"outvote device {number} of rank 0 on {socket.gethostname()}. .*checkpoint of step 2"
        with pytest.raises(Corrupted, match=place) as caught:
            trainer.train()
        assert caught.value.hosts == [socket.gethostname()]
        trainer.attempt.checkpoints.wait()
        assert saved_steps(out) == [2]
        jax.tree.map(np.testing.assert_array_equal, runs.trained(trainer), expected)
        assert runs.losses(out) == runs.losses(tmp_path / "unbroken")


@pytest.mark.parametrize("changes", [{"max_skips": 1}, {"rewind.times": 1}], ids=str)
@pytest.mark.slow
def test_a_fault_is_not_taken_for_a_divergence_or_a_spike(text, tmp_path, changes):
    def spoil(trainer):
        x = trainer.state["weights"]["out.bias"]
        shards = [shard.data * (np.nan if shard.device.id == 3 else 1) for shard in x.addressable_shards]
        trainer.state["weights"]["out.bias"] = jax.make_array_from_single_device_arrays(
            x.shape, x.sharding, shards
        )

    config = runs.config(text, SMALL | {"checkpoint.every": 0} | changes)
    with (
        treadle.Trainer(config, tmp_path / "run", callbacks=[At(2, spoil)]) as trainer,
        pytest.raises(Corrupted, match=r"weights/out\.bias differ\. The others outvote device 3 "),
    ):
        trainer.train()


class FaultyTable(Table):
    """One device's products are off in their last digits."""

    def __call__(self, tokens, context):
        logits, axes = super().__call__(tokens, context), jax.sharding.get_abstract_mesh().axis_names

        def error():
            return 1 + 1e-6 * (jax.lax.axis_index(axes) == 5)

        return logits * jax.shard_map(error, in_specs=(), out_specs=PartitionSpec(), check_vma=False)()


@dataclass(frozen=True)
class Faulty(Bigram):
    def build(self, rngs):
        return FaultyTable(self.vocab_size, rngs)


@pytest.mark.slow
def test_a_replay_names_a_device_that_computes_wrongly_though_all_copies_agree(text, tmp_path):
    runs.trained(treadle.Trainer(runs.config(text, SMALL | {"model": Faulty()}), tmp_path / "unnoticed"))
    replaying = SMALL | {"cluster.replay_every": 1}
    with (
        treadle.Trainer(runs.config(text, replaying | {"model": Faulty()}), tmp_path / "faulty") as trainer,
        pytest.raises(Corrupted, match=r"replay of step 1, replicas disagree .* outvote device 5 of rank 0"),
    ):
        trainer.train()
    assert saved_steps(tmp_path / "faulty") == []

    for name, changes in (("replayed", replaying), ("plain", SMALL)):
        runs.trained(treadle.Trainer(runs.config(text, changes), tmp_path / name))
    assert runs.losses(tmp_path / "replayed") == runs.losses(tmp_path / "plain")


@pytest.mark.soak
@pytest.mark.parametrize(
    "changes",
    [
        {"mesh.fsdp": 2, "mesh.tensor": 2, "optim.name": "muon", "data.pack": True, "model.dropout": 0.1},
        {"mesh.stage": 2, "model.layers": 2, "mesh.shard_optimizer": True, "diloco.workers": 2},
        {"mesh.expert": 2, "model.experts": 4, "batch_size": {0: 8, 2: 16}},
    ],
    ids=str,
)
def test_replays_raise_no_false_alarm_on_a_mesh(text, tmp_path, changes):
    config = runs.config(text, {"steps": 4, "cluster.replay_every": 1} | changes)
    runs.trained(treadle.Trainer(config, tmp_path / "run"))
    assert saved_steps(tmp_path / "run") == [4]


def test_a_replay_needs_replicas(text, tmp_path):
    with pytest.raises(InputError, match=r"cluster\.replay_every has replicas check one another"):
        treadle.Trainer(runs.config(text, {"mesh.fsdp": 8, "cluster.replay_every": 5}), tmp_path / "run")


@pytest.mark.soak
def test_two_ranks_that_cannot_be_told_apart_are_both_named(text, tmp_path, request):
    code = f"""
        sys.path.append({str(request.config.rootpath / "tests/support")!r})
        import random, jax, faults, runs, treadle
        from treadle.errors import Corrupted

        class Flip(treadle.Callback):
            def on_step(self, trainer):
                if trainer.step == 3:
                    faults.flip_a_bit(trainer.state, jax.devices()[1], random.Random(0))

        config = runs.config({str(text)!r}, {{"steps": 3, "checkpoint.every": 2, "cluster.replay_every": 1}})
        try:
            with treadle.Trainer(config, "run", callbacks=[Flip()]) as trainer:
                trainer.train()
        except Corrupted as error:
            print("RESULT", error)
    """
    first, second = results(run_ranks(code, cwd=tmp_path))
    host = socket.gethostname()
    assert first == second
    assert f"in device 0 of rank 0 on {host} or device 0 of rank 1 on {host}." in first
    assert saved_steps(tmp_path / "run") == [2]
