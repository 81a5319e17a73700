import functools
import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest

import treadle
from treadle.research.inference import generation
from treadle.research.inference.generation import first_seen
from treadle.research.inference.passes import Passes
from treadle.research.inference.sampling import Sampling, below, choose, keys_for

SETTINGS = {
    "llama": models.LLAMA,
    "gpt2": models.GPT2 | {"tie_word_embeddings": False},
    "mixtral": models.MIXTRAL,
}
PROMPTS = ["W", "The weaver", "A prompt that is longer than the 32 positions"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: models.write_model(tmp_path_factory.mktemp(name), SETTINGS[name]))


@pytest.fixture(scope="module")
def lm(folder):
    return treadle.load(folder("llama"))


def greedy(lm, prompt, count):
    """A whole forward pass for each token, on at most the last 32."""
    ids = lm.tokenizer.encode(prompt)
    for _ in range(count):
        start = next(start for start in range(0, len(ids), 16) if len(ids) - start <= 32)
        ids.append(int(lm.logits([(ids[start:] + [0] * 32)[:32]])[0, len(ids) - start - 1].argmax()))
    new = ids[len(prompt) :]
    return new[: [*new, 256].index(256)]


def generated(lm, prompts, count, stops=(256,)):
    rows = [lm.tokenizer.encode(prompt) for prompt in prompts]
    return lm._generator(lm.weights, rows, max_tokens=count, sampling=Sampling(0), stops=stops, seed=0)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("llama", {}),
        pytest.param("gpt2", {"mesh.stage": 2, "mesh.context": 2}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"mesh.tensor": 2, "mesh.expert": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_cache_gives_what_whole_forward_passes_give(name, mesh, folder, monkeypatch):
    monkeypatch.setattr(generation, "CHUNK", 16)
    lm, prompts = treadle.load(folder(name)), [*PROMPTS, "Warp and weft"]
    expected = [greedy(lm, prompt, 36) for prompt in prompts]
    assert len({token for row in expected for token in row}) > 8
    with models.devices(4 if len(mesh) > 1 else 1):
        assert generated(treadle.load(folder(name), mesh), prompts, 36) == expected


@pytest.mark.slow
def test_a_row_ends_at_a_stop_and_the_others_go_on(lm, monkeypatch):
    monkeypatch.setattr(generation, "CHUNK", 16)
    prompts = ["A prompt of thirty-one letters.", "W"]
    long, short = (greedy(lm, prompt, 30) for prompt in prompts)
    assert len(short) == 30 and long[0] not in short
    assert generated(lm, prompts, 30, stops=[long[0], 256]) == [[], short]


def test_a_sample_depends_on_its_seed_and_prompt_and_not_on_other_prompts(lm):
    sample = functools.partial(lm.generate, max_tokens=30, truncate=True)
    first = sample(["W", "W", PROMPTS[2]])
    assert first[0] != first[1]
    assert first == sample(["W", "W", PROMPTS[2]]) != sample(["W", "W", PROMPTS[2]], seed=1)
    assert sample([PROMPTS[2], "Other", "W"])[::2] == [first[2], first[0]]


@pytest.mark.slow
def test_each_prompt_has_its_own_limit_and_stop_strings_and_streams(lm):
    prompts, pieces = ["W", "Other", PROMPTS[2]], ["", "", ""]

    def on_text(number, text):
        pieces[number] += text

    whole = lm.sample(prompts, max_tokens=30, truncate=True)
    stop = next(each for each in whole[0].text[5:] if each != "\ufffd")
    cut = lm.sample(prompts, max_tokens=[30, 3, 30], stop=[[stop], [], []], on_text=on_text, truncate=True)
    assert (cut[0].text, cut[0].finish) == (whole[0].text.partition(stop)[0], "stop")
    assert (cut[1].tokens, cut[1].finish, cut[2].text) == (whole[1].tokens[:3], "length", whole[2].text)
    assert pieces == [each.text for each in cut]


@pytest.mark.slow
def test_samples_that_share_a_prompt_on_a_mesh_are_those_of_one_device_with_the_model_s_log_probabilities(
    folder, monkeypatch
):
    forks, fork = [], Passes.fork
    monkeypatch.setattr(Passes, "fork", lambda *given: forks.append(1) or fork(*given))
    prompts, options = (
        ["The weaver", "W", "Warp and weft"],
        {"max_tokens": 9, "temperature": 1.5, "top_p": 0.9},
    )
    one = treadle.load(folder("llama"), {"batch_size": 1})
    expected = one.sample([each for each in prompts for _ in range(5)], **options)
    assert not forks
    with models.devices(4):
        found = treadle.load(folder("llama"), {"mesh.fsdp": 2}).sample(prompts, samples=5, **options)
    assert forks and len({each.text for own in found for each in own}) == 15
    for sample, same in zip((each for own in found for each in own), expected, strict=True):
        ids = sample.prompt_tokens + sample.tokens
        losses = models.losses(one, [ids + [0] * (32 - len(ids))])[0, : len(ids) - 1]
        assert sample.tokens == same.tokens
        assert sample.log_probabilities == pytest.approx(-losses[-len(sample.tokens) :], abs=1e-4)


@pytest.mark.slow
def test_the_loop_copies_neither_weights_nor_cache_and_a_replaced_weight_is_used(tmp_path, monkeypatch):
    settings = models.LLAMA | {"intermediate_size": 1024, "max_position_embeddings": 4096}
    lm = treadle.load(
        models.write_model(
            tmp_path, settings | {"num_hidden_layers": 6, "vocab_size": 8195, "tie_word_embeddings": True}
        )
    )
    found, jit = [], jax.jit

    def noting(function, **how):
        jitted = jit(function, **how)

        def call(*given):
            if "donate_argnums" in how and not found:
                found.append(jitted.lower(*given).compile().memory_analysis())
            return jitted(*given)

        return call if "compiler_options" in how else jitted

    monkeypatch.setattr(jax, "jit", noting)
    # JAX 0.10 drops the barrier that keeps the values of a single row in place.
    prompts = ["W"] if jax.__version_info__ >= (0, 12) else ["W", "X"]
    first = lm.sample(prompts, max_tokens=4000, stop=list(map(chr, range(128))), temperature=0)
    assert found[0].alias_size_in_bytes >= (cache := len(prompts) * 6 * 2 * 4096 * 16 * 4)
    assert found[0].temp_size_in_bytes < cache / 4  # Less than the layers' weights, or the table.
    lm.weights["layers.mlp.down.kernel"] *= -1
    assert lm.sample(prompts, max_tokens=4000, stop=list(map(chr, range(128))), temperature=0) != first


def test_outgrowing_the_context_is_told(lm, capsys):
    with pytest.raises(treadle.InputError, match=r"A prompt has 45 tokens.*seq_len=45"):
        lm.generate(["W", "W", PROMPTS[2]], max_tokens=30, temperature=0)
    lm.generate(["W", "W", "Prompts that are long"], max_tokens=30, temperature=0)
    assert "outgrew the model's context, so it went on from the last 17 to 32" in capsys.readouterr().err


@pytest.mark.parametrize("context", [1, 2, 7, 32])
def test_the_model_always_sees_more_than_half_of_its_context(context):
    seen = {length - first_seen(length, context) for length in range(context, 5 * context)}
    assert context / 2 < min(seen) <= max(seen) == context


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 2, 3]),
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(top_k=3), [0, 4, 2, 3]),
        (Sampling(top_p=0.6), [0, 4, 0, 3]),
        (Sampling(top_k=3, top_p=0.42), [0, 1, 0, 0]),
    ],
)
@pytest.mark.slow
def test_tokens_are_drawn_in_proportion_and_never_from_beyond_the_tokenizer(sampling, weights):
    logits = np.log(np.tile(np.float32([1, 4, 2, 3, 1000]), (4000, 1)))
    drawn = jax.jit(choose)(below(logits, 4), np.stack(keys_for([[1]] * 4000, 0)), 0, sampling.settings)
    shares = np.bincount(drawn, minlength=5) / 4000
    assert (shares > 0).tolist() == [weight > 0 for weight in [*weights, 0]]
    np.testing.assert_allclose(shares[:4], np.divide(weights, sum(weights)), atol=0.03)


