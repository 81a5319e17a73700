"""A user's own blocks and layers are measured: their FLOPs, their roles and what they append."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import runs
import small
from flax import nnx

import treadle
from treadle.experiments.examples import recurrent

slow = pytest.mark.slow


class Repeating(treadle.Block):
    def __init__(self, config, rngs, times, looped):
        super().__init__(config, rngs)
        self.times, self.looped = times, looped

    def __call__(self, x, context):
        once = super().__call__
        if self.looped:
            return jax.lax.fori_loop(0, self.times, lambda _, x: x + self.mlp(x, context), x)
        for _ in range(self.times):
            x = once(x, context)
            if context.activations is not None:
                context.activations.append(x[..., :3])
        return x


@dataclass(frozen=True)
class Repeated:
    times: int = 1
    looped: bool = False

    def build(self, config, rngs):
        return Repeating(config, rngs, self.times, self.looped)


def flops(changes):
    return small.program(changes).flops_per_token


@pytest.mark.parametrize(
    "changes",
    [
        {"model.kv_heads": 2, "model.window": 5, "model.vocab_size": 4099, "mesh.tensor": 2},
        {"model.experts": 4, "model.shared.gate": True, "model.scan": False, "model.remat": "full"},
        pytest.param({"model.experts": 4, "model.capacity_factor": 2.0}, marks=slow),
        pytest.param({"model.pattern": [{"mixer": "delta"}, {"mixer": "latent"}]}, marks=slow),
        pytest.param({"model.multi_token.depth": 2, "model.tie_embeddings": True}, marks=slow),
        pytest.param({"freeze": ["layers.mlp", "head"], "precision": "bf16", "model.fp8": True}, marks=slow),
        pytest.param({"init_from": "base", "lora.rank": 2}, marks=slow),
        pytest.param({"model.vision": {"size": 16, "patch": 8, "layers": 1, "width": 16}}, marks=slow),
    ],
)
def test_the_trace_of_a_built_in_block_costs_what_its_formula_says(changes):
    assert flops(changes | {"model.block": Repeated()}) == flops(changes)


def test_a_block_that_runs_three_times_costs_three_passes():
    head = 6 * small.VOCAB * 32
    assert flops({"model.block": Repeated(3)}) - head == 3 * (flops({}) - head)
    assert flops({"model.block": Repeated(3, looped=True)}) - head == 2 * 3 * 6 * (3 * 32 * 48)


def test_a_recurrence_costs_the_same_at_any_length():
    block = {"model.block": recurrent.Recurrent()}
    assert (
        flops(block | {"seq_len": 32})
        == flops(block | {"seq_len": 4096})
        == 6 * 32 * (37 + 2 * 3 * (32 + 48))
    )


@slow
@pytest.mark.parametrize("scan", [False, True])
def test_what_a_block_appends_comes_before_its_output(tmp_path, scan):
    changes = {"model.block": Repeated(2), "model.layers": 2, "model.scan": scan, "model.init_std": 0.1}
    config = runs.config(runs.write_text(tmp_path / "text.txt"), changes | {"model.remat": "full"})
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        seen = trainer.activations()
    assert [x.shape[-1] for x in seen] == [3, 3, 32] * 2
    np.testing.assert_array_equal(seen[4], seen[5][..., :3])
    assert not np.allclose(seen[3], seen[4])


class PlainGpt(nnx.Module):
    def __init__(self, vocab_size, bare, rngs):
        self.tokens, self.places = nnx.Embed(vocab_size, 32, rngs=rngs), nnx.Embed(16, 32, rngs=rngs)
        self.norm, self.attention = (
            nnx.LayerNorm(32, rngs=rngs),
            nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs),
        )
        self.out = nnx.Linear(32, vocab_size, rngs=rngs)
        self.mixer = nnx.Param(jnp.eye(32)) if bare else None

    def __call__(self, tokens, context):
        x = self.tokens(tokens) + self.places(context.positions)
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens))
        return self.out(x if self.mixer is None else x @ self.mixer[...])


@dataclass(frozen=True)
class Gpt:
    vocab_size: int = small.VOCAB
    bare: bool = False

    def build(self, rngs):
        return PlainGpt(self.vocab_size, self.bare, rngs)


@dataclass(frozen=True)
class DeclaringGpt(Gpt):
    def attention_flops(self, seq_len):
        return 1000


def test_attention_of_ones_own_costs_what_it_multiplies_unless_the_model_says_otherwise():
    matrices = 6 * 32 * (4 * 32 + small.VOCAB)
    assert flops({"model": Gpt()}) == matrices + 3 * 4 * 32 * 16
    assert flops({"model": DeclaringGpt()}) == matrices + 3 * 1000


@slow
def test_muon_takes_only_the_hidden_kernels_of_flax_and_each_as_one_matrix():
    optim = {"name": "muon", "lr": 0.01, "weight_decay": 0}
    program = small.program({"model": Gpt(), "optim": optim, "schedule.warmup": 0, "mesh.fsdp": 2})
    by_muon = {name.removeprefix("muon.trace.") for name in program.moments.abstract if "muon" in name}
    assert by_muon == {f"attention.{part}.kernel" for part in ("query", "key", "value", "out")}
    state, batch = program.initialize(), jax.device_put(small.batch(program.config), program.batch_sharding)
    before, (_, gradients) = jax.device_get(state["weights"]), program.gradients(state["weights"], batch)
    after = program.step(state, batch, 0)[0]["weights"]
    theirs = optax.contrib.muon(0.01, consistent_rms=0.2)
    for name in by_muon:
        matrix = gradients[name].reshape(32, 32)
        expected = theirs.update(matrix, theirs.init(matrix), matrix)[0]
        assert small.relative_error((after[name] - before[name]).reshape(32, 32), expected) < 1e-3


def test_a_role_that_would_be_a_guess_is_asked_for_only_where_the_optimizer_cares():
    assert "mixer" in small.program({"model": Gpt(bare=True)}).moments.trained
    for changes in ({"optim.name": "muon"}, {"optim.mup_width": 16}):
        with pytest.raises(treadle.InputError, match=r"cannot know the (role|width) of mixer"):
            small.program({"model": Gpt(bare=True)} | changes)


@dataclass(frozen=True)
class Sourced:
    source: str = "news"

    def build(self):
        return lambda model, batch: treadle.mean(model(batch["inputs"], batch["targets"]).cross_entropy)


@slow
def test_an_objective_with_a_field_named_source_trains(tmp_path):
    text = runs.write_text(tmp_path / "text.txt")
    for name, changes in (("own", {"objective": Sourced()}), ("plain", {})):
        runs.trained(treadle.Trainer(runs.config(text, changes | {"steps": 3}), tmp_path / name))
    np.testing.assert_allclose(*(runs.losses(tmp_path / name)[:3] for name in ("own", "plain")), rtol=1e-5)
