import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import small
from flax import nnx
from soaks import in_ci

import treadle
from treadle.research.model.context import context_for

ONE_LAYER = {"model.layers": 1}


def on_mesh(program, **options):
    return jax.device_put(small.batch(program.config, **options), program.batch_sharding)


@pytest.mark.slow
def test_the_gradient_equals_a_plain_shard_map_with_an_explicit_psum():
    program = small.program(ONE_LAYER | {"mesh": {"data": 2, "fsdp": 2}, "microbatches": 2})
    weights = program.initialize()["weights"]
    loss, found = program.gradients(weights, on_mesh(program, masked=True))

    network = small.program(ONE_LAYER).network

    def summed(weights, rows):
        logits = network(weights, rows["inputs"], context_for(rows["inputs"], network.compute)).logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows["targets"])
        return (losses * rows["weights"]).sum()

    def by_hand(weights, rows):
        count = jax.lax.psum(rows["weights"].astype(float).sum(), "devices")
        return jax.tree.map(
            lambda x: jax.lax.psum(x, "devices") / count, jax.value_and_grad(summed)(weights, rows)
        )

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("devices",))
    step = jax.shard_map(
        by_hand, mesh=mesh, in_specs=(jax.P(), jax.P("devices")), out_specs=jax.P(), check_vma=False
    )
    expected_loss, expected = jax.jit(step)(jax.device_get(weights), small.batch(program.config, masked=True))
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-6)
    for name in expected:
        assert small.relative_error(found[name], expected[name]) < 1e-5, name


@pytest.mark.slow
def test_weights_and_moments_are_born_sharded_and_the_step_takes_their_buffers():
    program = small.program(ONE_LAYER | {"mesh": {"data": 2, "fsdp": 4, "shard_optimizer": True}})
    state = program.initialize()
    weight = state["weights"]["layers.mlp.up.kernel"]
    moments = [x for name, x in state["optimizer"].items() if name.endswith("layers.mlp.up.kernel")]
    assert weight.addressable_shards[0].data.size == weight.size // 4
    assert [x.addressable_shards[0].data.size for x in moments] == [weight.size // 8] * 2
    jax.block_until_ready(program.step(state, on_mesh(program), 0))
    assert weight.is_deleted()


@pytest.mark.parametrize("fault", ["weights", "rate"])
def test_a_step_that_is_not_finite_changes_nothing(fault):
    program = small.program(ONE_LAYER | {"optim.lr": 1e30 if fault == "rate" else 1e-3})
    state = program.initialize()
    if fault == "weights":
        state["weights"]["norm.scale"] *= 3e38
    before = jax.tree.map(np.array, state)
    after, metrics = program.step(state, on_mesh(program), 0)
    assert metrics["skipped"]
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_clipping_scales_the_gradient_to_the_limit_and_logs_its_norm_before():
    _, moments, rows = small.train(small.program(ONE_LAYER | {"clip_norm": 0.01, "steps": 1}))
    clipped = optax.tree.norm([x for name, x in moments.items() if ".mu." in name]) / (1 - 0.9)
    assert clipped == pytest.approx(0.01, rel=1e-4)
    assert rows[0]["grad_norm"] > 0.1


def test_z_loss_changes_the_gradient_but_not_the_logged_loss():
    plain, with_z = (
        small.train(small.program(ONE_LAYER | {"loss.z_loss": z, "steps": 1}))[2][0] for z in (0, 0.1)
    )
    assert with_z["loss"] == pytest.approx(plain["loss"], rel=1e-6)
    assert abs(with_z["grad_norm"] - plain["grad_norm"]) > 0.01


def test_seeds_and_the_optimizers_numbers_share_one_compilation():
    a, b = (
        small.program(ONE_LAYER | each) for each in ({}, {"seed": 5, "optim.lr": 0.1, "optim.beta2": 0.5})
    )
    assert a.compile(on_mesh(a)) is b.compile(on_mesh(b))
    assert not np.array_equal(a.initialize()["weights"]["embed"], b.initialize()["weights"]["embed"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "limit"),
    in_ci(
        [
            ({"reduce_precision": "fp32"}, 0.01),
            ({"reduce_precision": "bf16"}, 0.01),
            ({"model.fp8": True}, 0.05),
        ],
        0,
        2,
    ),
    ids=str,
)
def test_low_precision_follows_fp32(changes, limit):
    exact = [row["loss"] for row in small.train(small.program())[2]]
    program = small.program({"precision": "bf16", "mesh": {"data": 2, "fsdp": 2}} | changes)
    weights, _, rows = small.train(program)
    assert {x.dtype for x in weights.values()} == {np.dtype("float32")}
    assert 1e-5 < np.abs(np.subtract([row["loss"] for row in rows], exact)).max() < limit


@pytest.mark.slow
def test_a_run_in_block_scaled_fp8_stays_within_a_hundredth_of_bf16():
    wide, narrow = (
        [row["loss"] for row in small.train(small.program(ONE_LAYER | {"precision": "bf16"} | more))[2]]
        for more in ({}, {"model.fp8": "mx", "mesh": {"data": 2, "fsdp": 2}})
    )
    assert 1e-4 < np.abs(np.divide(narrow, wide) - 1).max() < 0.01
    with pytest.raises(treadle.InputError, match=r"mx does not work with .*mesh\.tensor"):
        small.program({"model.fp8": "mx", "mesh.tensor": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    in_ci(
        [
            {"model.scan": False, "mesh": {"data": 2, "fsdp": 2, "keep_gathered": True}, "microbatches": 1},
            {"mesh": {"data": 2}, "microbatches": 4},
            {"mesh": {"fsdp": 2, "tensor": 2, "keep_gathered": True}, "microbatches": 2},
            {"model.scan": False, "microbatches": 2, "precision": "bf16"},
        ],
        0,
        1,
    ),
    ids=str,
)
def test_weights_that_are_readied_once_and_gradients_summed_in_place_change_only_rounding(changes):
    def gradients(changes):
        program = small.program({"model.remat": "light"} | changes)
        return program.gradients(program.initialize()["weights"], on_mesh(program, masked=True))[1]

    found, expected = gradients(changes), gradients({"precision": changes.get("precision", "fp32")})
    limit = 0.02 if "precision" in changes else 1e-5
    assert max(small.relative_error(found[name], expected[name]) for name in expected) < limit


class Convolver(nnx.Module):
    """Plain NNX that mixes positions by itself."""

    def __init__(self, vocab_size, named, rngs):
        def axes(*names):
            return {"kernel_metadata": {"axes": names}} if named else {}

        self.embed = nnx.Embed(vocab_size, 16, rngs=rngs)
        self.up = nnx.Linear(16, 64, rngs=rngs, **axes("embed", "mlp"))
        self.down = nnx.Linear(64, vocab_size, rngs=rngs, **axes("mlp", None))

    def __call__(self, tokens, context):
        x = self.embed(tokens)
        return self.down(jnp.tanh(self.up(x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1])))


@dataclass(frozen=True)
class ConvolverConfig:
    named: bool
    vocab_size: int = small.VOCAB

    def build(self, rngs):
        return Convolver(self.vocab_size, self.named, rngs)


@pytest.mark.parametrize(("named", "parts"), [(True, 4), (False, 2)])
@pytest.mark.slow
def test_a_users_model_gets_fsdp_and_by_naming_axes_tensor_parallelism(named, parts):
    model = {"model": ConvolverConfig(named), "steps": 5}
    program = small.program(model | {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}})
    weight = program.network.weights["up.kernel"]
    assert np.prod(weight.sharding.shard_shape(weight.shape)) == 16 * 64 // parts
    found, expected = (
        [row["loss"] for row in small.train(each)[2]] for each in (program, small.program(model))
    )
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_model_whose_state_would_depend_on_the_mesh_is_refused():
    @dataclass(frozen=True)
    class WithBatchNorm:
        vocab_size: int = 8

        def build(self, rngs):
            return nnx.BatchNorm(8, rngs=rngs)

    with pytest.raises(treadle.InputError, match="mean changes in the forward pass"):
        small.program({"model": WithBatchNorm()})


