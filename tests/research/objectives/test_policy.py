"""The losses of GRPO and DPO score the model as generation runs it, and only rewards move it."""

import math

import jax
import models
import numpy as np
import pytest
import rollouts
import small
from scipy.special import log_softmax

import treadle
from treadle.research.objectives.grpo.config import Grpo
from treadle.research.objectives.grpo.loss import advantages
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Objective

slow = pytest.mark.slow
# Prompts have 2 to 9 tokens and completions up to 7, so texts lie on both sides of the switch and across it.
PHI3 = rollouts.MODEL | {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "vocab_size": 320,
    "original_max_position_embeddings": 8,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [3, 9, 20, 60]},
}
DEEPSEEK = rollouts.MODEL | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 4,
    "v_head_dim": 4,
    "first_k_dense_replace": 0,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 1,
    "topk_group": 1,
}


def constant(completion, record):
    return 0.1


def config_for(settings, folder, changes):
    files = rollouts.prepare(folder)
    models.write_model(folder / "model", settings)
    return rollouts.config(files, {"data.holdout": 0, "objective.iterations": 2} | changes)


@slow
def test_longrope_dropout_and_a_padded_vocabulary_leave_the_ratio_at_one(tmp_path):
    changes = {"model.dropout": 0.1, "objective.epsilon": 1e-3, "mesh.data": 2, "mesh.tensor": 2}
    config = config_for(PHI3, tmp_path, changes | {"batch_size": 16})
    with models.devices(4), treadle.Trainer(config, tmp_path / "run") as trainer:
        batch = trainer.batch()
        metrics = trainer.train(1)
    assert metrics["clipped"][1] == 0 < metrics["grad_norm"][1]
    under = batch["weights"] > 0
    assert (under[:, 7] & under[:, 8]).any() and batch["targets"].max() < 257

    with models.devices(1):
        logits = treadle.load(tmp_path / "model").logits(batch["inputs"][:, :8])
    drawn_from = log_softmax(logits[..., :257] / 0.8, -1)
    expected = np.take_along_axis(drawn_from, batch["targets"][:, :8, None], -1)[..., 0]
    np.testing.assert_allclose(batch["log_probabilities"][:, :8], expected * under[:, :8], atol=1e-4)


@slow
def test_a_constant_reward_moves_no_weight_and_stops_the_run(tmp_path):
    changes = {"objective.rewards": constant, "objective.reward_weights": None, "objective.max_ties": 3}
    config = config_for(DEEPSEEK, tmp_path, {}).override(changes | {"model.router.balance_rate": 0.01})
    with models.devices(1), treadle.Trainer(config, tmp_path / "run") as trainer:
        before = jax.tree.map(np.array, trainer.state["weights"])
        with pytest.raises(treadle.InputError, match=r"In 3 batches.*max_ties=0\. Step 4 is saved"):
            trainer.train()
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(trainer.state["weights"]), before)
    assert list(trainer.metrics["grad_norm"].values()) == [0] * 4


@slow
@pytest.mark.parametrize("packed", [False, True])
def test_next_token_training_turns_each_text_by_its_own_length(packed, tmp_path):
    texts = [[*range(1, 6), 256], [*range(10, 20), 256]]
    rows = [texts[0] + texts[1]] * 2 if packed else texts
    tokens = np.array([row + [256] * (21 - len(row)) for row in rows])
    weights = np.array([np.arange(20) < len(row) - 1 for row in rows]) & (tokens[:, :-1] != 256)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}
    with models.devices(1):
        lm = treadle.load(models.write_model(tmp_path, PHI3))
    objective = Objective(next_token(), lm._network, packed)
    with lm._network.tracing():
        terms = jax.jit(objective.__call__)(lm.weights, {}, batch, np.arange(2), 256, None)
    expected = np.concatenate([models.losses(lm, [text])[0] for text in texts]).mean()
    assert float(terms.losses[0].value) == pytest.approx(expected, abs=1e-5)


def test_equal_rewards_have_no_advantage_whatever_their_mean_rounds_to():
    assert not advantages(np.array([[0.1] * 3, [1e6 + 0.7] * 3]), Grpo(group_size=3)).any()


def test_rollouts_in_fp8_are_refused(tmp_path):
    config = config_for(rollouts.MODEL, tmp_path, {"model.fp8": True})
    with models.devices(1), pytest.raises(treadle.InputError, match=r"Set model\.fp8=false"):
        treadle.Trainer(config, tmp_path / "run")


def first_dpo_step(changes):
    model = {"layers": 1, "experts": 4, "capacity_factor": 0.5, "dropout": 0.1, "router.balance_rate": 0.01}
    program = small.program({"objective.name": "dpo", "model": model} | changes)
    chosen, rejected = (small.batch(program.config, index, masked=True) for index in (0, 1))
    batch = chosen | {f"rejected_{name}": x for name, x in rejected.items()}
    state = program.initialize()
    # As another order of sums would leave it.
    program.frozen = jax.tree.map(lambda x: x * (1 + 1e-6), program.frozen)
    state, metrics = program.step(state, jax.device_put(batch, program.batch_sharding), 0)
    return np.array(state["weights"]["layers.mlp.balance_bias"]), jax.device_get(metrics)


@slow
def test_dpo_starts_at_its_reference_with_no_pair_won():
    bias, metrics = first_dpo_step({})
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-6) and metrics["margin"] != 0
    assert metrics["accuracy"] == 0 and not bias.any()


@slow
def test_the_ways_of_pretraining_can_be_asked_for():
    bias, metrics = first_dpo_step({"objective.exact_policy": False, "objective.auxiliary": True})
    assert metrics["accuracy"] > 0 and metrics["expert_drops_mean"] > 0 and bias.any()
