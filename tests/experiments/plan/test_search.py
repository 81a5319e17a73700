import dataclasses
import sys
from types import SimpleNamespace

import jax
import pytest
from flax import nnx

import treadle
from treadle.errors import InputError
from treadle.experiments.plan import search
from treadle.experiments.plan.formula import Sizes, guess
from treadle.experiments.plan.layouts import advise
from treadle.experiments.plan.planner import plan
from treadle.parallel.compiled.clusters import CLUSTERS
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.research.model.runtime.network import Network
from treadle.research.training.layout import fit_layout

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux only")
H100 = CLUSTERS["dgx-h100"]


def weights_of(config):
    return Network(config.model, build_mesh(MeshConfig(), jax.devices()[:1])).weights


def test_every_layout_offered_is_valid_as_overrides_and_keeps_what_was_given():
    config = treadle.recipe("moe-tiny").override(
        {"model.vocab_size": 257, "mesh.tensor": 2, "model.remat": "mlp"}
    )
    found = list(search.layouts(config, weights_of(config), 8, ["mesh.tensor", "model.remat"]))
    assert {(each.mesh.tensor, each.model.remat) for each in found} == {(2, "mlp")}
    assert {axis for each in found for axis, ways in each.mesh.sizes().items() if ways > 2} == {
        *("stage", "data", "fsdp", "expert", "context")
    }
    for each in found[::7]:
        assert fit_layout(config.override(search.layout_of(each)), 8, "gpu") == each


def test_the_formula_knows_the_usual_trades():
    config = treadle.recipe("llama3-8b")
    sizes = Sizes.of(config, weights_of(config))

    def guessed(**changes):
        return guess(sizes, fit_layout(config.override(changes), 32, "gpu"), H100)

    usual, recomputing = guessed(), guessed(**{"model.remat": "full"})
    assert usual.state_bytes == pytest.approx(12 * 8.03e9 / 8, rel=0.001)
    assert recomputing.temporary_bytes < usual.temporary_bytes < guessed(microbatches=8).temporary_bytes
    assert recomputing.seconds > 1.2 * usual.seconds
    assert guessed(**{"mesh.fsdp": 1, "mesh.tensor": 8}).seconds > usual.seconds


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"model.remat": "full"}, {"model.remat": "light"}),
        ({"microbatches": 1}, {"microbatches": 4}),  # It does not fit.
    ],
)
def test_the_advice_undoes_a_poor_key_and_leaves_a_good_layout_alone(changes, expected):
    config = fit_layout(treadle.recipe("llama3-8b").override({"batch_size": 32} | changes), 8, "gpu")
    weights, limit = weights_of(config), 0.9 * H100.memory_bytes
    _, state, temporaries = guess(Sizes.of(config, weights), config, H100)
    known = {"config": config, "cluster": H100, "gpus": 8, "layout": search.layout_of(config)}
    memory = {
        "weight_bytes": state,
        "optimizer_bytes": 0,
        "temporary_bytes": temporaries,
        "limit_bytes": limit,
    }
    found = advise(SimpleNamespace(**known, **memory, fits=state + temporaries < limit), weights)
    assert [each.overrides for each in found] == [expected] * bool(expected)


@pytest.mark.parametrize("fitting", [(), (3,), (0, 1, 2), (1, 4)])
def test_only_a_layout_that_the_compiler_saw_fit_is_chosen(monkeypatch, fitting):
    """The compiler is replaced by one that contradicts the formula, except on the tries in `fitting`."""
    compiled = []

    def forecast(config, cluster, devices):
        fits = len(compiled) in fitting
        compiled.append(
            SimpleNamespace(fits=fits, peak_bytes=50e9 if fits else 77e9, step_seconds=9 - len(compiled))
        )
        return compiled[-1]

    monkeypatch.setattr(search, "forecast", forecast)
    monkeypatch.setattr(
        search,
        "replace",
        lambda item, **changes: item if "tried" in changes else dataclasses.replace(item, **changes),
    )
    chosen = plan("llama3-8b", nodes=1, search=True)
    assert len(compiled) <= search.MOST_COMPILED
    assert chosen is compiled[fitting[-1]] if fitting else not chosen.fits


def test_a_search_that_can_keep_nothing_says_which_sizes_would_do():
    with pytest.raises(InputError, match=r"mesh\.tensor=2"):
        plan(treadle.recipe().override({"mesh.tensor": 3}), search=True, keep=["mesh.tensor"])


@pytest.mark.slow
@pytest.mark.soak
def test_the_overrides_of_a_search_fit_where_the_recipe_does_not():
    config = treadle.recipe("gpt2-124m").override(
        {"model.layers": 1, "batch_size": 256, "microbatch_tokens": 2**17}
    )
    cluster = dataclasses.replace(H100, gpus_per_node=2, memory_gib=5)
    assert not plan(config, cluster).fits
    found = plan(config, cluster, search=True, keep=["mesh.context"])
    again = plan(config.override(found.to_dict()["best"]), cluster)
    assert again.fits and again.peak_bytes == found.peak_bytes
    assert found.step_seconds == min(each.step_seconds for each in found.tried if each.fits)


class Bigram(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Param(jax.random.normal(rngs.params(), (256, 256)))

    def __call__(self, tokens, context):
        return self.table[...][tokens]


@dataclasses.dataclass(frozen=True)
class BigramConfig:
    vocab_size: int = 256

    def build(self, rngs):
        return Bigram(rngs)


@pytest.mark.slow
def test_a_users_own_model_is_searched_and_nothing_is_recommended_if_nothing_fits():
    config = dataclasses.replace(treadle.recipe().override({"optim.name": "adamw"}), model=BigramConfig())
    found = plan(config, dataclasses.replace(H100, memory_gib=1e-5), search=True)
    assert found.tried and found.to_dict()["best"] is None and not found.stand_in
    assert "no layout that was compiled fits" in repr(found)
