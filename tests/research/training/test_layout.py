import pytest

import treadle
from treadle.parallel.mesh import AXES
from treadle.research.config import fallen_back, stored_form, unstored
from treadle.research.training.layout import fallback_notes, fit_layout, with_layout_for


@pytest.mark.parametrize(
    ("recipe", "changes", "devices", "fix"),
    [
        ("tiny", {"mesh.fsdp": 3}, 8, "mesh.fsdp=2 or mesh.fsdp=4"),
        ("tiny", {"mesh.fsdp": 2}, 1, "mesh.fsdp=1, or run on 2"),
        ("tiny", {"mesh.data": 2, "mesh.fsdp": 2}, 8, "mesh.data=4 or mesh.fsdp=4"),
        ("tiny", {"batch_size": 10}, 4, "batch_size=8 or batch_size=12"),
        ("tiny", {"batch_size": 2}, 4, r"Use batch_size=4\."),
        ("tiny", {"batch_size": 24, "microbatches": 4}, 4, "microbatches=3 or microbatches=6"),
        ("tiny", {"mesh.tensor": 3}, 3, "heads. Use mesh.tensor=2 or mesh.tensor=4"),
        ("tiny", {"mesh.stage": 3}, 3, "mesh.stage=2 or mesh.stage=4"),
        ("tiny", {"mesh.context": 3}, 3, "mesh.context=2 or mesh.context=4"),
        ("tiny", {"mesh.tensor": 2, "seq_len": 9}, 2, "seq_len.*mesh.tensor=1"),
        ("tiny", {"mesh.expert": 2}, 2, "needs a model with experts"),
        ("moe-tiny", {"mesh.expert": 3}, 3, "mesh.expert=2 or mesh.expert=4"),
        ("mixtral-8x7b", {"mesh.context": 16}, 512, "expert groups.*mesh.context=8"),
    ],
)
def test_a_layout_that_does_not_fit_names_the_nearest_that_do(recipe, changes, devices, fix):
    with pytest.raises(treadle.InputError, match=fix):
        fit_layout(treadle.recipe(recipe).override(changes), devices, "cpu")


RELEASED_70B = {"stage": 4, "fsdp": 1, "expert": 1, "context": 1, "tensor": 8}


@pytest.mark.parametrize("nodes", [4, 8, 128, 256])
def test_llama_70b_keeps_its_released_pipeline_where_its_own_mesh_does_not_fit(nodes):
    config = treadle.recipe("llama3-70b")
    found = fit_layout(config, 8 * nodes, "gpu")
    assert found.mesh.sizes() == RELEASED_70B | {"data": nodes // 4}
    assert (found.model.remat, found.microbatch_tokens, found.fallback) == ("full", 1024, None)
    assert "mesh.stage=4" in fallback_notes(config, 8 * nodes)[0]


def test_a_fallback_waits_for_a_misfit_and_yields_to_keys_that_are_set():
    config = treadle.recipe("llama3-70b")
    assert fit_layout(config, 256, "gpu").mesh.fsdp == 128 and not fallback_notes(config, 256)
    found = fit_layout(config.override({"mesh.stage": 8, "model": {"remat": "mlp"}}), 256, "gpu")
    assert found.mesh.sizes() == RELEASED_70B | {"stage": 8, "data": 4} and found.model.remat == "mlp"
    both = fallen_back(config.override({"model.remat": "light", "mesh.tensor": 2, "fallback.mesh.tensor": 4}))
    assert (both.model.remat, both.mesh.tensor) == ("light", 4)
    with pytest.raises(treadle.InputError, match=r"(?s)fsdp=128.*Nor does the fallback fit.*stage=4"):
        fit_layout(config, 24, "gpu")


def test_a_fallback_can_be_typed_and_cannot_change_the_experiment():
    config = treadle.recipe("tiny").override({"mesh.fsdp": "8", "fallback.mesh.fsdp": "2"})
    assert [fit_layout(config, devices, "cpu").mesh.fsdp for devices in (8, 4)] == [8, 2]
    with pytest.raises(treadle.InputError, match="fallback cannot set batch_size"):
        config.override({"fallback.batch_size": "4"})
    for key, value in (("mesh.fdsp", "2"), ("model.remat", "bad"), ("microbatches", "-1")):
        with pytest.raises(treadle.InputError, match=f"In fallback: .*{key}"):
            config.override({f"fallback.{key}": value})


@pytest.mark.parametrize(("devices", "fsdp", "microbatches", "kept"), [(4, 4, None, True), (2, 2, 2, False)])
def test_a_stored_config_has_the_layout_that_was_used_and_a_fallback_that_was_not(
    devices, fsdp, microbatches, kept
):
    config = treadle.recipe("tiny").override(
        {"mesh.fsdp": 4, "fallback": {"mesh.fsdp": 2, "microbatches": 2}}
    )
    stored = stored_form(with_layout_for(config, devices), fit_layout(config, devices, "cpu"))
    again = unstored({key: value for key, value in stored.items() if key != "format"})
    assert (again.mesh.fsdp, again.microbatches, bool(again.fallback)) == (fsdp, microbatches, kept)
    assert fit_layout(again, 2, "cpu") == fit_layout(config, 2, "cpu")


@pytest.mark.parametrize("axis", AXES)
def test_the_tiny_recipes_take_two_of_any_axis(axis):
    for name in ["moe-tiny"] + ["tiny"] * (axis != "expert"):
        assert (
            fit_layout(treadle.recipe(name).override({f"mesh.{axis}": 2}), 2, "cpu").mesh.sizes()[axis] == 2
        )


def test_microbatches_are_the_fewest_that_keep_to_the_limit():
    config = treadle.recipe("tiny").override({"batch_size": 24, "seq_len": 64, "microbatch_tokens": 5 * 64})
    assert [fit_layout(config, devices, "cpu").microbatches for devices in (1, 2, 4, 8)] == [6, 3, 2, 1]


def test_precision_follows_the_hardware_unless_it_is_set():
    config = treadle.recipe("tiny")
    assert [fit_layout(config, 1, platform).precision for platform in ("cpu", "gpu")] == ["fp32", "bf16"]
    assert fit_layout(config.override({"precision": "fp32"}), 1, "gpu").precision == "fp32"
