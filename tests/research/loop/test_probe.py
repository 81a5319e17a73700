from dataclasses import dataclass

import jax.numpy as jnp
import pytest
import small
from flax import nnx

import treadle
from treadle.research.loop.probe import warn_of_leaks

pytestmark = pytest.mark.slow


class Shifting(treadle.Block):
    def __init__(self, config, rngs, how):
        super().__init__(config, rngs)
        self.how, self.gate = how, nnx.Param(jnp.zeros(()))  # At first, nothing leaks.

    def __call__(self, x, context):
        earlier = jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        own = earlier * (context.positions > 0)[..., None]
        later = jnp.roll(x, -1, 1) if context.training else x
        mixed = {"later": later, "earlier": earlier, "rows": x.mean(0)}.get(self.how, own)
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


@pytest.mark.parametrize(
    ("how", "changes", "expected"),
    [
        ("later", {}, ["later ones"]),
        ("earlier", {"model.dropout": 0.1}, []),
        ("rows", {}, ["mixes the rows"]),
        ("mean", {}, ["mixes the rows"]),
        ("own", {"objective": Variance()}, ["mixes the rows"]),
        ("earlier", {"data.pack": True, "mesh": {"data": 2, "stage": 2, "fsdp": 2}}, ["earlier documents"]),
        ("own", {"data.pack": True, "precision": "bf16", "model.fp8": True, "model.experts": 4}, []),
    ],
)
def test_a_leak_is_found_behind_weights_that_start_at_zero_and_a_sound_block_is_left_alone(
    how, changes, expected, capsys
):
    program = small.program({"model.block": Shift(how), "model.init_std": None} | changes)
    warn_of_leaks(program, program.initialize()["weights"])
    said = " ".join(capsys.readouterr().err.split())
    assert [
        each for each in ("later ones", "earlier documents", "mixes the rows") if each in said
    ] == expected