@pytest.mark.slow
def test_every_process_traces_the_same_step():
    code = "import small; print(small.program({'model.experts': 4, 'optim.name': 'muon'}).lower().as_text())"
    where = {"PYTHONPATH": os.pathsep.join(sys.path)}
    texts = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | where | {"PYTHONHASHSEED": n})
        for n in "012"
    }
    assert len(texts) == 1


@pytest.mark.slow
def test_steps_that_differ_only_in_a_python_callback_each_run_their_own():
    heard = []

    @dataclass(frozen=True)
    class Telling:
        word: str

        def build(self):
            def loss(prediction):
                jax.debug.callback(lambda _: heard.append(self.word), prediction.targets[0, 0])
                return prediction.cross_entropy

            return loss

    for word in ("first", "second"):
        small.train(small.program(ONE_LAYER | {"loss": Telling(word), "steps": 1}))
    jax.effects_barrier()
    assert heard == ["first", "second"]


def test_functions_that_differ_only_in_a_large_constant_each_use_their_own():
    def result(constant):
        program = small.program(ONE_LAYER)
        return program.compiled(
            "scaled", {}, lambda: program.lowered(lambda x: x * constant, (np.ones((), "f"),))
        )(np.ones((), "f"))

    assert [result(np.arange(50_000.0) * each)[1] for each in (2, 3)] == [2, 3]


@pytest.mark.slow
def test_gradients_take_batches_of_any_shape_in_turn():
    program = small.program(ONE_LAYER | {"microbatches": 4})
    weights, batch = program.initialize()["weights"], small.batch(program.config)
    parts = [{name: x[rows, :9] for name, x in batch.items()} for rows in (slice(16), slice(6), slice(6, 16))]
    whole, first, rest = (
        program.gradients(weights, jax.device_put(each, program.batch_sharding))[1] for each in parts
    )
    assert small.relative_error((6 * first["head"] + 10 * rest["head"]) / 16, whole["head"]) < 1e-5
