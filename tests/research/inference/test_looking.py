"""`look`: named activations and attention maps, against NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from flax import nnx
from runs import config, write_text

import treadle
from treadle import InputError, Trainer

TEXT = "the cat sat"
MODEL = {
    "layers": 3,
    "init_std": 0.3,
    "kv_heads": 2,
    "scan": True,
    "remat": "full",
    "rope_share": 0,
    "qk_norm": False,
}
LOCAL = {"window": 3, "sinks": True, "score_cap": 2.0, "experts": 4, "remat": "light"}
MESH = {"fsdp": 2, "stage": 2, "tensor": 2}


def opened(folder, changes):
    return Trainer(config(write_text(folder / "text.txt"), changes), folder / "run")


def softmax(scores):
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


@pytest.fixture(scope="module")
def looked(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("look"), {"model": MODEL | {"pattern": [{}, LOCAL]}}) as trainer:
        yield trainer, trainer.look(TEXT), jax.device_get(trainer.state["weights"])


@pytest.mark.slow
def test_a_map_is_the_softmax_that_its_layer_uses(looked):
    _, seen, weights = looked
    distance = np.arange(len(TEXT))[:, None] - np.arange(len(TEXT))
    for layer in range(3):
        x = seen[f"layers.{layer}.attention_norm"][0]
        q, k, v = (
            (x @ weights[f"layers.{layer}.attention.{name}.kernel"][0]).reshape(len(x), -1, 8)
            for name in "qkv"
        )
        scores = np.einsum("thk,shk->hts", q, k.repeat(2, 1)) / 8**0.5
        if layer == 1:
            scores = np.where((distance >= 0) & (distance < 3), 2 * np.tanh(scores / 2), -np.inf)
            expected = softmax(np.pad(scores, ((0, 0), (0, 0), (0, 1))))[..., :-1]  # The sink's score is 0.
        else:
            expected = softmax(np.where(distance >= 0, scores, -np.inf))
        np.testing.assert_allclose(seen[f"layers.{layer}.attention.map"][0], expected, atol=1e-5)
        heads = np.einsum("hts,shk->thk", expected, v.repeat(2, 1))
        np.testing.assert_allclose(seen[f"layers.{layer}.attention.heads"][0], heads, atol=1e-4)


@pytest.mark.slow
def test_the_parts_add_up_to_the_residual_stream_and_end_in_the_logits(looked):
    trainer, seen, weights = looked
    x = weights["embed"][list(TEXT.encode())][None]
    for layer in (f"layers.{number}" for number in range(3)):
        np.testing.assert_allclose(seen[f"{layer}.input"], x, atol=1e-4)
        x = x + seen[f"{layer}.attention"] + seen[f"{layer}.mlp"]
        np.testing.assert_allclose(seen[layer], x, atol=1e-4)
    np.testing.assert_allclose(seen["logits"], trainer.lm.logits([list(TEXT.encode())]), atol=1e-4)
    scores = seen["layers.1.mlp.input"] @ weights["layers.1.mlp.router"][0]
    np.testing.assert_array_equal(seen["layers.1.mlp.choices"], np.argsort(-scores)[..., :2])
    assert seen.tokens == list(TEXT) and len(seen.plot("layers.0.attention.map").axes) == 4
    with pytest.raises(InputError, match=r"no activation layers.0.atention\. .*layers.0.attention"):
        trainer.look(TEXT, "layers.0.atention")


@pytest.mark.soak
@pytest.mark.parametrize("changes", [{"mixer": "latent"}, {"mixer": "delta"}, {"experts": 4}])
def test_a_trainer_on_a_mesh_and_a_loaded_model_show_the_same(tmp_path, changes):
    with (
        models.devices(8),
        opened(tmp_path, {"model": MODEL | {"layers": 4} | changes, "mesh": MESH}) as trainer,
    ):
        trainer.train(1)
        seen, batch = trainer.look(TEXT), trainer.look(names="layers.?")
        np.testing.assert_allclose(list(batch.values()), trainer.activations(), atol=1e-4)
    loaded = treadle.load(tmp_path / "run").look(list(TEXT.encode()))
    assert list(seen) == list(loaded) and "layers.3.attention.out" in seen
    for name, x in loaded.items():
        np.testing.assert_allclose(seen[name], x, atol=1e-3, err_msg=name)


class Plain(nnx.Module):
    def __init__(self, vocab_size, rngs):
        self.embed = nnx.Embed(vocab_size, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.head = nnx.Linear(8, vocab_size, rngs=rngs)

    def __call__(self, tokens, context):
        x = self.embed(tokens)
        for _ in range(2):
            x += self.attention(x, mask=nnx.make_causal_mask(tokens))
        x = jax.lax.fori_loop(0, 2, lambda _, x: treadle.expose("in a loop", x), x)
        return self.head(treadle.expose("squashed", jnp.tanh(x)))


@dataclass(frozen=True)
class PlainConfig:
    vocab_size: int | None = None

    def build(self, rngs):
        return Plain(self.vocab_size, rngs)


@pytest.mark.soak
def test_a_plain_flax_model_shows_its_modules_its_maps_and_what_it_exposes(tmp_path):
    settings = config(write_text(tmp_path / "text.txt")).override({"model": PlainConfig()})
    with Trainer(settings, tmp_path / "run") as trainer:
        seen = trainer.look(TEXT)
    np.testing.assert_allclose(
        seen["squashed"], np.tanh(seen["embed"] + seen["attention"] + seen["attention~2"]), atol=1e-5
    )
    heads = np.einsum("bhts,bshk->bthk", seen["attention.map~2"], seen["attention.values~2"])
    np.testing.assert_allclose(seen["attention.heads~2"], heads, atol=1e-5)
    assert not np.triu(seen["attention.map"], 1).any() and "in a loop" not in seen
