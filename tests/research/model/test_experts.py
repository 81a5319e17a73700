import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
import small

import treadle
from treadle.research.huggingface.families import from_settings, to_settings

ONE = {"model": {"layers": 1, "experts": 4, "top_k": 1, "balance_loss": 0, "scan": False}}


@pytest.mark.slow
def test_a_lone_gate_lets_the_router_learn_from_the_loss():
    def router_gradient(changes):
        program = small.program(ONE | changes)
        batch = jax.device_put(small.batch(program.config), program.batch_sharding)
        return np.abs(program.gradients(program.initialize()["weights"], batch)[1]["layers.mlp.router"]).max()

    assert router_gradient({}) > 1e-4 > 1e-7 > router_gradient({"model.normalize_gates": True})


def test_an_import_keeps_mixtrals_lone_gate_and_a_new_one_is_no_mixtral():
    model, context = from_settings(models.MIXTRAL | {"num_experts_per_tok": 1})
    assert model.gates_sum_to_one and to_settings(model, context)["num_experts_per_tok"] == 1
    new = treadle.Config(model=model).override({"model.normalize_gates": None, "model.window": None}).model
    assert to_settings(new, context)["norm_topk_prob"] is False


@pytest.mark.slow
def test_in_bf16_the_router_tells_apart_what_bf16_cannot():
    program = small.program(ONE | {"precision": "bf16", "model.init_std": 0.02})
    weights = program.initialize()["weights"]
    weights["embed"] = jnp.ones_like(weights["embed"])
    # In bf16 these are all 1, and the first expert would win.
    weights["layers.mlp.router"] = jnp.ones_like(weights["layers.mlp.router"]).at[..., 2].add(2**-12)
    batch = jax.device_put(small.batch(program.config), program.batch_sharding)
    assert program.gradients(weights, batch)[1]["layers.mlp.expert_load"].tolist() == [[0, 0, 4, 0]]
