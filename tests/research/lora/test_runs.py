"""A LoRA run holds its base once, and is whole without its source."""

import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import models
import numpy as np
import pytest
import runs
from safetensors.numpy import load_file, save_file

import treadle
from treadle.cli.export import command as export
from treadle.research.huggingface.adapter import CONFIG, TENSORS
from treadle.research.inference.loading import open_source

pytestmark = pytest.mark.slow
IDS = np.random.default_rng(0).integers(256, size=(2, 12))
KILLED = """
import os, signal, sys, treadle
class Kill(treadle.Callback):
    def on_step(self, trainer):
        if trainer.step == 9:  # The save of step 8 began only once that of step 4 had ended.
            os.kill(os.getpid(), signal.SIGKILL)
config = treadle.recipe(sys.argv[1]).override({"init_from": sys.argv[2]})
treadle.Trainer(config, sys.argv[3], callbacks=[Kill()]).train()
"""


@pytest.fixture(autouse=True)
def one_device():
    with models.devices(1):
        yield


def summed(run, part):
    """The source's weights with the run's products added, in NumPy. alpha / rank is 16."""
    weights = jax.device_get(treadle.load(run.base).weights)
    for name in (name for name in weights if name.endswith(".kernel")):
        weights[name] = (
            weights[name] + 16 * run.state[part][f"{name}.lora_a"] @ run.state[part][f"{name}.lora_b"]
        )
    return weights


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        np.testing.assert_allclose(found[name], each, rtol=0, atol=1e-6, err_msg=name)


def test_it_learns_and_its_checkpoints_hold_only_what_trains(lora_run):
    losses = dict(runs.losses(lora_run.path))
    assert losses[12] < losses[1] - 0.5

    def names(checkpoint):
        about = json.loads((lora_run.path / "checkpoints" / checkpoint / "weights/_METADATA").read_text())
        return {each["key_metadata"][0]["key"] for each in about["tree_metadata"].values()}

    factors = {name for name in lora_run.state["weights"] if ".lora_" in name}
    assert names("8") == factors and names("base") == lora_run.state["weights"].keys() - factors


def test_a_killed_run_resumes_bit_for_bit_though_its_source_has_changed(lora_run, tmp_path):
    source, out = shutil.copytree(lora_run.base, tmp_path / "source"), tmp_path / "run"
    command = [sys.executable, "-c", KILLED, lora_run.path / "config.json", source, out]
    done = subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, timeout=400)
    assert done.returncode == -signal.SIGKILL
    models.write_model(source)
    trainer = treadle.Trainer(lora_run.config.override({"init_from": str(source)}), out)
    assert trainer.step in (4, 8)
    jax.tree.map(np.testing.assert_array_equal, runs.trained(trainer), lora_run.state)
    assert runs.losses(out) == runs.losses(lora_run.path)
    assert open_source(out).model_type == "phi3"


def test_a_branch_is_whole_without_its_trunk(lora_run, tmp_path):
    trunk = shutil.copytree(lora_run.path, tmp_path / "trunk")
    treadle.branch(trunk / "checkpoints/8", out=tmp_path / "branch").close()
    with pytest.raises(treadle.InputError, match=r"cannot change from step 8 on: lora\.alpha"):
        treadle.branch(trunk / "checkpoints/8", {"lora.alpha": 3}, out=tmp_path / "other")
    shutil.rmtree(trunk)
    state = runs.trained(treadle.branch(trunk / "checkpoints/8", out=tmp_path / "branch"))
    jax.tree.map(np.testing.assert_array_equal, state, lora_run.state)


def test_loading_exporting_and_init_from_give_the_merged_average(lora_run, tmp_path):
    expected = summed(lora_run, "average")
    export(str(lora_run.path), tmp_path / "merged")
    assert_close(treadle.load(tmp_path / "merged").weights, expected)
    assert_close(treadle.load(lora_run.path / "checkpoints/12/weights").weights, summed(lora_run, "weights"))
    again = lora_run.config.override({"init_from": str(lora_run.path)})
    with treadle.Trainer(again, tmp_path / "again") as trainer:
        assert_close(trainer.program.network.merged(trainer.state["weights"]), expected)


def test_the_live_model_generates_and_exports_with_its_adapters(lora_run, tmp_path):
    live, raw = lora_run.trainer.lm, lora_run.path / "checkpoints/12/weights"
    [sample] = live.sample([IDS[0].tolist()], max_tokens=4, temperature=0)
    nats = models.losses(treadle.load(raw), [[*IDS[0], *sample.tokens]])[0, -4:]
    np.testing.assert_allclose(sample.log_probabilities, -nats, atol=1e-4)
    live.export(tmp_path / "merged")
    assert_close(treadle.load(tmp_path / "merged").weights, summed(lora_run, "weights"))
    live.export(tmp_path / "live", adapter=True)
    export(str(raw), tmp_path / "saved", adapter=True)
    assert_close(*(load_file(tmp_path / each / TENSORS) for each in ("live", "saved")))
    settings = json.loads((tmp_path / "saved" / CONFIG).read_text())
    assert settings["target_modules"] == ["down_proj", "gate_up_proj", "o_proj", "qkv_proj"]


