"""Episodes of several turns, held to a full pass over each one's final text."""

import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from bigram import Bigram
from flax import nnx
from soaks import in_ci

import treadle
from treadle.data.sampling.batches import NextTurn
from treadle.experiments.examples import recurrent
from treadle.research.inference import turns
from treadle.research.inference.generation import Continuation, Generator
from treadle.research.inference.sampling import Sampling, keys_for, log_probability
from treadle.research.model.context import context_for
from treadle.research.training.placement import Placement

CONTEXT, IDS, ENDS = 96, 40, {0, 1, 2, 3}
SMALL = {"vocab_size": IDS, "layers": 1, "width": 32, "heads": 2, "mlp_width": 32}


class Script:
    """It answers up to three times, with tokens that the episode fixes, each after `delay(number)` looks."""

    def __init__(self, prompts, delay):
        self.texts, self.delay = [list(prompt) for prompt in prompts], delay
        self.scores, self.turns = [{} for _ in prompts], [0] * len(prompts)
        self.due, self.ended = {}, []

    def hear(self, number, turn):
        text = self.texts[number]
        assert turn.prompt == text
        self.scores[number] |= dict(enumerate(turn.log_probabilities, len(text)))
        text += turn.tokens
        self.turns[number] += 1
        self.due[number] = self.delay(number)

    def answers(self, *, wait):
        passed = min(self.due.values()) if wait else 0
        ready = [number for number, left in self.due.items() if left <= passed]
        self.due = {number: left - passed - 1 for number, left in self.due.items() if left > passed}
        return {number: self.answer(number) for number in ready}

    def answer(self, number):
        draw, text = random.Random(f"{number} {self.turns[number]}"), self.texts[number]
        tokens = [draw.randrange(IDS) for _ in range(draw.choice([0, 3, 8, 19, 37]))]
        room = CONTEXT + 1 - len(text) - len(tokens)
        if self.turns[number] > number % 4 or room < 1:
            self.ended.append(number)
            return None
        text += tokens
        return NextTurn(tokens, min(room, 20))


class Played:
    def __init__(self, changes, devices=1):
        config = treadle.recipe("tiny").override({"seq_len": CONTEXT, "batch_size": 8} | changes)
        self.network = network = Placement(config, jax.devices()[:devices]).network
        draw = np.random.default_rng(0)
        self.weights = {
            name: jax.device_put(draw.normal(x.role == "gain", 0.25, x.shape).astype(x.dtype), x.sharding)
            for name, x in network.weights.items()
        }
        self.how = {"context": CONTEXT, "vocab_size": IDS, "options": {}}
        self.how["measure"] = lambda logits, tokens, settings: log_probability(logits, tokens)
        self.generator = turns.TurnGenerator(network, **self.how)
        self.prompts = [draw.integers(IDS, size=size).tolist() for size in (1, 30, 5, 70)]
        self.prompts = [prompt for prompt in self.prompts for _ in range(3)]

    def first_turns(self):
        keys = keys_for(self.prompts, 0)
        return [Continuation(prompt, key, 20, ENDS) for prompt, key in zip(self.prompts, keys, strict=True)]

    def __call__(self, delay=lambda number: 0, rows=8):
        script = Script(self.prompts, delay)
        given = {"batch_size": rows, "hear": script.hear, "answers": script.answers}
        self.generator.write(self.weights, self.first_turns(), Sampling(), **given)
        assert sorted(script.ended) == list(range(len(self.prompts)))
        return script

    def check(self, script, switch=0):
        """Up to `switch` tokens, a text is short, as LongRoPE sees it."""

        @jax.jit
        def logs(weights, tokens):
            return jax.nn.log_softmax(
                self.network(weights, tokens, context_for(tokens, self.network.compute)).logits
            )

        tokens = np.array([(text + [0] * CONTEXT)[:CONTEXT] for text in script.texts])
        with self.network.tracing():
            expected = np.array(logs(self.weights, tokens))
            if switch:
                expected[:, :switch] = logs(self.weights, tokens[:, :switch])
        assert max(script.turns) > 2 and max(map(len, script.texts)) > 80
        for row, (text, scores) in enumerate(zip(script.texts, script.scores, strict=True)):
            wanted = [expected[row, at - 1, text[at]] for at in scores]
            np.testing.assert_allclose(list(scores.values()), wanted, atol=2e-4)


@pytest.fixture(scope="module")
def play():
    return Played({"model": SMALL | {"window": 24}})


