"""The recipes in experiments/examples that bring their own data, task or mixer."""

import importlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from flax import nnx
from jobs import results, run_ranks
from reference import reference

import treadle
from treadle.research.loop.corpus import open_data
from treadle.research.model.context import Compute, context_for

NAMES = ["vit", "diffusion", "infilling", "mamba"]
EXAMPLES = Path(__file__).parents[2] / "experiments/examples"
SMALL = {
    "steps": 6,
    "batch_size": 8,
    "seq_len": 16,
    "log_every": 1,
    "checkpoint.every": 2,
    "optim.name": "adamw",
}
SMALL |= {"model.layers": 2, "model.width": 32, "model.init_std": 0.1}
TRAIN = """
import importlib, os, signal, treadle

class Kill(treadle.Callback):
    def on_step(self, trainer):
        if trainer.step == {killed_at}:
            trainer.attempt.checkpoints.wait()
            os.kill(os.getpid(), signal.SIGKILL)

config = importlib.import_module("treadle.experiments.examples.{name}").recipe().override({changes!r})
with treadle.Trainer(config, {out!r}, callbacks=[Kill()]) as trainer:
    trainer.train()
"""


def example(name):
    return importlib.import_module(f"treadle.experiments.examples.{name}")


@pytest.mark.parametrize("name", NAMES)
def test_an_example_has_under_50_lines_of_public_names(name):
    text = (EXAMPLES / f"{name}.py").read_text("utf-8")
    assert len(text.splitlines()) < 50 and {*re.findall(r"\btreadle\.(\w+)", text)} <= {*treadle.__all__}


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("name", NAMES)
def test_an_example_has_the_same_losses_on_a_mesh_on_two_processes_and_across_a_kill(name, tmp_path):
    data = {} if name == "vit" else {"data.train": str(runs.write_text(tmp_path / "text.txt"))}

    def code(out, changes=None, killed_at=None):
        changes = SMALL | data | (changes or {})
        return TRAIN.format(name=name, changes=changes, out=str(tmp_path / out), killed_at=killed_at)

    def alone(code, devices=1):
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        return subprocess.run([sys.executable, "-c", code], env=env, timeout=400).returncode

    assert alone(code("one")) == 0
    assert alone(code("mesh", {"mesh": {"fsdp": 2, "tensor": 2, "stage": 2}, "microbatches": 2}), 8) == 0
    results(run_ranks(code("two")))
    assert alone(code("killed", killed_at=3)) == -signal.SIGKILL and alone(code("killed")) == 0
    expected = runs.losses(tmp_path / "one")
    assert len(expected) == 7 and runs.losses(tmp_path / "killed") == expected
    for other in ("mesh", "two"):
        np.testing.assert_allclose(runs.losses(tmp_path / other), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.soak
def test_the_classifier_gets_95_percent_of_held_out_digits(cli, tmp_path):
    cli("train", f"{EXAMPLES / 'vit.py'}:recipe", "--out", tmp_path)
    assert treadle.Metrics(tmp_path)["eval_accuracy"][600] >= 0.95


@pytest.mark.gpu
def test_a_graph_runs_in_the_dali_feed_as_on_the_host(gpu_environment, gpu_platform, tmp_path):
    for module in ("nvidia.dali", "sklearn", "simplejpeg"):
        pytest.importorskip(module)
    for feed in ("dali", "numpy"):
        changes = SMALL | {"steps": 20, "data.feed": feed, "precision": "fp32"}
        code = TRAIN.format(name="vit", changes=changes, out=str(tmp_path / feed), killed_at=None)
        code += f"import jax; assert jax.default_backend() == {gpu_platform!r}"
        subprocess.run([sys.executable, "-c", code], env=gpu_environment, timeout=250, check=True)
    np.testing.assert_allclose(runs.losses(tmp_path / "dali"), runs.losses(tmp_path / "numpy"), rtol=0.05)


def test_filling_in_the_middle_moves_the_text_and_loses_none(tmp_path):
    infilling, text = example("infilling"), {"data.train": runs.write_text(tmp_path / "text.txt")}
    plain, moved = (
        open_data(infilling.recipe().override(text | {"data.transform.rate": rate})).train.host_batch(0)
        for rate in (0, 1)
    )
    for before, after in zip(plain["inputs"].tolist(), moved["targets"].tolist(), strict=True):
        suffix, middle = after.index(infilling.SUFFIX), after.index(infilling.MIDDLE)
        assert after[:suffix] + after[middle + 1 : -1] + after[suffix + 1 : middle] == before[:-3]


@pytest.mark.slow
def test_the_mamba_block_is_transformers_layer_and_starts_anew_in_each_document(tmp_path):
    script = Path(__file__).parents[1] / "support/reference_mamba.py"
    reference(f"import runpy; runpy.run_path({str(script)!r}); print(0)", tmp_path / "layer.npz")
    theirs, block = np.load(tmp_path / "layer.npz"), example("mamba").Mamba2Block(16, 4, 6, nnx.Rngs(0))
    for weight, value in [
        (block.norm.scale, theirs["norm.weight"]),
        (block.up.kernel, theirs["mixer.in_proj.weight"].T),
        (block.taps, theirs["mixer.conv1d.weight"][:, 0].T),
        (block.tap_bias, theirs["mixer.conv1d.bias"]),
        (block.dt_bias, theirs["mixer.dt_bias"]),
        (block.log_decay, theirs["mixer.A_log"]),
        (block.skip, theirs["mixer.D"]),
        (block.out_norm.scale, theirs["mixer.norm.weight"]),
        (block.out.kernel, theirs["mixer.out_proj.weight"].T),
    ]:
        weight[...] = value
    # Their two rows are two documents of one row here.
    context = context_for(np.arange(1, 43)[None] % 21, Compute(), jnp.int32(0))

    @jax.jit
    def both_ways(x):
        y, pullback = jax.vjp(lambda x: block(x.reshape(1, 42, 16), context).reshape(x.shape), x)
        return y, *pullback(jnp.cos(y))

    for actual, name in zip(both_ways(theirs["x"]), ("y", "dx"), strict=True):
        np.testing.assert_allclose(actual, theirs[name], atol=1e-4 * np.abs(theirs[name]).max())


@pytest.mark.slow
@pytest.mark.soak
def test_the_data_sets_of_pytorch_grain_and_hugging_face_are_sources():
    """In the reference environment, which has those libraries and no JAX."""
    code = f"""
sys.path.insert(0, {str(EXAMPLES.parents[1] / "src")!r})
import dataclasses, datasets, grain, numpy as np, torch
from treadle.data.own.reader import Reader
from treadle.data.own.form import Form
x, y = np.arange(60.0).reshape(20, 3), np.arange(20)
table = datasets.Dataset.from_dict({{"inputs": x, "targets": y}})
pairs = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
read, subset = [], torch.utils.data.Subset(pairs, range(20))
for rows in (table, table.with_format("numpy"), pairs, subset, grain.MapDataset.source(table)):
    part = dataclasses.make_dataclass("Rows", [], namespace={{"build": lambda _: rows}})()
    reader = Reader(part, "data.train", 64)
    read.append(Form.of(reader.sample.values()).stack(reader.rows([7, 2]), 2, reader.row_name))
print(json.dumps([{{name: x.tolist() for name, x in rows.items()}} for rows in read]))
"""
    expected = {"inputs": [[21, 22, 23], [6, 7, 8]], "targets": [7, 2]}
    assert reference(code) == [expected] * 5
