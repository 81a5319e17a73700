from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small

from treadle.research.model.context import Compute, Ledger, context_for


@pytest.mark.parametrize("positions", [None, 16])
def test_packed_documents_get_the_logits_that_they_would_alone(positions):
    program = small.program({"model.learned_positions": positions})
    network, weights = program.network, program.initialize()["weights"]
    documents = [[5, 9, 3, 0], [7, 7, 2, 8, 1, 0], [4, 6]]
    alone = np.array([each + [1] * (12 - len(each)) for each in documents])

    @jax.jit
    def logits(tokens, separator):
        return network(weights, tokens, context_for(tokens, network.compute, separator)).logits

    rows = np.vstack([np.concatenate(documents), alone])
    unpacked = logits(rows, None)
    expected = np.concatenate([row[: len(each)] for row, each in zip(unpacked[1:], documents, strict=True)])
    np.testing.assert_allclose(logits(rows, 0)[0], expected, atol=1e-5)
    assert np.abs(unpacked[0, 4:] - expected[4:]).max() > 0.01


def test_dropout_drops_its_share_keeps_the_mean_and_differs_by_token_and_call():
    context = context_for(np.zeros((4, 8), int), Compute())
    ones = jnp.ones((4, 8, 256))
    assert context.dropout(ones, 0.25) is ones  # Outside training there are no keys.
    context = replace(context, ledger=Ledger(jax.random.split(jax.random.PRNGKey(0), (4, 8)), {}))
    first, second = context.dropout(ones, 0.25), context.dropout(ones, 0.25)
    assert float((first == 0).mean()) == pytest.approx(0.25, abs=0.02)
    assert float(first.mean()) == pytest.approx(1, abs=0.03)
    assert len(np.unique(np.concatenate([first, second]).reshape(64, -1), axis=0)) == 64


def test_dropout_follows_the_step_and_the_seed():
    program = small.program({"model.dropout": 0.5, "model.layers": 1})
    other = small.program({"model.dropout": 0.5, "model.layers": 1, "seed": 1})
    weights, batch = (
        program.initialize()["weights"],
        jax.device_put(small.batch(program.config), program.batch_sharding),
    )
    losses = [
        float(each.gradients(weights, batch, done)[0])
        for each, done in [(program, 0)] * 2 + [(program, 1), (other, 0)]
    ]
    assert losses[0] == losses[1] and len(set(losses)) == 3


@pytest.mark.soak
@pytest.mark.slow
def test_the_balance_loss_evens_out_the_experts_and_stays_out_of_the_logged_loss():
    def metrics(weight):
        changes = {"model": {"layers": 1, "experts": 8, "top_k": 1, "balance_loss": weight, "init_std": 0.3}}
        return small.train(small.program(changes | {"steps": 40, "optim.lr": 1e-2}))[2]

    free, balanced = metrics(0), metrics(1)
    assert balanced[1]["loss"] == pytest.approx(free[1]["loss"], rel=1e-6)  # The first loads are zero.
    assert balanced[0]["expert_load_mean"] == pytest.approx(1) and balanced[0]["expert_drops_max"] == 0
    excess = [np.mean([row["expert_load_max"] - 1 for row in rows[-10:]]) for rows in (free, balanced)]
    assert excess[1] < excess[0] / 2
