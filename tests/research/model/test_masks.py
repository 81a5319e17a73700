"""`model.mask`, by which tokens move which predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import small

import treadle
from treadle.errors import InputError
from treadle.research.huggingface.families import to_settings
from treadle.research.objectives.objective import Model

TOKENS = np.array([3, 4, 5, 6, 0, 7, 8, 9])  # Two documents.
WEIGHTS = np.array([0, 0, 1, 1, 0, 0, 1, 1])
DOCUMENT, PLACE = np.array([0] * 5 + [1] * 3), np.arange(8)
EARLIER, SAME = PLACE[:, None] >= PLACE, DOCUMENT[:, None] == DOCUMENT


def both_in(*places):
    return np.isin(PLACE, places) & np.isin(PLACE, places)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "packed", "prefix", "expected"),
    [
        ("full", True, None, SAME),
        ("prefix", True, None, SAME & EARLIER | both_in(0, 1, 2) | both_in(5, 6)),
        pytest.param("prefix", False, 4, EARLIER | both_in(0, 1, 2, 3), marks=pytest.mark.soak),
    ],
)
def test_a_token_sees_what_the_mask_says(mask, packed, prefix, expected):
    program = small.program({"model.mask": mask, "model.layers": 1})

    # Each token has an id of its own, so the gradient of the table says which were seen.
    def sums(table, weights):
        model = Model(program.network, weights | {"embed": table}, jnp.arange(1), jnp.int32(0), packed, None)
        lengths = prefix and jnp.array([prefix])
        return model(TOKENS[None], None, WEIGHTS[None], prefix=lengths).hidden[0, :, 0]

    weights = program.initialize()["weights"]
    with program.network.tracing():
        moves = jax.jit(jax.jacobian(sums))(weights["embed"], weights)
    np.testing.assert_array_equal(np.abs(moves[:, TOKENS]).sum(-1) > 0, expected)


def test_what_assumes_a_causal_model_refuses_another():
    full = runs.config("unread", {"model.mask": "full", "model.vocab_size": 257})
    with pytest.raises(InputError, match="would see the one that it predicts"):
        full.check_can_begin()
    with pytest.raises(InputError, match=r"has no model\.mask"):
        to_settings(full.model, 16)
    with pytest.raises(InputError, match="DeltaNet cannot see ahead"):
        full.override({"model.mixer": "delta"})


@pytest.mark.slow
@pytest.mark.soak
def test_a_prefix_model_writes_what_its_training_pass_would_predict(tmp_path):
    changes = {"model.mask": "prefix", "model.layers": 2, "model.init_std": 0.5}
    with treadle.Trainer(
        runs.config(runs.write_text(tmp_path / "text.txt"), changes), tmp_path / "run"
    ) as trainer:
        prompts, network = [[5], [1, 2, 3, 4, 9, 8]], trainer.program.network
        samples = trainer.lm.sample(prompts, max_tokens=5, temperature=0)
        with pytest.raises(InputError, match="cannot score"):
            trainer.lm.score([("a", "b")])

    @jax.jit
    def likeliest(weights, tokens, length):
        model = Model(network, weights, jnp.arange(1), jnp.int32(256), False, None)
        return model(tokens[None], prefix=length[None]).logits[0].argmax(-1)

    for prompt, sample in zip(prompts, samples, strict=True):
        with network.tracing():
            expected = likeliest(
                trainer.state["weights"], np.array(prompt + sample.tokens), np.int32(len(prompt))
            )
        assert sample.tokens == expected[len(prompt) - 1 : -1].tolist()
