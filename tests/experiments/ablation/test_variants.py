import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import treadle
from treadle.experiments.ablation.variants import expand, split_values

TINY = treadle.recipe("tiny")


def test_a_grid_is_a_product_named_by_values_however_they_were_spelled():
    configs, seeds = expand(
        TINY.override({"seed": 5}), {"optim.lr": ["1e-3", 0.003], "model.norm": ("rms", "layer")}
    )
    assert list(configs)[:2] == ["optim.lr=0.001 model.norm=rms", "optim.lr=0.001 model.norm=layer"]
    assert {(each.optim.lr, each.model.norm) for each in configs.values()} == {
        (lr, norm) for lr in (1e-3, 3e-3) for norm in ("rms", "layer")
    }
    assert seeds == [5, 6, 7]


@pytest.mark.parametrize(
    ("variants", "names"),
    [
        ({"a": {"steps": 5}}, ["baseline", "a"]),
        ({"same": {}, "a": {"steps": 5}}, ["same", "a"]),
        ({"a": TINY.override({"steps": 5}), "baseline": {"steps": 6}}, ["baseline", "a"]),
    ],
)
def test_named_variants_get_one_baseline(variants, names):
    configs, _ = expand(TINY, variants=variants)
    assert list(configs) == names
    assert configs["a"].steps == 5


def test_random_search_is_log_uniform_and_more_samples_keep_the_earlier_ones():
    space = {"optim.lr": "log:1e-5..1e-1", "optim.beta2": "0.99..0.999", "model.norm": ["rms", "layer"]}
    few, many = (expand(TINY, space, samples=count)[0] for count in (5, 150))
    assert list(many)[:6] == list(few)
    assert many.pop("baseline") == TINY
    exponents = [math.log10(each.optim.lr) for each in many.values()]
    assert stats.kstest(exponents, "uniform", (-5, 4)).pvalue > 0.01
    assert stats.kstest([each.optim.beta2 for each in many.values()], "uniform", (0.99, 0.009)).pvalue > 0.01
    assert {each.model.norm for each in many.values()} == {"rms", "layer"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"optim.rl": [1, 2]}}, "Did you mean optim.lr"),
        ({"grid": {"optim.lr": [1, -1]}}, "optim.lr cannot be -1"),
        ({"grid": {"optim.lr": ["1e-3", "0.001"]}}, "twice"),
        ({"grid": {"optim.lr": ["1e-3", ""]}}, "stray comma"),
        ({"grid": {"optim.lr": 0.1}}, "list of values"),
        ({"grid": {"optim.lr": []}}, "list of values"),
        ({"grid": {"optim.lr": "0..1"}}, "--samples"),
        ({"grid": {"optim.lr": "log:0..1"}, "samples": 2}, "above 0"),
        ({"grid": {"seed": [1, 2]}}, "--seeds"),
        ({"grid": {"steps": range(1, 200), "seq_len": range(1, 200)}}, "118,803 trials"),
        ({"grid": {"steps": [1]}, "variants": {"a": {"steps": 2}}}, "also varies"),
        ({"variants": {"a": {}, "b": {"model.heads": 5}}}, "In variant b: model.heads=5"),
        ({"variants": {"a": 3}}, "name with changes"),
        ({"ladder": [64, 100]}, "multiples of 32"),
        ({"seeds": 0}, "needs a seed"),
        ({"seeds": 10**12}, "trials"),
        ({"seeds": [-1]}, "seed cannot be -1"),
    ],
)
def test_a_bad_design_is_refused_with_its_fix(arguments, message):
    with pytest.raises(treadle.InputError, match=message):
        expand(TINY, **arguments)


TEXT = st.text(list('a, "\\[]{}'))
JSON = st.recursive(
    st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4
)


@given(st.lists(JSON, min_size=1, max_size=4))
def test_only_the_commas_between_values_split(values):
    spelled = [json.dumps(value) for value in values]
    assert split_values(",".join(spelled)) == spelled
