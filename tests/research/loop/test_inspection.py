import re

import numpy as np
import pytest
from ablations import small_config

import treadle


@pytest.fixture(scope="module")
def looked(tmp_path_factory):
    """A sharded trainer after step 4, and what it showed after step 3."""
    folder = tmp_path_factory.mktemp("look")
    config = small_config(folder, {"mesh.fsdp": 4, "mesh.tensor": 2, "model.layers": 2, "model.scan": True})
    with treadle.Trainer(config, folder / "run") as trainer:
        trainer.train(3)
        seen = trainer.model, trainer.batch(), trainer.gradients(), trainer.activations()
        trainer.train(1)
        yield trainer, *seen


@pytest.mark.slow
def test_the_gradients_are_those_of_the_next_step(looked):
    trainer, _, _, gradients, _ = looked
    norm = sum(np.square(np.asarray(x)).sum() for x in gradients.values()) ** 0.5
    assert norm == pytest.approx(trainer.metrics["grad_norm"][4], 1e-5)


@pytest.mark.slow
def test_the_model_batch_and_activations_give_the_next_steps_loss(looked):
    trainer, model, batch, _, activations = looked
    assert [x.shape for x in activations] == [(8, 16, 32)] * 2
    x = np.asarray(activations[-1])
    x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * np.asarray(model.norm.scale.get_value())
    logits = x @ np.asarray(model.head.get_value()).T
    chosen = np.take_along_axis(logits, batch["targets"][..., None], -1)[..., 0]
    assert np.mean(np.log(np.exp(logits).sum(-1)) - chosen) == pytest.approx(trainer.metrics["loss"][4], 1e-5)
    np.testing.assert_array_equal(trainer.batch(4)["inputs"], batch["inputs"])


@pytest.mark.slow
def test_shardings_show_what_each_device_really_holds(looked):
    table, kernel = looked[0].shardings, looked[0].state["weights"]["layers.mlp.up.kernel"]
    row = next(row for row in table.rows if row[0] == "layers.mlp.up.kernel")
    assert row[2] == "embed over fsdp, mlp over tensor"
    assert row[3].startswith(" × ".join(map(str, kernel.addressable_shards[0].data.shape)))
    in_reading_order = sorted(
        kernel.addressable_shards, key=lambda shard: [each.start or 0 for each in shard.index]
    )
    assert re.findall(r">(\d)<", row[4]._repr_html_()) == [str(shard.device.id) for shard in in_reading_order]


def test_a_config_shows_its_changes_first_and_as_text():
    changed, _, rest = treadle.Config().override({"data.train": "<b>&"})._repr_html_().partition("<details>")
    assert "&lt;b&gt;&amp;" in changed
    assert "optim.lr" in rest
    assert "optim.lr" not in changed


@pytest.mark.slow
def test_collectives_show_that_fsdp_gathers_weights_and_nothing_crosses_other_axes(looked):
    found = {row[:2] for row in looked[0].collectives.rows}
    assert ("all-gather", "fsdp") in found
    assert {axis for _, axes in found for axis in axes.split(" × ")} == {"fsdp", "tensor"}