def test_the_ends_that_a_generation_config_names_stop_the_text(lm, tmp_path):
    written = greedy(lm, "W", 8)
    models.write_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, written[3]]}))
    expected = lm.tokenizer.decode(written[: written.index(written[3])])
    assert treadle.load(tmp_path).generate("W", max_tokens=8, temperature=0) == expected


class Mixing(treadle.Block):
    def __call__(self, x, context):
        return super().__call__(x + jnp.cumsum(x, axis=1), context)


@dataclass(frozen=True)
class MixingConfig:
    def build(self, config, rngs):
        return Mixing(config, rngs)


@pytest.mark.slow
def test_a_block_that_mixes_tokens_by_itself_is_run_without_the_cache(folder):
    lm = treadle.load(folder("llama"), {"model.block": MixingConfig()})
    assert generated(lm, PROMPTS, 8) == [greedy(lm, prompt, 8) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"seed": -1}, "seed"),
        ("a", {"samples": 0}, "samples"),
        ([[257]], {}, "257 is outside"),
        ([1, 2], {}, "A prompt is text"),
        ([{"role": "user"}], {}, "A prompt is text"),
        ("\udcff", {}, "UTF-8"),
    ],
)
def test_bad_options_are_refused_by_name(lm, prompt, options, message):
    with pytest.raises(treadle.InputError, match=message):
        lm.generate(prompt, **options)
