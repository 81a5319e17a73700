import jax
import pytest

import treadle
from treadle.research.model.runtime.network import Network
from treadle.research.training.layout import fit_layout


def network(name, **changes):
    model = treadle.recipe(name).override(changes).model
    return Network(model, jax.sharding.Mesh(jax.devices()[:1], ("data",)))


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gpt2-124m", 124_439_808),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3-next-80b-a3b", 79_674_391_296),
        ("gpt-oss-20b", 20_914_757_184),
        ("deepseek-v3", 671_026_404_352),
    ],
)
def test_a_recipe_has_the_published_models_parameters(name, published):
    assert network(name).parameters == published


@pytest.mark.parametrize("name", ["tiny", "speedrun-cpu"])
def test_the_small_recipes_are_no_larger_than_nanogpts(name):
    assert network(name, **{"model.vocab_size": 1}).parameters <= 850_000


@pytest.mark.parametrize("nodes", [1, 2, 8, 64])
def test_llama_runs_on_any_power_of_two_of_nodes(nodes):
    assert fit_layout(treadle.recipe("llama3-8b"), 8 * nodes, "gpu").microbatches == 64 // nodes


def test_a_recipe_can_be_a_function_in_the_users_file(tmp_path):
    file = tmp_path / "my recipes.py"
    file.write_text(
        "import treadle\ndef long(): return treadle.recipe().override({'steps': 7})\ndef bad(): pass"
    )
    assert treadle.recipe(f"{file}:long").steps == 7
    for name, message in [
        (f"{file}:lng", "Did you mean long"),
        (f"{file}:bad", "returned NoneType"),
        ("missing.py:long", "no Python file"),
        ("llama3-8", "Did you mean llama3-8b"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            treadle.recipe(name)
