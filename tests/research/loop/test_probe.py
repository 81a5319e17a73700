from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
import small
from flax import nnx

import treadle
from treadle.research.loop.probe import refuse_leaks

pytestmark = pytest.mark.slow


class Shifting(treadle.Block):
    def __init__(self, config, rngs, how):
        super().__init__(config, rngs)
        self.how, self.gate = how, nnx.Param(jnp.zeros(()))  # At first, nothing leaks.

    def __call__(self, x, context):
        earlier = jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        own = earlier * (context.positions > 0)[..., None]
        later = jnp.roll(x, -1, 1) if context.training else x
        scored = x if context.training else jnp.roll(x, -1, 1)
        mixed = {"later": later, "scored": scored, "earlier": earlier, "rows": x.mean(0)}.get(self.how, own)
        context.add_loss(jnp.square(x.mean((0, 1)) if self.how == "mean" else x).sum(-1))
        return super().__call__(x + self.gate[...].astype(x.dtype) * mixed, context)


@dataclass(frozen=True)
class Shift:
    how: str

    def build(self, config, rngs):
        return Shifting(config, rngs, self.how)


@dataclass(frozen=True)
class Variance:
    def build(self):
        def objective(model, batch):
            losses = model(batch["inputs"], batch["targets"]).cross_entropy
            return treadle.mean((losses - losses.mean()) ** 2)

        return objective


def probe(changes):
    program = small.program({"model.init_std": None} | changes)
    refuse_leaks(program, program.initialize()["weights"])


@pytest.mark.parametrize(
    ("how", "changes", "leak"),
    [
        ("later", {}, "later ones"),
        ("scored", {}, "later ones"),
        ("rows", {}, "mixes the rows"),
        ("mean", {"microbatches": 2}, "mixes the rows"),
        ("own", {"objective": Variance(), "mesh.data": 2}, "mixes the rows"),
        ("earlier", {"data.pack": True, "mesh": {"data": 2, "stage": 2, "fsdp": 2}}, "earlier documents"),
    ],
)
def test_a_leak_is_found_behind_weights_that_start_at_zero(how, changes, leak):
    with pytest.raises(treadle.InputError, match=leak):
        probe({"model.block": Shift(how)} | changes)


@dataclass(frozen=True)
class BothWays(Shift):
    bidirectional = True


@pytest.mark.parametrize(
    "changes",
    [
        {"model.block": Shift("earlier"), "model.dropout": 0.1},
        {"model.block": BothWays("later")},
        {"model.block": Shift("own"), "model.experts": 4, "model.capacity_factor": 1.0},
        {
            "model.block": Shift("own"),
            "data.pack": True,
            "precision": "bf16",
            "model.fp8": True,
            "model.experts": 4,
        },
    ],
)
def test_a_sound_block_is_left_alone(changes, capsys):
    probe(changes)
    assert not capsys.readouterr().err


def test_a_mean_over_a_batch_that_is_taken_whole_is_only_warned_of(capsys):
    probe({"objective": Variance()})
    assert "mixes the rows" in " ".join(capsys.readouterr().err.split())


class Choosing(treadle.Block):
    """Each run of 64 queries attends to the two blocks of keys that suit its mean best, and to its own."""

    def __call__(self, x, context):
        q, k, v = self.attention.qkv(self.attention_norm(x), context)
        rows, length, heads, size = q.shape
        means = [each.reshape(rows, -1, 64, heads, size).mean(2) for each in (q, k)]
        blocks, at = jnp.arange(length // 64), jnp.arange(length)
        merits = jnp.where(blocks[:, None] > blocks, jnp.einsum("bqhd,bkhd->bhqk", *means), -1e9)
        best = jax.nn.one_hot(jax.lax.top_k(merits, 2)[1], len(blocks)).any(-2) | (blocks[:, None] == blocks)
        seen = best.repeat(64, 2).repeat(64, 3) & (at[:, None] >= at)
        return x + self.attention.out(jax.nn.dot_product_attention(q, k, v, mask=seen).reshape(x.shape))


@dataclass(frozen=True)
class Sparse:
    def build(self, config, rngs):
        return Choosing(config, rngs)


def test_a_leak_that_needs_long_rows_is_found_at_the_length_of_the_run():
    probe({"model.block": Sparse(), "seq_len": 128})
    with pytest.raises(treadle.InputError, match="Sparse lets a token see later ones"):
        probe({"model.block": Sparse(), "seq_len": 512})
