"""`model.mask`, by which tokens move which predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import small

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
        ("prefix", False, 4, EARLIER | both_in(0, 1, 2, 3)),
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
