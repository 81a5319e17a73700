import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
import small
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.experiments.examples.recurrent import Recurrent
from treadle.parallel.regions.mask import ancestors
from treadle.research.inference.language_model import LanguageModel
from treadle.research.inference.passes import Passes
from treadle.research.inference.prompts import encode_pair

BYTES = load_tokenizer("byte")
CONTEXT = 96
LONG = {"max_position_embeddings": CONTEXT, "n_positions": CONTEXT}
SETTINGS = {"llama": models.LLAMA, "gpt2": models.GPT2, "mixtral": models.MIXTRAL}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def write(name):
        settings = {key: LONG.get(key, value) for key, value in SETTINGS[name].items()}
        return models.write_model(tmp_path_factory.mktemp(name), settings)

    return functools.cache(write)


@pytest.fixture(scope="module")
def lm(folder):
    return treadle.load(folder("llama"))


def requests(seed=0, questions=21):
    """Questions with one to five choices, short and long, in no order. Some choices are one token."""
    random, pairs = np.random.default_rng(seed), []
    for _ in range(questions):
        context, most = random.integers(256, size=random.integers(1, 60)).tolist(), random.choice([1, 9, 36])
        sizes = random.integers(most, size=random.integers(1, 6)) + 1
        pairs += [(context, random.integers(256, size=size).tolist()) for size in sizes]
    return [pairs[at] for at in random.permutation(len(pairs))]


def by_logits(lm, pairs):
    """Each request by a plain forward pass of its own."""
    rows = [[*before, *after][-lm.context - 1 : -1] for before, after in pairs]
    logits = lm.logits([row + [0] * (lm.context - len(row)) for row in rows]).astype(np.float64)
    found = []
    for row, own, (_, after) in zip(rows, logits, pairs, strict=True):
        shares = log_softmax(own[len(row) - len(after) : len(row)], -1)
        total = shares[np.arange(len(after)), after].sum()
        found.append((pytest.approx(total, abs=2e-4), shares.argmax(-1).tolist() == list(after)))
    return found


def with_greedy_choices(lm, pairs):
    """Also what greedy decoding writes after some contexts, and that with a wrong start."""
    contexts = [before for before, _ in pairs[:8]]
    written = [each.tokens for each in lm.sample(contexts, max_tokens=20, temperature=0)]
    wrong = [[(each[0] + 1) % 256, *each[1:]] for each in written]
    return [*pairs, *zip(contexts, written, strict=True), *zip(contexts, wrong, strict=True)]


def test_scores_are_those_of_a_forward_pass_for_each_request(lm, monkeypatch):
    forks, fork = [], Passes.fork
    monkeypatch.setattr(Passes, "fork", lambda *given: forks.append(1) or fork(*given))
    pairs = requests()
    found = lm.score(pairs)
    assert found == by_logits(lm, pairs) and forks
    assert {type(each) for pair in found for each in pair} == {float, bool}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "overrides"),
    [
        ("gpt2", 8, {"mesh.fsdp": 2, "mesh.tensor": 2, "model.scan": False}),
        ("mixtral", 4, {"mesh.expert": 2, "mesh.stage": 2, "batch_size": 8}),
    ],
)
def test_scores_and_greedy_flags_are_the_same_on_a_mesh(folder, name, devices, overrides):
    one = treadle.load(folder(name))
    pairs = with_greedy_choices(one, requests(1, 12))
    with models.devices(devices):
        found = treadle.load(folder(name), overrides).score(pairs)
    assert found == by_logits(one, pairs) and sum(greedy for _, greedy in found) >= 8


