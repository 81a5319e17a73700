"""An optax transformation does here what it does in a plain loop, on a model whose layers are apart."""

import functools
import inspect
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import runs
import small

import treadle

slow = pytest.mark.slow
STEPS = 6
SETTINGS = {"steps": STEPS, "schedule": {"kind": "constant", "warmup": 0}, "model.activation": "gelu"}
SPECIAL = {
    "noisy_sgd": lambda lr: optax.noisy_sgd(lr, key=0),
    "polyak_sgd": lambda lr: optax.polyak_sgd(lr),
    "contrib.acprop": lambda lr: optax.contrib.acprop(lr, eps=1e-2),  # By default it diverges here.
    "contrib.galore": lambda lr: optax.contrib.galore(lr, rank=4),
    "contrib.mechanize": lambda lr: optax.contrib.mechanize(optax.adam(lr)),
    "contrib.sam": lambda lr: optax.contrib.sam(
        optax.sgd(lr), optax.chain(optax.contrib.normalize(), optax.sgd(lr))
    ),
    "contrib.schedule_free": lambda lr: optax.contrib.schedule_free(optax.rmsprop(lr), lr),
    "contrib.dpsgd": lambda lr: optax.contrib.dpsgd(lr, 1.0, 0.1, 0),
    "contrib.reduce_on_plateau": lambda lr: optax.chain(
        optax.sgd(lr), optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)
    ),
    "lookahead": lambda lr: optax.lookahead(optax.sgd(lr), 2, 0.5),
    "injected": lambda lr: optax.inject_hyperparams(optax.sgd)(learning_rate=lr),
    "accumulating": lambda lr: optax.MultiSteps(optax.adam(lr), 2).gradient_transformation(),
}
# They need the function itself, each example's gradient, or weights of their own form.
REFUSED = ["lbfgs", "contrib.sophia", "contrib.dpsgd", "lookahead"]
EVERY = sorted(
    {
        prefix + name
        for prefix, module in (("", optax), ("contrib.", optax.contrib))
        for name, function in vars(module).items()
        if inspect.isfunction(function) and not name.startswith(("scale_by", "_"))
        if "learning_rate" in inspect.signature(function).parameters
    }
    | SPECIAL.keys()
)
IN_CI = ["polyak_sgd", "contrib.muon"]


def made(name, lr):
    return SPECIAL[name](lr) if name in SPECIAL else functools.reduce(getattr, name.split("."), optax)(lr)


@dataclass(frozen=True)
class Stock:
    kind: str
    lr: float = 0.01

    def build(self, weights):
        return made(self.kind, self.lr)


@functools.cache
def plain():
    return small.program(SETTINGS)


def plain_loop(name):
    """The losses, with each layer's weights as arrays of their own."""
    program, optimizer = plain(), made(name, 0.01)
    asks = any(word in name for word in ("polyak", "momo", "plateau"))
    stacked = {name for name, weight in program.network.weights.items() if weight.layers}

    def apart(arrays):
        return {name: list(x) if name in stacked else x for name, x in arrays.items()}

    @jax.jit
    def update(weights, gradients, state, loss):
        changes, state = optimizer.update(
            apart(gradients), state, apart(weights), **({"value": loss} if asks else {})
        )
        return {name: x + jnp.asarray(changes[name]) for name, x in weights.items()}, state

    weights, losses = program.initialize()["weights"], []
    state = optimizer.init(apart(weights))
    for index in range(STEPS):
        batch = jax.device_put(small.batch(program.config, index), program.batch_sharding)
        loss, gradients = program.gradients(weights, batch)
        weights, state = update(weights, gradients, state, loss)
        weights = jax.device_put(weights, {name: x.sharding for name, x in program.network.abstract.items()})
        losses.append(float(loss))
    return losses


@slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.soak])
        for name in EVERY
        if name not in REFUSED
    ],
)
def test_a_stock_optimizer_gives_the_losses_of_a_plain_loop_on_a_mesh(name):
    mesh = {"data": 2, "fsdp": 2, "shard_optimizer": True}
    rows = small.train(small.program(SETTINGS | {"optim": Stock(name), "mesh": mesh}))[2]
    assert not any(row["skipped"] for row in rows)
    np.testing.assert_allclose([row["loss"] for row in rows], plain_loop(name), rtol=1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_one_that_needs_more_is_refused_by_name(name):
    with pytest.raises(treadle.InputError, match=r"Stock (does not run on gradients|changes the type)"):
        small.program(SETTINGS | {"optim": Stock(name)})


@slow
def test_an_injected_rate_follows_the_schedule_that_is_logged():
    program = small.program({"steps": STEPS, "optim": Stock("injected"), "schedule.warmup": 0.4})
    rates = [row["update_norm"] / row["grad_norm"] for row in small.train(program)[2]]
    assert rates == pytest.approx([program.learning_rate(done) for done in range(STEPS)], rel=1e-4)
    assert len({round(rate, 5) for rate in rates}) > 3


@slow
def test_a_schedule_free_run_is_evaluated_and_loaded_at_its_evaluation_point(tmp_path):
    config = runs.config(runs.write_text(tmp_path / "text.txt"), {"steps": 5, "model.layers": 2})
    config = config.override({"optim": Stock("contrib.schedule_free_adamw")})
    state = runs.trained(treadle.Trainer(config, tmp_path / "run"))
    loaded = treadle.load(tmp_path / "run").weights
    for name, y in state["weights"].items():
        expected = (y - 0.1 * state["optimizer"][f"z.{name}"]) / 0.9
        np.testing.assert_allclose(loaded[name], expected, atol=1e-6)
    assert not np.allclose(loaded["head"], state["weights"]["head"], atol=1e-4)


@dataclass(frozen=True)
class Trailing:
    lr: float = 0.1

    def build(self, weights):
        return optax.sgd(self.lr, momentum=0.5)

    def evaluation_point(self, state, weights):
        return optax.tree.add_scale(weights, 2.0, state[0].trace)


@slow
def test_an_optimizer_can_name_the_point_at_which_it_is_evaluated():
    program = small.program({"optim": Trailing()})
    batch = jax.device_put(small.batch(program.config), program.batch_sharding)
    state = program.step(program.initialize(), batch, 0)[0]
    for name, x in program.averaged(state).items():
        np.testing.assert_allclose(
            x, state["weights"][name] + 2 * state["optimizer"][f"trace.{name}"], atol=1e-6
        )


@dataclass(frozen=True)
class Preconditioned:
    """It keeps a square for each matrix, as Shampoo does."""

    lr: float = 0.01
    narrows: bool = False
    deaf: bool = False

    def build(self, weights):
        def init(weights):
            return jax.tree.map(lambda x: jnp.zeros((len(x), len(x)) if x.ndim == 2 else ()), weights)

        def update(gradients, squares, weights):
            squares = jax.tree.map(lambda g, s: s + g @ g.T if g.ndim == 2 else s, gradients, squares)
            changes = optax.tree.scale(-0.01 if self.deaf else -self.lr, gradients)
            return changes, optax.tree.cast(squares, jnp.bfloat16 if self.narrows else None)

        return optax.GradientTransformation(init, update)


def test_large_state_that_is_not_shaped_like_its_weight_is_sharded():
    state = small.program({"optim": Preconditioned(), "mesh.fsdp": 4}).moments.abstract
    square = state["layers.mlp.down.kernel"]
    assert (
        square.shape == (2, 48, 48) and np.prod(square.sharding.shard_shape(square.shape)) == 2 * 48 * 48 / 4
    )


def test_state_that_changes_its_type_and_a_rate_that_is_not_used_are_refused():
    with pytest.raises(treadle.InputError, match=r"changes the type of its state: embed should be float32"):
        small.program({"optim": Preconditioned(narrows=True)})
    with pytest.raises(treadle.InputError, match="would not follow the schedule"):
        small.program({"optim": Preconditioned(deaf=True)})


@dataclass(frozen=True)
class AdamW:
    lr: float = 3e-3

    def build(self, weights):
        return optax.adamw(
            self.lr, b2=0.95, weight_decay=0.1, mask={name: x.matrix for name, x in weights.items()}
        )


@slow
def test_mup_scales_an_optimizer_like_adam_as_it_scales_ours_and_refuses_another():
    ours, own, unscaled = (
        [
            row["loss"]
            for row in small.train(small.program({"steps": STEPS, "model.init_std": None} | changes))[2]
        ]
        for changes in ({"optim.mup_width": 8}, {"optim": AdamW(), "own_mup_width": 8}, {"optim": AdamW()})
    )
    assert own == pytest.approx(ours, rel=1e-5) and own != pytest.approx(unscaled, rel=1e-3)
    with pytest.raises(treadle.InputError, match="muP knows how to scale an optimizer like Adam"):
        small.program({"model.init_std": None, "optim": Stock("sgd"), "own_mup_width": 8})
