"""The mechanisms mixed in one decoder. Each family's own arithmetic is held to transformers' elsewhere."""

import functools
import math

import jax
import numpy as np
import pytest
import small
from soaks import in_ci

import treadle
from treadle.research.model.context import Context, context_for
from treadle.research.model.runtime.network import Network

MIXED = {
    "layers": 4,
    "pattern": [
        {"mixer": "delta", "norm_place": "both", "experts": 0, "activation": "geglu", "clamp": None},
        {"mixer": "latent", "window": 9, "parallel": True},
    ],
    "delta": {"heads": 8, "key_heads": 4, "value_width": 4},
    "latent": {"query_rank": 12, "value_width": 6},
    "sinks": True,
    "score_cap": 2,
    "attention_gate": True,
    "yarn.original_length": 64,
    "experts": 8,
    "mlp_width": 16,
    "clamp.limit": 1,
    "router": {"score": "sigmoid", "groups": 4, "top_groups": 2, "balance_rate": 0.01, "bias": True},
    "shared.gate": True,
    "logit_cap": 3,
    "scale_embeddings": True,
}
PLAIN = {"qk_norm": "whole", "norm_place": "after", "rope_share": 0.5, "sinks": True, "attention_gate": True}


def network(**model):
    config = treadle.recipe("tiny").override(small.SETTINGS).override({"model": model})
    return Network(config.model, jax.sharding.Mesh(jax.devices()[:1], ("data",)))


@pytest.fixture(scope="module")
def mixed():
    program = small.program({"model": MIXED | {"layers": 2}})
    return program.network, program.initialize()["weights"]


def experiment(model):
    options = MIXED | {"multi_token": {}} if model == "mixed" else PLAIN
    if model == "mixed":  # DeltaNet norms outputs that may be near 0, which would magnify their rounding.
        options["norm_eps"] = 1e-2
    return {"model": options, "data.pack": True, "steps": 4, "model.dropout": 0.1}


@functools.cache
def on_one_device(model):
    return small.train(small.program(experiment(model)), masked=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh"),
    in_ci(
        [
            ("mixed", {"expert": 2, "context": 2, "tensor": 2}),
            ("mixed", {"stage": 2, "data": 2, "fsdp": 2}),
            ("plain", {"context": 2, "tensor": 2}),
        ],
        1,
    ),
    ids=str,
)
def test_a_mesh_trains_them_as_one_device_does(model, mesh):
    _, expected, expected_rows = on_one_device(model)
    layout = {"mesh": mesh, "microbatches": 2, "model.remat": "full"}
    _, moments, rows = small.train(small.program(experiment(model) | layout), masked=True)
    for name in (name for name in expected if ".mu." in name):
        assert small.relative_error(moments[name], expected[name]) < 1e-5, name
    for name in {"loss", "balance_bias_max", "multi_token_loss_mean"} & rows[0].keys():
        assert [row[name] for row in rows] == pytest.approx([row[name] for row in expected_rows], abs=1e-4)


@pytest.mark.slow
def test_packed_documents_get_the_logits_that_they_would_alone(mixed):
    (model, weights), random = mixed, np.random.default_rng(0)
    documents = [
        [*random.integers(1, small.VOCAB, size - 1), 0] for size in (2, 70, 1, 55, 12)
    ]  # Across chunks.
    rows = np.array([np.concatenate(documents), *(each + [1] * (140 - len(each)) for each in documents)])
    with model.tracing():
        logits = jax.jit(lambda end: model(weights, rows, context_for(rows, model.compute, end)).logits)
        packed, unpacked = logits(0)[0], logits(-1)
    expected = np.concatenate([row[: len(each)] for row, each in zip(unpacked[1:], documents, strict=True)])
    np.testing.assert_allclose(packed, expected, atol=2e-5)
    assert np.abs(unpacked[0, 2:] - expected[2:]).max() > 0.01


@pytest.mark.slow
def test_the_cache_gives_the_full_passs_logits_however_the_tokens_come(mixed):
    (model, weights), first = mixed, np.array([[0], [3]])  # The second row starts with padding.
    tokens = np.random.default_rng(0).integers(small.VOCAB, size=(2, 80))

    @jax.jit
    def advance(cache, tokens, slots):
        bound = model.bind(weights)
        where = (jax.numpy.maximum(slots - first, 0), jax.numpy.where(slots < first, 0, first))
        context = Context(*where, cache={bound.module: cache}, compute=model.compute)
        return model.predict(bound, tokens, context).logits, context.cache[bound.module]

    with model.tracing():
        cache, parts = jax.jit(lambda: model.module(weights).new_cache(2, 80, np.float32))(), []
        for slots in np.split(np.arange(80), [1, 2, 78, 79]):
            logits, cache = advance(cache, tokens[:, slots], slots)
            parts.append(logits)
        bare = np.stack([tokens[0], np.roll(tokens[1], -3)])
        whole = jax.jit(lambda: model(weights, bare, context_for(bare, model.compute)).logits)()
    found = np.concatenate(parts, 1)
    np.testing.assert_allclose(found[0], whole[0], atol=2e-5)
    np.testing.assert_allclose(found[1, 3:], whole[1, :-3], atol=2e-5)


@pytest.mark.parametrize(("mixer", "numbers"), [("latent", 16 + 4), ("delta", 0)])
def test_a_token_adds_only_its_latent_to_the_cache_or_nothing(mixer, numbers):
    model = network(mixer=mixer, layers=1)

    def size(slots):
        cache = jax.eval_shape(
            lambda weights: model.module(weights).new_cache(1, slots, float), model.abstract
        )
        return sum(math.prod(each.shape) for each in jax.tree.leaves(cache))

    assert size(11) - size(10) == numbers