@given(st.lists(st.integers(0, 3), min_size=12, max_size=12), st.sampled_from([None, 1, 3]))
def test_a_token_of_a_tree_sees_its_own_text_alone(retreats, window):
    path, positions, expected = [], [], np.zeros((12, 12), bool)
    for at, back in enumerate(retreats):
        path = [*path[: max(0, len(path) - back**2 // 3)], at]
        positions.append(len(path) - 1)
        expected[at, path[-(window or 12) :]] = True
    np.testing.assert_array_equal(ancestors(jnp.array([positions]), window)[0, 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("first", [{"window": 5, "sinks": True, "score_cap": 2}, {"mixer": "delta"}])
def test_every_mixer_reads_a_context_once_and_keeps_its_choices_apart(first, monkeypatch):
    program = small.program({"seq_len": 96, "model.pattern": [first, {"mixer": "latent", "window": 40}]})
    random = np.random.default_rng(0)
    weights = program.initialize()["weights"]
    weights = {name: x + random.normal(0, 0.2, x.shape).astype(x.dtype) for name, x in weights.items()}
    lm = LanguageModel("mixed", program, BYTES, weights, source=None)
    forks, fork = [], Passes.fork
    monkeypatch.setattr(Passes, "fork", lambda *given: forks.append(1) or fork(*given))
    contexts = [random.integers(small.VOCAB, size=size).tolist() for size in (1, 9, 30, 45)]
    pairs = [
        (each, random.integers(small.VOCAB, size=n).tolist()) for each in contexts for n in (2, 1, 9, 17)
    ]
    assert lm.score(pairs) == by_logits(lm, pairs)
    assert bool(forks) == ("mixer" in first)  # A recurrence cannot follow a tree.


class Running(nnx.Module):
    """Mixes all earlier tokens, knows no documents and keeps no state."""

    def __init__(self, vocab_size, rngs):
        self.embed = nnx.Param(jax.random.normal(rngs.params(), (vocab_size, 8)))
        self.out = nnx.Linear(8, vocab_size, rngs=rngs)

    def __call__(self, tokens, context):
        return self.out(jnp.sin(jnp.cumsum(self.embed[...][tokens], axis=1)))


@dataclass(frozen=True)
class RunningConfig:
    vocab_size: int | None = None

    def build(self, rngs):
        return Running(self.vocab_size, rngs)


class Smear(treadle.Block):
    """Its fault is hidden until its gate, which starts at zero, is trained."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.gate = nnx.Param(jnp.zeros(()))

    def __call__(self, x, context):
        return super().__call__(x + self.gate[...] * jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1], context)


@dataclass(frozen=True)
class Smeared:
    def build(self, config, rngs):
        return Smear(config, rngs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cached"),
    [
        ({"model.pattern": [{"block": Recurrent()}], "model.layers": 1, "mesh.data": 2}, True),
        ({"model.block": Smeared()}, False),
        ({"model": RunningConfig(small.VOCAB)}, False),
    ],
)
def test_a_model_of_the_user_s_own_is_scored_rightly_as_its_weights_change(changes, cached):
    with models.devices(2):
        program = small.program({"seq_len": 48} | changes)
    weights = program.network.initialize(jax.random.key(0))
    weights = jax.device_put(weights, {name: each.sharding for name, each in program.network.weights.items()})
    lm = LanguageModel("own", program, BYTES, lambda: weights, source=None)
    random = np.random.default_rng(0)
    contexts = [random.integers(small.VOCAB, size=size).tolist() for size in (30, 28, 31)]
    pairs = [
        (each, random.integers(small.VOCAB, size=size).tolist())
        for each in contexts
        for size in (2, 5, 3, 17)
    ]
    pairs += [(contexts[0][:size], [size, 7]) for size in (1, 4, 9)]
    before = lm.score(pairs)
    weights = {name: x + random.normal(0, 0.2, x.shape).astype(x.dtype) for name, x in weights.items()}
    assert before != lm.score(pairs) == by_logits(lm, pairs)
    assert lm._generator.check(weights) == cached


@pytest.mark.slow
def test_a_long_context_is_refused_unless_it_may_lose_its_start(lm):
    pairs = [(list(range(200)), [1, 2, 3]), ([5], [7] * CONTEXT), (list(range(CONTEXT)), [4])]
    assert lm.score(pairs, truncate=True) == by_logits(lm, pairs)
    assert lm.score(pairs[1:]) == by_logits(lm, pairs[1:])
    with pytest.raises(treadle.InputError, match=r"request 0\. It needs a context of 202 .* seq_len=202"):
        lm.score(pairs)


@pytest.mark.slow
def test_text_and_ids_mix_and_an_empty_context_starts_a_document(lm):
    found = lm.score([("ab ", "c"), (np.array([97, 98]), " c"), ("ab", (32, 99)), ("", "c"), ([256], [99])])
    assert found[0] == found[1] == found[2] != found[3] == found[4]
    assert lm.score([]) == []


@given(*[st.text("aé \n", min_size=1)] * 2)
def test_splitting_a_pair_loses_no_text(context, continuation):
    before, after = encode_pair(context, continuation, BYTES)
    assert BYTES.decode(after) == context[len(context.rstrip()) :] + continuation
    assert BYTES.decode(before) == (context.rstrip() or "<|endoftext|>")


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (("a ", ""), "request 1. The continuation is empty"),
        (([1], []), "continuation is empty"),
        ("ab", "list of pairs"),
        (("a", None), "neither text nor token ids"),
        (([1.5], "a"), "neither text nor token ids"),
        (([257], [1]), "257 is outside"),
        (("a", "\udcff"), "UTF-8"),
        (("a", "b" * 97), "97 tokens, and the model's context is 96"),
    ],
)
def test_a_bad_request_is_refused_by_its_number(lm, request_, message):
    with pytest.raises(treadle.InputError, match=message):
        lm.score([("a", "b"), request_])
