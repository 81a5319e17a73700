from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
import runs
import small
from sources import random_batches

import treadle
from treadle.data.feed import open_feed
from treadle.data.source import Array
from treadle.research.model.context import context_for

slow = pytest.mark.slow
ONE_LAYER = {"model.layers": 1}


def pairs():
    """Batches of another kind: two rows of tokens of different lengths, and a number for each pair."""
    arrays = {"a": Array((9,), np.int32), "b": Array((5,), np.int32), "trust": Array((), np.float32)}
    return random_batches(arrays, batch_size=16, count=20, most=small.VOCAB)


@dataclass(frozen=True)
class Preference:
    def build(self):
        def objective(model, batch):
            a, b = (model(batch[name][:, :-1], batch[name][:, 1:]).cross_entropy for name in "ab")
            margin = b.mean(1) - a.mean(1)
            hard = jax.lax.stop_gradient(a) > np.log(small.VOCAB)  # This count depends on the model.
            losses = [treadle.mean(-jax.nn.log_sigmoid(margin), batch["trust"]), treadle.mean(0.1 * a, hard)]
            return losses, {"accuracy": treadle.mean(margin > 0)}

        return objective


@pytest.mark.parametrize(
    "layout",
    [
        {"microbatches": 2},
        pytest.param({"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "microbatches": 2}, marks=slow),
    ],
    ids=str,
)
def test_an_objective_over_a_declared_batch_has_the_gradient_of_its_plain_formula(layout):
    program, network = (
        small.program(ONE_LAYER | {"objective": Preference()} | layout),
        small.program(ONE_LAYER).network,
    )
    weights, batch = program.initialize()["weights"], pairs().host_batch(0)
    with open_feed("numpy", pairs(), program.batch_sharding) as feed:
        fed = next(feed)
    assert jax.tree.map(jnp.shape, fed) == jax.tree.map(jnp.shape, program.abstract_batch(pairs().arrays))

    def plain(weights):
        def entropy(rows):
            logits = network(weights, rows[:, :-1], context_for(rows[:, :-1], network.compute)).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:])

        a, b = entropy(batch["a"]), entropy(batch["b"])
        preference = jnp.average(-jax.nn.log_sigmoid(b.mean(1) - a.mean(1)), weights=batch["trust"])
        return preference + 0.1 * a.mean(where=a > np.log(small.VOCAB))

    found, expected = (
        program.gradients(weights, fed),
        jax.jit(jax.value_and_grad(plain))(jax.device_get(weights)),
    )
    assert max(jax.tree.leaves(jax.tree.map(small.relative_error, found, expected))) < 1e-5


def returning(function):
    @dataclass(frozen=True)
    class Own:
        def build(self):
            return function

    return Own()


def entropy(model, batch):
    return model(batch["inputs"], batch["targets"]).cross_entropy


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("loss", lambda prediction: prediction.cross_entropy.mean(), r"shape \(\).*one for each token"),
        ("loss", lambda prediction: prediction.cross_entropy.sum(1, keepdims=True), "one for each token"),
        ("objective", lambda *given: entropy(*given).mean(), "treadle.mean"),
        ("objective", lambda *given: treadle.mean(entropy(*given).mean()), "no mean of your own"),
        ("objective", lambda model, batch: model(batch["inputs"]).cross_entropy, r"model\(tokens, targets\)"),
        ("objective", lambda model, batch: model(jnp.tile(batch["inputs"], (2, 1))), "once for each array"),
        ("objective", lambda *given: (m := treadle.mean(entropy(*given)), {"lr": m}), "logs lr"),
    ],
)
def test_a_result_that_would_depend_on_the_split_is_refused(key, function, message):
    with pytest.raises(treadle.InputError, match=message):
        small.program(ONE_LAYER | {key: returning(function)}).lower()


def test_a_loss_beside_an_objective_is_refused():
    with pytest.raises(treadle.InputError, match="Leave one out"):
        small.program({"objective": Preference(), "loss.z_loss": 0.1})


@dataclass(frozen=True)
class Imitate:
    teacher: str

    def models(self):
        return {"teacher": self.teacher}

    def build(self):
        def objective(model, batch, teacher):
            ours, theirs = (each(batch["inputs"], batch["targets"]) for each in (model, teacher))
            loss = optax.softmax_cross_entropy(ours.logits, jax.nn.softmax(theirs.logits))
            return treadle.mean(loss, batch["weights"]), {
                "teacher": treadle.mean(theirs.cross_entropy, batch["weights"])
            }

        return objective


@slow
def test_a_frozen_model_is_sharded_evaluated_left_out_of_checkpoints_and_held_to_its_weights(tmp_path):
    teacher, text = models.write_model(tmp_path / "teacher"), runs.write_text(tmp_path / "text.txt")
    validation = runs.write_text(tmp_path / "other.txt", 1)
    changes = {
        "objective": Imitate(str(teacher)),
        "steps": 4,
        "mesh.fsdp": 2,
        "data.validation": str(validation),
    }
    config = runs.config(text, changes)
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        trainer.train(2)
        held = trainer.program.frozen["teacher"]["layers.mlp.up.kernel"]
        assert held.addressable_shards[0].data.size == held.size // 2
        assert trainer.state["weights"]["layers.mlp.up.kernel"].shape[0] == 1  # The teacher has two layers.
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        metrics = trainer.train()
    assert metrics["loss"][4] < metrics["loss"][1]
    with models.devices(1):
        expected = treadle.load(teacher).evaluate(validation, seq_len=16)["loss"]
    assert metrics["eval_teacher"][4] == pytest.approx(expected, rel=1e-5)
    models.write_model(teacher, edit=lambda tensors: tensors["model.norm.weight"].__iadd__(1e-6))
    with pytest.raises(treadle.InputError, match="teacher has other weights"):
        treadle.Trainer(config, tmp_path / "run")
