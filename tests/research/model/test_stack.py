"""Layers that differ, values that pass between them, and state that a rule updates."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
import small
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.research.config.run import load_config, stored_form
from treadle.research.inference.origin import inherit
from treadle.research.loop.changes import differences
from treadle.research.model.context import context_for
from treadle.research.training.layout import fit_layout

slow = pytest.mark.slow
windows = st.lists(st.integers(1, 99).map(lambda size: {"window": size}), max_size=4)


@given(windows, windows, st.integers(0, 9))
def test_each_layer_is_in_one_group_with_its_own_entry(prefix, pattern, more):
    layers = max(1, len(prefix) + len(pattern) + more)
    model = (
        treadle.Config().override({"model": {"layers": layers, "prefix": prefix, "pattern": pattern}}).model
    )
    found = sorted((layer, options.window) for options, own in model.groups for layer in own)
    entries = [*prefix, *(pattern or [{}]) * layers][:layers]
    assert found == [(layer, entry.get("window")) for layer, entry in enumerate(entries)]


def by_layer(program):
    weights = jax.device_get(program.initialize()["weights"])
    return {
        (each.family, layer): weights[name][at] if each.layers else weights[name]
        for name, each in program.network.weights.items()
        for at, layer in enumerate(each.layers or [None])
    }


@pytest.mark.soak
@slow
def test_a_pattern_changes_no_initial_weight_and_the_same_model_trains_the_same():
    base = {"model.layers": 6, "model.dropout": 0.1, "steps": 3}
    plain, written = (
        small.program(base),
        small.program(base | {"model.prefix": [{}], "model.pattern": [{}, {}]}),
    )
    assert written.network.weights["layers.1.mlp.up.kernel"].layers == range(1, 5, 2)
    jax.tree.map(
        np.testing.assert_array_equal,
        *(list(map(by_layer(each).get, by_layer(plain))) for each in (plain, written)),
    )
    losses = [[row["loss"] for row in small.train(each)[2]] for each in (plain, written)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


ALTERNATING = """
import sys, numpy as np, torch, transformers
kinds = ["full_attention", "sliding_attention", "full_attention", "sliding_attention"]
model = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], layer_types=kinds, use_sliding_window=True, sliding_window=3, attn_implementation="eager"
)
np.save(sys.argv[2], model(torch.arange(12)[None]).logits.detach().numpy())
"""


@slow
def test_windows_in_some_layers_give_transformers_logits(tmp_path):
    folder = models.write_model(
        tmp_path / "model", models.LLAMA | {"model_type": "qwen2", "num_hidden_layers": 4}
    )
    command = [os.environ["TREADLE_REFERENCE_PYTHON"], "-c", ALTERNATING, folder, tmp_path / "logits.npy"]
    subprocess.run(command, check=True, timeout=300)
    with models.devices(1):
        lm = treadle.load(folder, {"model.prefix": [{}], "model.pattern": [{"window": 3}, {}]})
        np.testing.assert_allclose(lm.logits([range(12)]), np.load(tmp_path / "logits.npy"), atol=1e-4)
        lm.export(tmp_path / "out")
        assert [each.window for each in treadle.load(tmp_path / "out").config.model.each_layer] == [
            each.window for each in lm.config.model.each_layer
        ]


@dataclass(frozen=True)
class Scaled:
    scale: float = 1.0

    def build(self, config, rngs):
        return treadle.Block(config, rngs)


def test_entries_are_keys_that_are_stored_and_compared(tmp_path):
    config = treadle.Config().override(
        {"model.pattern": '[{"window": 8}, {}]', "model.pattern.1.block": Scaled()}
    )
    config = config.override({"model.pattern.0.window": "16", "model.pattern.1.block.scale": "0.5"})
    assert config.model.pattern == ({"window": 16}, {"block": Scaled(0.5)}) and hash(config)
    (tmp_path / "config.json").write_text(json.dumps(stored_form(config, config)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("__main__.Scaled", Scaled, raising=False)
        assert load_config(tmp_path / "config.json") == config
    assert not differences(config.to_dict(), config.override({"model.pattern.0.remat": "full"}).to_dict())
    assert differences(config.to_dict(), config.override({"model.pattern.0.window": 4}).to_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.pattern": [{"windw": 3}]}, r"model\.pattern\.0\.windw\. Did you mean window"),
        ({"model.pattern": [{}, {"window": -1}]}, r"model\.pattern\.1\.window cannot be -1"),
        ({"model.pattern": [{"width": 64}]}, "the same for the whole model"),
        ({"model.prefix": [{"heads": 3}]}, "In layer 0 .* does not divide"),
        ({"model.prefix": [{}, {}], "model.pattern": [{}]}, "need 3 layers"),
        ({"model.pattern.0.window": 3}, "has 0"),
        ({"model.pattern": [{}, {}], "mesh.stage": 2}, "the 1 whole repeats"),
    ],
)
def test_a_bad_pattern_is_refused_by_name(changes, message):
    with pytest.raises(treadle.InputError, match=message):
        small.program(changes)


class Custom(treadle.Block):
    def __init__(self, config, rngs, act):
        super().__init__(config, rngs)
        self.act, self.count = act, nnx.Variable(jnp.zeros(()))
        self.seen = treadle.Statistic(jnp.zeros(3))

    def new_carry(self, x):
        return {"sum": jnp.zeros_like(x)}

    def __call__(self, x, context):
        self.act(self, x, context)
        return super().__call__(x, context)


def doing(act: Callable):
    @dataclass(frozen=True)
    class Own:
        def build(self, config, rngs):
            return Custom(config, rngs, act)

    return {"model.block": Own()}


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda _, x, context: setattr(context, "x0", x), r"sets context\.x0.*new_carry"),
        (lambda _, x, context: setattr(context, "positions", context.positions * 2), "dataclasses.replace"),
        (lambda self, x, _: self.count.set_value(x.mean()), "variable count.*treadle.Statistic"),
        (lambda self, x, _: self.seen.__setitem__(0, 1.0), "variable seen"),
        (lambda _, x, context: context.carry.update(other=x), "'other'.*absent"),
        (lambda _, x, context: context.carry.update(sum=x[..., :1]), "'sum'"),
        (lambda self, x, context: context.record(self.seen, x[..., :3].mean((0, 1))), "each token's value"),
        (lambda self, x, context: context.record(self.count, x[..., 0]), "takes a treadle.Statistic"),
        (lambda _, x, context: context.layer % 2 and None, r"model\.pattern"),
    ],
)
def test_a_write_that_would_be_lost_is_an_error_that_names_the_way(act, message, scan):
    with pytest.raises(treadle.InputError, match=message):
        small.program(doing(act) | {"model.scan": scan}).lower()


def test_a_plain_attribute_that_is_written_is_named_and_a_bare_array_is_refused(capsys):
    small.program(doing(lambda self, x, _: setattr(self.mlp, "calls", 1))).lower()
    assert capsys.readouterr().err.count("Custom sets its attribute mlp.calls") == 1

    @dataclass(frozen=True)
    class Buffered:
        def build(self, config, rngs):
            block = treadle.Block(config, rngs)
            block.average = jnp.zeros(())
            return block

    with pytest.raises(treadle.InputError, match=r"layers\.average is a bare array"):
        small.program({"model.block": Buffered()})


def test_with_init_from_a_pattern_is_held_to_the_sources_sizes(tmp_path):
    source = models.write_model(tmp_path, models.LLAMA | {"num_hidden_layers": 6})
    config = treadle.Config().override(
        {"init_from": str(source), "optim.lr": 1e-4, "model.pattern": [{"window": 4}] * 5 + [{}]}
    )
    assert len(fit_layout(inherit(config).config, 1, "cpu").model.groups) == 6
    with pytest.raises(treadle.InputError, match="need 7 layers"):
        fit_layout(inherit(config.override({"model.prefix": [{}]})).config, 1, "cpu")


def test_a_block_knows_its_index_and_the_carry_reaches_every_later_layer():
    class Counting(nnx.Module):
        def __init__(self, index):
            self.built = nnx.Variable(index + 1.0)

        def new_carry(self, x):
            return {"digits": jnp.zeros(x.shape[:2])}

        def __call__(self, x, context):
            context.carry["digits"] = 100 * context.carry["digits"] + 10 * self.built[...] + context.layer
            return x

    @dataclass(frozen=True)
    class Own:
        def build(self, config, rngs, index):
            return Counting(index)

    network = small.program({"model": {"layers": 3, "prefix": [{}], "block": Own(), "remat": "full"}}).network

    @jax.jit
    def digits(tokens):
        context = context_for(tokens, network.compute)
        network(network.initialize(jax.random.key(0)), tokens, context)
        return context.carry["digits"]

    assert digits(np.zeros((1, 2), int)).tolist() == [[10_21_32] * 2]


class Counter(nnx.Module):
    """Statistics whose right values NumPy can find from the batch alone."""

    def __init__(self):
        self.share = treadle.Statistic(jnp.ones(2), rule=lambda was, mean: was / 2 + mean)
        self.inner = nnx.Dict(share=treadle.Statistic(jnp.zeros(())))

    def __call__(self, x, context):
        early = jnp.stack([context.positions < 2, context.positions <= context.layer], -1)
        for _ in range(2):
            replace(context).record(self.share, early)
        context.record(self.inner["share"], context.positions)
        return x * self.share[0]  # Reading it must not add a gradient to what is recorded.


@dataclass(frozen=True)
class Counted:
    def build(self, config, rngs):
        return Counter()


@pytest.mark.parametrize(
    "layout",
    [{}, pytest.param({"mesh": {"stage": 2, "data": 2, "fsdp": 2}, "microbatches": 2}, marks=slow)],
    ids=str,
)
def test_a_rule_sees_the_mean_over_all_tokens_but_padding_whatever_the_loss_mask(layout):
    program = small.program({"model.block": Counted()} | layout)
    batch = small.batch(program.config, masked=True)
    batch["inputs"], batch["targets"] = np.maximum(batch["inputs"], 1), batch["targets"].copy()
    for array in batch.values():
        array[:5, 6:] = 0  # Padding: separators without weight.
    real = np.broadcast_to(np.arange(16), (16, 16))[batch["inputs"] > 0]
    state, metrics = program.step(program.initialize(), jax.device_put(batch, program.batch_sharding), 0)
    expected = [[0.5 + np.mean(real < 2), 0.5 + np.mean(real <= layer)] for layer in range(2)]
    np.testing.assert_allclose(state["weights"]["layers.share"], expected, rtol=1e-6)
    assert metrics["layers.share_min"] == pytest.approx(np.min(expected))
    assert metrics["layers.inner.share_max"] == pytest.approx(real.mean())


@slow
def test_a_frozen_statistic_keeps_its_state_and_one_without_a_rule_is_still_measured():
    program = small.program({"model.block": Counted(), "freeze": ["layers"]})
    batch = jax.device_put(small.batch(program.config), program.batch_sharding)
    weights = program.step(program.initialize(), batch, 0)[0]["weights"]
    assert (weights["layers.share"] == 1).all() and (weights["layers.inner.share"] == 7.5).all()
