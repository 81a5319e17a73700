"""A network with adapters, against the same network with the products added to its matrices."""

import functools
import re
from dataclasses import dataclass

import adapters
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle.research.huggingface.adapter import Adapter
from treadle.research.model.context import context_for
from treadle.research.model.lora.adapted import factors

LORA = {"lora": {"rank": 3, "alpha": 5}}


class Own(nnx.Module):
    """One layer is called, one is only read, and one matrix is bare."""

    def __init__(self, width, rngs):
        self.called = nnx.Linear(width, 40, rngs=rngs)
        self.read = treadle.Linear(40, width, ("mlp", "embed"), rngs)
        self.bare = nnx.Param(jax.random.normal(rngs.params(), (width, width)) / width)

    def __call__(self, x, context):
        return x + jnp.tanh(self.called(x)) @ self.read.kernel[...] + x @ self.bare


@dataclass(frozen=True)
class OwnBlock:
    def build(self, config, rngs):
        return Own(config.width, rngs)


def logits(network, weights, tokens):
    with network.tracing():
        return jax.jit(lambda x: network(x, tokens, context_for(tokens, network.compute)).logits)(weights)


@pytest.mark.slow
def test_a_users_block_has_the_gradients_of_the_summed_matrices_however_it_reads_them():
    model = {"model.block": OwnBlock(), "model.tie_embeddings": True}
    adapted, plain = (
        small.program(model | LORA | {"lora.targets": "*,layers.bare,embed"}),
        small.program(model),
    )
    network, batch = adapted.network, small.batch(plain.config)
    assert network.targets == ["embed", "layers.bare", "layers.called.kernel", "layers.read.kernel"]
    weights = adapters.stirred(network.weights)
    base = {name: weights[name] for name in plain.network.weights}
    pairs = {name: [weights[each] for each in factors(name)] for name in network.targets}
    summed = base | {name: base[name] + 5 / 3 * a @ b for name, (a, b) in pairs.items()}
    loss, found = adapted.gradients(weights, batch)
    expected, whole = plain.gradients(summed, batch)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5) and len(found) == 2 * len(pairs)
    for name, (a, b) in pairs.items():
        for own, chained in zip(factors(name), (whole[name] @ b.mT, a.mT @ whole[name]), strict=True):
            assert small.relative_error(found[own], 5 / 3 * chained) < 1e-5, own
    off = logits(network.base, weights, batch["inputs"])
    np.testing.assert_array_equal(off, logits(plain.network, base, batch["inputs"]))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"model.experts": 4, "precision": "bf16"}], ids=str)
def test_the_step_has_no_matmul_that_gives_a_frozen_matrix_its_gradient(changes):
    def weight_sized(changes):
        text = small.program({"model.width": 24, "model.mlp_width": 52, "batch_size": 5} | changes).lower()
        found = re.findall(r"dot_general .*-> tensor<(?:\d+x)*?(\d+)x(\d+)x\w?f\d+>", text.as_text())
        return {tuple(sorted(each)) for each in found} & {("24", each) for each in ("24", "37", "52", "72")}

    assert not weight_sized(changes | LORA) and ("24", "52") in weight_sized(changes)


@functools.cache
def short_run(*changes):
    program = small.program({"steps": 4, "optim.lr": 2e-2, "model.layers": 4} | LORA | dict(changes))
    return program, *small.train(program, masked=True)


TARGETS = "*,head" if adapters.SOAK else "layers.attention.out,layers.mlp.up"
EXPERIMENT = (
    ("model.experts", 4 * adapters.SOAK),
    ("lora.base_precision", "bf16"),
    ("lora.targets", TARGETS),
)
LAYOUTS = [
    {"mesh.fsdp": 2, "mesh.tensor": 2, "microbatches": 2},
    {"mesh.stage": 2, "mesh.interleave": 2, "mesh.fsdp": 2, "microbatches": 4, "model.remat": "light"},
    {"mesh.data": 2, "mesh.expert": 2, "mesh.tensor": 2, "mesh.shard_optimizer": True},
    {"mesh.stage": 2, "mesh.context": 2, "microbatches": 2, "model.scan": False},
]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS if adapters.SOAK else LAYOUTS[:1], ids=str)
def test_meshes_and_microbatches_match_one_device(layout):
    _, weights, moments, rows = short_run(*EXPERIMENT, *layout.items())
    program, expected_weights, expected_moments, expected_rows = short_run(*EXPERIMENT)
    for name, expected in expected_weights.items():
        np.testing.assert_array_equal(weights[name], expected, name)
    assert weights["layers.attention.out.kernel"].dtype == jnp.bfloat16
    gradients = [name for name in expected_moments if ".mu." in name and expected_moments[name].any()]
    assert len(gradients) == len(program.network.targets) > 1
    for name in gradients:
        assert small.relative_error(moments[name], expected_moments[name]) < 1e-5, name
    losses, expected = ([row["loss"] for row in each] for each in (rows, expected_rows))
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
    assert losses[-1] < losses[0] - 0.1


@settings(max_examples=4)
@given(st.sets(st.sampled_from(["attention.q", "attention.out", "mlp.up", "mlp.down"]), min_size=1))
def test_just_the_targets_factors_train(chosen):
    network = small.program(LORA | {"lora.targets": [f"layers.{each}" for each in chosen]}).network
    trained = {name for name, each in network.weights.items() if each.trained}
    assert trained == {f"layers.{each}.kernel.lora_{side}" for each in chosen for side in "ab"}
    assert network.base.weights.keys() == network.weights.keys() - trained


def test_a_wide_pattern_leaves_out_routers_and_tables_and_bf16_leaves_out_routers_and_norms():
    network = small.program(LORA | {"model.experts": 2, "precision": "bf16"}).network
    assert all(name.endswith(".kernel") for name in network.targets) and len(network.targets) == 7
    rounded = {name for name, each in network.weights.items() if each.dtype == jnp.bfloat16}
    assert rounded == {*network.targets, "embed", "head"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora.targets": "q_proj"}, "q_proj matches no weight.*layers.attention.q"),
        ({"lora.targets": "norm"}, r"linear layers only\), norm matches no weight"),
        ({"lora.targets": "*,!layers"}, "picks no layer"),
        ({"lora.rank": 0}, "lora.rank cannot be 0"),
        ({"optim.mup_width": 8, "model.init_std": None}, "mup_width has no rule for lora"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(treadle.InputError, match=message):
        small.program(LORA | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.tie_embeddings": True, "lora.targets": "embed"}, "embed also acts on the tied output layer"),
        ({"model.block": OwnBlock()}, "your own OwnBlock"),
    ],
    ids=["tied", "own"],
)
def test_what_peft_cannot_express_is_refused(changes, message):
    with pytest.raises(treadle.InputError, match=message):
        Adapter(small.program(LORA | changes).network, 16, None)
