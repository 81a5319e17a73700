"""A model that has grown computes what it did, and keeps what fits of its optimizer's state."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import optax
import pytest
import small
from soaks import in_ci

import treadle
from treadle import InputError
from treadle.research.loop.changes import continued
from treadle.research.model.context import context_for
from treadle.research.training.growth import grow

STEP = 3


def programs(before, changes):
    trunk = treadle.recipe("tiny").override(small.SETTINGS).override(before)
    whole = small.Program(continued(trunk, STEP, changes), jax.devices()[:1])
    return whole.at(0), whole.at(STEP)


def stirred(program):
    """A state with no zero and no symmetry in it."""
    random = np.random.default_rng(0)

    def array(like):
        x = 0.3 * random.normal(size=like.shape) if like.dtype == np.float32 else np.full(like.shape, STEP)
        return jax.device_put(x.astype(like.dtype), like.sharding)

    return jax.tree.map(array, program.abstract_state)


def logits(program, weights):
    tokens, network = small.batch(program.config)["inputs"][:2], program.network
    with network.tracing():
        return jax.jit(lambda x: network(x, tokens, context_for(tokens, network.compute)).logits)(weights)


EXPERTS = {"model.experts": 4}
GROWTHS = [
    ({"model.bias": "all", "optim.ema": 0.9}, EXPERTS | {"model.layers": 3, "model.vocab_size": 41}),
    ({"model.norm_place": "both"}, {"model.layers": 3, "model.mlp_width": 64}),
    ({"model.norm_place": "after", "model.norm": "layer"}, EXPERTS | {"model.layers": 4, "model.shared": {}}),
    ({"model.bias": "all"}, EXPERTS | {"model.top_k": 1}),
    ({}, EXPERTS | {"model.router": {"score": "sigmoid", "scale": 2.5}, "model.normalize_gates": False}),
    ({}, EXPERTS | {"model.router.scale": 2.5, "model.shared.gate": True, "model.mlp_width": 64}),
    ({}, {"model.pattern": [{}, {"experts": 4}], "model.layers": 5}),
    ({"model.pattern": [{"window": 4}, {"mixer": "delta"}]}, {"model.layers": 5}),
    ({"model.mixer": "latent", "model.multi_token.depth": 1}, EXPERTS | {"model.layers": 3}),
    ({"model.tie_embeddings": True, "model.learned_positions": 16}, {"model.learned_positions": 32}),
    ({"model.tie_embeddings": True, "optim.name": "muon"}, EXPERTS | {"model.vocab_size": 64}),
    (EXPERTS, {"model.layers": 3, "model.shared.width": 16}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "changes"), in_ci(GROWTHS, 0))
def test_the_old_tokens_keep_their_logits(before, changes):
    old, new = programs(before, changes)
    state = stirred(old)
    grown = grow(old, new, state)
    assert jax.tree.map(np.shape, grown) == jax.tree.map(np.shape, new.abstract_state)
    for weights_of in (lambda program, x: x["weights"], small.Program.averaged)[: 1 + ("average" in state)]:
        expected, found = logits(old, weights_of(old, state)), logits(new, weights_of(new, grown))
        assert small.relative_error(found[..., : small.VOCAB], expected) < 1e-5
        for token in range(small.VOCAB, found.shape[-1]):
            np.testing.assert_allclose(found[..., token], expected.mean(-1), atol=1e-5)


@pytest.mark.slow
def test_moments_follow_their_weights_and_the_rest_start_at_zero():
    old, new = programs(*GROWTHS[0])
    state = stirred(old)
    before, after = jax.device_get((state["optimizer"], grow(old, new, state)["optimizer"]))
    assert after["adam.count"] == STEP
    for moment in ("adam.mu", "adam.nu"):
        q, up = (f"{moment}.layers.{name}.kernel" for name in ("attention.q", "mlp.up"))
        np.testing.assert_array_equal(after[q], np.pad(before[q], ((0, 1), (0, 0), (0, 0))))
        experts = after[up.replace("mlp", "mlp.experts")]
        np.testing.assert_array_equal(experts[:2], np.repeat(before[up][:, None], 4, 1))
        np.testing.assert_array_equal(
            after[f"{moment}.head"], np.pad(before[f"{moment}.head"], ((0, 4), (0, 0)))
        )
        assert not experts[2].any() and not after[f"{moment}.layers.mlp.router"].any()


@pytest.mark.soak
@pytest.mark.parametrize(("before", "changes"), GROWTHS)
def test_every_new_weight_learns(before, changes):
    old, new = programs(before | {"optim.weight_decay": 0}, changes)
    state = old.initialize()
    for done in range(STEP + 4):
        if done == STEP:
            state = grow(old, new, state)
            first = jax.tree.map(np.array, state["weights"])
        program = old if done < STEP else new
        batch = jax.device_put(small.batch(program.config, done), program.batch_sharding)
        state, metrics = program.step(state, batch, done)
        assert not metrics["skipped"] and metrics["grad_norm"] < 20
    for name, weight in new.moments.trained.items():
        moved = np.asarray(state["weights"][name]) != first[name]
        assert moved.reshape(len(weight.layers or [0]), -1).any(1).all(), name


@dataclass(frozen=True)
class Own:
    lr: float = 0.01
    kind: str = "adafactor"

    def build(self, weights):
        if self.kind == "adafactor":
            return optax.adafactor(self.lr, min_dim_size_to_factor=8)
        return optax.contrib.schedule_free_adamw(self.lr)


@pytest.mark.soak
def test_an_optimizer_of_ones_own_keeps_its_state_by_layer():
    old, new = programs({"optim": Own()}, {"model.layers": 3})
    state = stirred(old)
    grown = grow(old, new, state)["optimizer"]
    for name, x in state["optimizer"].items():
        np.testing.assert_array_equal(grown[name][:2] if "layers" in name else grown[name], x)


@pytest.mark.soak
def test_a_schedule_free_optimizers_copy_of_a_rescaled_weight_is_the_new_weight():
    old, new = programs({"optim": Own(kind="free")}, EXPERTS | {"model.top_k": 1})
    grown = grow(old, new, stirred(old))
    name = "layers.mlp.experts.down.kernel"
    np.testing.assert_array_equal(grown["optimizer"][f"z.{name}"], grown["weights"][name])


@dataclass(frozen=True)
class NewHead:
    fault: str = ""

    def build(self):
        def surgery(old, new):
            weights = {name: np.array(x) for name, x in old.items()} | {"head": new["head"]}
            weights["embed"][0] = 0
            return {
                "": weights,
                "short": weights | {"head": new["head"][1:]},
                "lost": {name: x for name, x in weights.items() if name != "embed"},
                "nothing": None,
            }[self.fault]

        return surgery


@pytest.mark.slow
def test_surgery_gets_the_initial_weights_and_what_it_changes_loses_its_moments():
    old, new = programs({}, {"surgery": NewHead()})
    state = stirred(old)
    grown = jax.device_get(grow(old, new, state, NewHead()))
    np.testing.assert_array_equal(grown["weights"]["head"], new.initialize()["weights"]["head"])
    assert not grown["optimizer"]["adam.mu.head"].any() and not grown["optimizer"]["adam.mu.embed"][0].any()
    np.testing.assert_array_equal(
        grown["optimizer"]["adam.mu.embed"][1:], state["optimizer"]["adam.mu.embed"][1:]
    )
    for fault, words in {
        "short": r"head as \(36, 32\)",
        "lost": "embed as absent",
        "nothing": "NoneType",
    }.items():
        with pytest.raises(InputError, match=f"NewHead .*{words}"):
            grow(old, new, state, replace(NewHead(), fault=fault))


@pytest.mark.parametrize(
    ("before", "changes", "words"),
    in_ci(
        [
            ({}, {"model.layers": 1}, "of layer 1 would be lost.*surgery"),
            ({}, {"model.heads": 2}, r"model.heads \(4 → 2\).*surgery"),
            ({}, {"model.vocab_size": 30}, r"embed is \(37, 32\), and would be \(30, 32\)"),
            ({}, {"model.pattern": [{"activation": "geglu"}]}, "layer 0 would have another model.activation"),
            (EXPERTS, {"model.experts": 8}, "layers.mlp.expert"),
            (EXPERTS, {"model.experts": 0}, "would be lost"),
            ({"lora.rank": 2}, {"model.layers": 3}, "With lora"),
            ({"objective.name": "dpo"}, {"model.layers": 3}, "objective.reference is the starting model"),
        ],
        0,
        1,
    ),
)
def test_what_cannot_keep_its_function_is_refused_by_name(before, changes, words):
    with pytest.raises(InputError, match=words):
        programs(before, changes)