def test_a_damaged_base_and_an_adapter_of_no_lora_run_are_refused(lora_run, tmp_path):
    run = shutil.copytree(lora_run.path, tmp_path / "run")
    max((run / "checkpoints/base").rglob("d/*"), key=lambda file: file.stat().st_size).write_bytes(b"")
    with pytest.raises(treadle.InputError, match="base is damaged"):
        treadle.Trainer(lora_run.config, run)
    assert (run / "checkpoints/12").is_dir()
    for model, more in ((lora_run.base, {}), (run, {"last": 2})):
        with pytest.raises(treadle.InputError, match="--adapter needs one run that has lora"):
            export(str(model), tmp_path / "out", adapter=True, **more)
    assert not (tmp_path / "out").exists()


def test_an_adapter_is_refused_if_the_run_changed_what_its_base_computes(lora_run, tmp_path):
    config = lora_run.config.override({"init_from": str(lora_run.base), "model.rope_theta": 50.0})
    with (
        treadle.Trainer(config, tmp_path / "run") as trainer,
        pytest.raises(treadle.InputError, match=r"changed model\.rope_theta .* Export without --adapter"),
    ):
        trainer.lm.export(tmp_path / "out", adapter=True)


def with_source(lora_run, folder, name):
    """A copy of the run, as if its `init_from` had been `name`."""
    run = shutil.copytree(lora_run.path, folder / "run")
    stored = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(stored | {"init_from": name}))
    return run


def adapter_settings(run, out):
    export(str(run), out, adapter=True)
    return json.loads((out / CONFIG).read_text())


@pytest.mark.parametrize("change", ["one number", "config", "cut short", "gone"])
def test_an_adapter_brings_its_base_if_the_source_is_no_longer_that(lora_run, tmp_path, change):
    source = shutil.copytree(lora_run.base, tmp_path / "source")
    run, file = with_source(lora_run, tmp_path, str(source)), source / "model.safetensors"
    if change == "one number":
        tensors = load_file(file)
        tensors["model.layers.0.mlp.down_proj.weight"][0, 0] *= 1.0001
        save_file(tensors, file)
    elif change == "config":
        settings = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    elif change == "cut short":
        file.write_bytes(file.read_bytes()[:-4])
    else:
        shutil.rmtree(source)
    base = adapter_settings(run, tmp_path / "adapter")["base_model_name_or_path"]
    assert base == str(tmp_path / "adapter/base")
    written, original = (load_file(f"{each}/model.safetensors") for each in (base, lora_run.base))
    jax.tree.map(np.testing.assert_array_equal, written, original)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_adapter_names_an_unchanged_base_by_its_whole_path(lora_run, tmp_path, monkeypatch, precision):
    monkeypatch.chdir(lora_run.base.parent)
    config = lora_run.config.override({"init_from": lora_run.base.name, "precision": precision})
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        trainer.lm.export(tmp_path / "live", adapter=True)
        trainer.train(1)
    export(str(trainer.path), tmp_path / "saved", adapter=True)
    for out in (tmp_path / "live", tmp_path / "saved"):
        assert json.loads((out / CONFIG).read_text())["base_model_name_or_path"] == str(lora_run.base)
        assert not (out / "base").exists()


def test_an_adapter_names_the_commit_of_a_hub_model_that_it_was_checked_against(
    lora_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run, cached, commit = with_source(lora_run, tmp_path, "hf:a/b"), tmp_path / "hub/models--a--b", "c" * 40
    snapshot = shutil.copytree(lora_run.base, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    settings = adapter_settings(run, tmp_path / "same")
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("a/b", commit)
    file = snapshot / "model.safetensors"
    save_file({name: 1.5 * tensor for name, tensor in load_file(file).items()}, file)
    settings = adapter_settings(run, tmp_path / "newer")
    assert (settings["base_model_name_or_path"], settings["revision"]) == (str(tmp_path / "newer/base"), None)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.soak)])
def test_adapters_on_a_run_start_from_its_weights(precision, tmp_path):
    config = runs.config(runs.write_text(tmp_path / "text.txt"), {"steps": 3})
    trained = runs.trained(treadle.Trainer(config, tmp_path / "base"))["weights"]
    adapted = config.override({"init_from": tmp_path / "base", "lora.base_precision": precision})
    with treadle.Trainer(adapted, tmp_path / "adapted") as trainer:
        for name, x in trained.items():
            held = trainer.state["weights"][name]
            assert held.dtype == trainer.program.network.weights[name].dtype
            np.testing.assert_array_equal(held, x.astype(held.dtype))
