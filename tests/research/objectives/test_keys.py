"""Each row's key and the step, in objectives and blocks, and the context of a model that takes no tokens."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import small
from bigram import Bigram, Table
from flax import nnx
from own_rows import Points, config, given
from soaks import in_ci

import treadle
from treadle.errors import InputError
from treadle.research.loop.experiment import resolve
from treadle.research.training import evaluation


def uniform(keys):
    return jax.vmap(jax.random.uniform)(keys)


@dataclass(frozen=True)
class Draws:
    def build(self):
        def objective(model, batch):
            draws = uniform(model.keys)
            assert draws.shape == batch["y"].shape
            logged = {"draw": draws * batch["id"], "done": model.step + 0 * draws}
            return treadle.mean(model.module(batch["x"])), {
                name: treadle.mean(x) for name, x in logged.items()
            }

        return objective


def placed(asked):
    experiment = resolve(asked)
    return experiment.program(jax.devices()[: math.prod(asked.mesh.sizes().values())]), experiment.corpus


def stepped(program, corpus, steps):
    state, rows = program.initialize(), []
    for done in range(steps):
        batch = jax.device_put(corpus.train.host_batch(0), program.batch_sharding)
        state, metrics = program.step(state, batch, done)
        rows.append({name: x.item() for name, x in metrics.items()})
    return jax.device_get(state["weights"]), rows


@pytest.mark.slow
def test_keys_are_new_at_each_step_and_in_evaluation_fixed_by_the_row():
    def results(changes):
        program, corpus = placed(
            config(given(Points()), {"objective": Draws(), "data.holdout": 0.25} | changes)
        )
        weights, rows = stepped(program, corpus, 2)
        scores = [
            evaluation.score(
                program, program.objective, weights, corpus.validation[""], None, done=done
            ).metrics
            for done in (2, 7)
        ]
        assert [row["done"] for row in rows + scores] == [0, 1, 2, 7]
        return [row["draw"] for row in rows + scores]

    first, second, held, held_later = expected = results({})
    assert abs(first - second) > 0.01 and held == held_later
    assert results({"mesh.data": 2, "microbatches": 2}) == pytest.approx(expected)
    assert results({"batch_size": 5, "seed": 1})[2] == pytest.approx(held)


class Skipping(treadle.Block):
    """Stochastic depth, which sets in over the steps."""

    def __call__(self, x, context):
        draws_B = uniform(jax.vmap(jax.random.fold_in, (0, None))(context.keys, context.layer))
        return jnp.where((draws_B < context.step / 4)[:, None, None], x, super().__call__(x, context))


@dataclass(frozen=True)
class Skip:
    def build(self, config, rngs):
        return Skipping(config, rngs)


LAYOUTS = [
    {"mesh": {"stage": 2, "fsdp": 2}, "microbatches": 2, "model.remat": "full"},
    {"mesh": {"data": 2, "tensor": 2, "context": 2}},
    {"mesh": {"stage": 2, "interleave": 2}, "microbatches": 4},
]


@pytest.mark.slow
@pytest.mark.parametrize("layout", in_ci(LAYOUTS), ids=str)
def test_a_block_gets_the_same_keys_and_step_on_any_mesh(layout):
    def losses(changes):
        return [
            row["loss"] for row in small.train(small.program({"steps": 3, "model.layers": 4} | changes))[2]
        ]

    plain, expected = losses({}), losses({"model.block": Skip()})
    assert expected[0] == pytest.approx(plain[0]) and abs(expected[2] - plain[2]) > 1e-3
    assert losses({"model.block": Skip()} | layout) == pytest.approx(expected, abs=1e-5)


class Encoder(nnx.Module):
    def __init__(self, config, rngs):
        self.up, self.stack = nnx.Linear(1, config.width, rngs=rngs), treadle.Stack(config, rngs)
        self.seen = treadle.Statistic(jnp.zeros(3))

    def __call__(self, x_Bx3, context):
        context.record(self.seen, x_Bx3)
        out_BxD = self.stack(self.up(x_Bx3[..., None]), context).mean(1)
        context.add_loss(0.1 * out_BxD**2)
        return context.dropout(out_BxD, 0.3)[:, 0]


@dataclass(frozen=True)
class Encode(treadle.StackConfig):
    def build(self, rngs):
        return Encoder(self, rngs)


@dataclass(frozen=True)
class Regress:
    def build(self):
        return lambda model, batch: treadle.mean((model.module(batch["x"], model.context) - batch["y"]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", in_ci([{"mesh": {"data": 2, "stage": 2, "expert": 2}, "microbatches": 2}]), ids=str
)
def test_a_stack_without_tokens_has_dropout_experts_and_statistics_alike_on_a_mesh(layout):
    model = Encode(layers=2, width=16, heads=2, experts=2, top_k=1, dropout=0.1, init_std=0.3, mask="full")

    def run(changes):
        program, corpus = placed(
            config(given(Points()), {"model": model, "objective": Regress()}).override(changes)
        )
        weights, rows = stepped(program, corpus, 2)
        np.testing.assert_allclose(weights["seen"], corpus.train.host_batch(0)["x"].mean(0), atol=1e-6)
        return [row[name] for row in rows for name in ("loss", "grad_norm")]

    expected = run({})
    assert run(layout) == pytest.approx(expected, rel=1e-4)
    for changes in ({"model.dropout": 0}, {"model.balance_loss": 10}):
        assert run(changes) != pytest.approx(expected, rel=1e-3)


class Counting(nnx.Linear):
    def __call__(self, x):
        self.bias[...] += 1
        return super().__call__(x)


@dataclass(frozen=True)
class Count:
    def build(self, rngs):
        return Counting(3, 1, rngs=rngs)


def test_a_write_in_a_module_that_the_objective_calls_itself_is_refused():
    with pytest.raises(InputError, match="writes to its variable bias"):
        placed(config(given(Points()), {"model": Count()}))[0].lower()


class Late(Table):
    def __call__(self, tokens, context):
        return super().__call__(tokens, context) + 100 * nnx.one_hot(97 + context.step, 257)


@dataclass(frozen=True)
class Lately(Bigram):
    def build(self, rngs):
        return Late(self.vocab_size, rngs)


@pytest.mark.slow
def test_inference_gets_the_step_of_the_weights(tmp_path):
    asked = runs.config(runs.write_text(tmp_path / "text.txt")).override({"model": Lately()})
    with treadle.Trainer(asked, tmp_path / "run") as trainer:
        assert trainer.lm.generate("x", max_tokens=2) == "aa"
        trainer.train(2)
        assert trainer.lm.generate("x", max_tokens=2) == "cc"
    assert treadle.load(tmp_path / "run").logits([[1]]).argmax() == ord("c")