@pytest.mark.parametrize(
    ("model", "matrices", "mixing"),
    [
        # Width 32, four heads of 8, and 100 tokens. The latent has 16 features and 4 more for RoPE.
        ({"mixer": "latent"}, 32 * 48 + 32 * 20 + 2 * 16 * 32 + 32 * 32, 2 * 4 * (12 + 8) * 50),
        ({"mixer": "delta"}, 5 * 32 * 32 + 2 * 32 * 4, 6 * 4 * 8 * 8 + 2 * 4 * 96),
        ({"experts": 8, "shared": {}}, 4 * 32 * 32 + 32 * 8 + 2 * 3 * 32 * 48, 4 * 32 * 50),
        ({"multi_token": {}}, 8 * 32 * 32 + 64 * 32 + 3 * 32 * 48 + 32 * small.VOCAB, 2 * 4 * 32 * 50),
    ],
    ids=["latent", "delta", "shared", "multi_token"],
)
def test_flops_are_those_of_the_formula(model, matrices, mixing):
    mlp_and_head = 3 * 32 * 48 + 32 * small.VOCAB
    assert network(layers=1, **model).flops_per_token(100) == 6 * (matrices + mlp_and_head) + 3 * mixing


@pytest.mark.slow
def test_a_mechanism_leaves_the_other_first_weights_as_the_baseline_has_them():
    def first(**model):
        return jax.jit(network(layers=1, **model).initialize)(jax.random.key(0))

    baseline = first()
    for model in ({"mixer": "delta"}, {"attention_gate": True, "sinks": True, "multi_token": {}}):
        found = first(**model)
        for name in (name for name in baseline if "mixer" not in model or ".attention." not in name):
            np.testing.assert_array_equal(found[name], baseline[name], name)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{}, {"tensor": 2}], ids=str)
def test_the_chunked_loss_is_that_of_the_capped_logits(mesh, monkeypatch):
    monkeypatch.setattr("treadle.parallel.regions.vocabulary.CHUNK_LOGITS", 2000)
    program = small.program({"model": {"layers": 1, "logit_cap": 0.5}, "mesh": mesh})
    model, weights, batch = program.network, program.initialize()["weights"], small.batch(program.config)

    def loss(weights):
        prediction = model(weights, batch["inputs"], context_for(batch["inputs"], model.compute))
        shares = jax.nn.log_softmax(0.5 * jax.numpy.tanh(prediction.hidden @ weights["head"].T / 0.5))
        return -(shares * jax.nn.one_hot(batch["targets"], small.VOCAB)).sum(-1).mean()

    found = program.gradients(weights, jax.device_put(batch, program.batch_sharding))
    with model.tracing():
        expected = jax.jit(jax.value_and_grad(loss))(weights)
    assert float(found[0]) == pytest.approx(float(expected[0]), rel=1e-6)
    assert all(small.relative_error(found[1][name], expected[1][name]) < 1e-5 for name in weights)


@pytest.mark.slow
def test_multi_token_prediction_learns_cannot_peek_and_stays_out_of_the_logged_loss():
    changes = {"model.layers": 1, "steps": 60, "optim.lr": 1e-2}
    plain = small.train(small.program(changes | {"steps": 1}))[2]
    rows = small.train(small.program(changes | {"model.multi_token.depth": 2}))[2]
    assert rows[0]["loss"] == pytest.approx(plain[0]["loss"], rel=1e-6)
    # The next token is one of two, or else a separator, so no honest loss is below that of a coin.
    assert math.log(2) < rows[-1]["multi_token_loss_min"] <= rows[-1]["multi_token_loss_max"] < 2.2
    assert rows[0]["multi_token_loss_min"] > 3.5


@pytest.mark.soak
@pytest.mark.slow
def test_the_bias_evens_out_the_experts_without_a_loss():
    def excess(rate):
        model = {"layers": 1, "experts": 8, "balance_loss": 0, "init_std": 0.3}
        model["router"] = {"score": "sigmoid", "balance_rate": rate}
        rows = small.train(small.program({"model": model, "steps": 60}))[2]
        return np.mean([row["expert_load_max"] - 1 for row in rows[-10:]])

    assert excess(0.01) < excess(0) / 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"latent.rank": 8}, "Set model.mixer=latent"),
        (
            {"mixer": "delta", "delta.key_heads": 3},
            "model.delta.key_heads=3 does not divide model.delta.heads=4",
        ),
        ({"mixer": "latent", "latent.rope_width": 3}, "model.latent.rope_width"),
        ({"rope_share": 0.1}, "not 3. Set model.head_width or model.rope_share"),
        ({"yarn": {}, "rope_linear": 2}, "model.rope_linear and model.yarn both"),
        ({"longrope.short": [1.0]}, "each need 16 numbers"),
        ({"clamp": {}, "activation": "gelu"}, "model.clamp is for SwiGLU"),
        ({"experts": 8, "router.groups": 3}, "model.router.groups=3"),
        ({"experts": 8, "top_k": 3, "router.groups": 4}, "model.router.top_groups=1"),
        ({"pattern": [{"logit_cap": 5}]}, "same for the whole model"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.recipe("tiny").override({"model": model})


def test_a_mesh_that_does_not_divide_deltanets_heads_is_refused():
    with pytest.raises(treadle.InputError, match=r"mesh\.tensor=4 does not divide the 2 key"):
        small.program({"model": {"mixer": "delta", "delta.key_heads": 2}, "mesh.tensor": 4})
