import math
import re

import pytest

import treadle
from treadle.experiments.recipes import RECIPES
from treadle.migrations import upgraded
from treadle.parallel.mesh import AXES
from treadle.research.training.layout import fit_layout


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


@pytest.mark.parametrize(("name", "nodes"), [("llama3-70b", 4), ("llama3-70b", 128), ("mixtral-8x7b", 4)])
def test_a_large_recipe_names_the_keys_for_a_size_that_its_own_mesh_does_not_fit(name, nodes):
    config = treadle.recipe(name)
    with pytest.raises(treadle.InputError):
        fit_layout(config, 8 * nodes, "gpu")
    keys = dict(re.findall(r"([\w.]+)=(\w+)", RECIPES[name].__doc__))
    assert math.prod(fit_layout(config.override(keys), 8 * nodes, "gpu").mesh.sizes().values()) == 8 * nodes


def test_a_stored_fallback_is_dropped():
    stored = treadle.recipe("tiny").to_dict()
    assert upgraded(stored | {"fallback": {"mesh.fsdp": 2}}) == stored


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