def test_each_token_is_drawn_from_the_models_view_of_the_whole_episode(play):
    play.check(play())


def test_when_answers_come_changes_no_bit(play):
    prompt = play()
    for seed in range(3):
        draw = random.Random(seed)
        late = play(lambda number: draw.randrange(6))  # noqa: B023
        assert (late.texts, late.scores) == (prompt.texts, prompt.scores) and late.ended != prompt.ended


def test_no_episode_waits_for_a_slow_one_though_rows_are_fewer(play):
    assert play(lambda number: 1000 * (number == 0)).ended[-1] == 0


def test_a_token_is_read_once_and_a_groups_prompt_once(play, monkeypatch):
    compiled, counted = play.generator._compiled(True), []
    read, loop = compiled.read, compiled.loop

    def counting_read(weights, cache, rows, tokens, start, lengths):
        counted.append((lengths - 1 - start).clip(0, tokens.shape[1]).sum())
        return read(weights, cache, rows, tokens, start, lengths)

    def counting_loop(weights, cache, rows, settings):
        cache, results = loop(weights, cache, rows, settings)
        counted.append((results[0] - rows.start_B).sum())
        return cache, results

    monkeypatch.setattr(compiled, "read", counting_read)
    monkeypatch.setattr(compiled, "loop", counting_loop)
    once = sum(len(text) - 1 for text in play().texts)
    assert once - 2 * 29 - 2 * 69 <= sum(counted) <= once - 2 * 29


@pytest.mark.soak
def test_a_first_turn_is_what_plain_generation_writes(play):
    generator, drafts = Generator(play.network, **play.how), play.first_turns()
    generator.write(generator.prepare(play.weights), drafts, Sampling())
    for draft, text in zip(drafts, play().texts, strict=True):
        assert text[: len(draft.prompt + draft.tokens)] == draft.prompt + draft.tokens


class Counting(nnx.Module):
    """Adds the mean of the text so far. Its cache counts slots for all rows at once, as turns cannot."""

    def __call__(self, x, context):
        held, filled = context.cache[self] if context.cache else (jnp.zeros_like(x), 0)
        held = jax.lax.dynamic_update_slice_in_dim(held, x, filled, 1)
        ago = filled + jnp.arange(x.shape[1])[:, None] - jnp.arange(held.shape[1])
        seen = (ago >= 0) & (ago <= context.positions[..., None])
        if context.cache:
            context.cache[self] = held, filled + x.shape[1]
        return x + seen / seen.sum(-1, keepdims=True) @ held

    def new_cache(self, rows, slots, dtype):
        return jnp.zeros((rows, slots, SMALL["width"]), dtype), jnp.zeros((), int)


@dataclass(frozen=True)
class CountingBlock:
    def build(self, config, rngs):
        block = Counting()
        block.unused = nnx.Param(jnp.zeros(2))
        return block


LONGROPE = {"short": [1] * 8, "long": [4] * 8, "original_length": 40}
CASES = [
    ("recurrent, on a mesh", {"model": SMALL | {"mixer": "delta"}, "mesh": {"data": 2, "fsdp": 2}}, 4, True),
    ("longrope", {"model": SMALL | {"longrope": LONGROPE}}, 1, True),
    ("no cache", {"model": Bigram(IDS)}, 1, False),
    ("a cache of the user's", {"model": SMALL | {"block": recurrent.Recurrent()}}, 1, True),
    ("one that cannot pause", {"model": SMALL | {"block": CountingBlock()}}, 1, False),
    ("latent", {"model": SMALL | {"mixer": "latent"}, "mesh.tensor": 2}, 2, True),
    ("experts", {"model": SMALL | {"experts": 4, "top_k": 2}, "mesh.expert": 2}, 2, True),
    ("stages", {"model": SMALL | {"layers": 2, "scan": True}, "mesh": {"stage": 2, "data": 2}}, 4, True),
    ("context", {"model": SMALL, "mesh": {"context": 2, "fsdp": 2}}, 4, True),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes", "devices", "cached"), in_ci(CASES, 0), ids=[x[0] for x in CASES])
def test_any_model_on_any_mesh_plays_by_its_full_pass(name, changes, devices, cached):
    with models.devices(devices):
        play = Played(changes, devices)
        script = play(lambda number: number % 3)
        play.check(script, switch=40 if name == "longrope" else 0)
        assert play.generator._check(play.weights) == cached
        assert play().scores == script.scores
