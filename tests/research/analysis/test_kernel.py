"""Real Jupyter kernels, which listen on loopback."""

import contextlib
import json
import os
import re

import pytest
from ablations import ROOT, SETTINGS, text_in
from soaks import in_ci

import treadle

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, *, error=None, on_output=lambda output: None):
        """The cell's outputs, each with its `kind`. It must end with the `error` named, or with none."""
        outputs = []

        def keep(message):
            outputs.append(message["content"] | {"kind": message["msg_type"]})
            on_output(outputs[-1])

        reply = self.client.execute_interactive(code, timeout=500, output_hook=keep, stop_on_error=False)
        assert reply["content"].get("ename") == error, "\n".join(reply["content"].get("traceback", []))
        return outputs

    def value(self, expression):
        outputs = self.run(f"import json; print(json.dumps({expression}))")
        return json.loads("".join(each["text"] for each in outputs if each.get("name") == "stdout"))


@pytest.fixture
def kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    manager, client = start_new_kernel(
        300, cwd=tmp_path, env=environment | {"IPYTHONDIR": str(tmp_path / "ipython")}
    )
    yield Kernel(manager, client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def small(folder, **changes):
    return f'treadle.recipe("tiny").override({SETTINGS | {"data.train": str(text_in(folder))} | changes})'


@pytest.mark.parametrize("path", in_ci(NOTEBOOKS, 0, 1, 2), ids=lambda path: path.stem)
def test_a_notebook_runs_from_top_to_bottom(kernel, path):
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells), "commit notebooks without their outputs"
    outputs = [output for cell in cells for output in kernel.run("".join(cell["source"]))]
    assert any("<table" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert path.stem != "6-captions" or kernel.value("right / len(captions)") >= 0.8


def test_an_interrupted_kernel_goes_on_as_if_it_had_never_stopped(kernel, tmp_path):
    kernel.run(f"""
import os, time, treadle

class Dawdle(treadle.Callback):
    def on_step(self, trainer):
        if trainer.step == 5:
            print("interrupt me", flush=True)
            while not os.path.exists("interrupted"):
                time.sleep(0.05)

config = {small(tmp_path)}
trainer = treadle.Trainer(config, "run", callbacks=[Dawdle()])""")

    def interrupt(output):
        if "interrupt me" in output.get("text", ""):
            kernel.manager.interrupt_kernel()
            (tmp_path / "interrupted").touch()

    outputs = kernel.run("trainer.train()", error="Interrupted", on_output=interrupt)
    plots = [each["kind"] for each in outputs if "image/png" in each.get("data", {})]
    assert plots[0] == "display_data"
    assert set(plots[1:]) == {"update_display_data"}
    assert kernel.value("trainer.step") == 5
    assert (tmp_path / "run/checkpoints/5").is_dir()

    kernel.run(
        'trainer.train(2); treadle.Trainer(config, "run").train(); treadle.Trainer(config, "whole").train()'
    )
    run, whole = treadle.Metrics(tmp_path / "run"), treadle.Metrics(tmp_path / "whole")
    assert (run["loss"], run["eval_loss"]) == (whole["loss"], whole["eval_loss"])
    followed = kernel.run('treadle.Metrics("run").follow();')
    assert any("image/png" in each.get("data", {}) for each in followed)


def test_the_docs_cells_train_one_run_on_two_engines(kernel, tmp_path):
    text = (ROOT / "docs/guides/notebooks.md").read_text("utf-8").partition("# Driving several processes")[2]
    connect, train = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    try:
        kernel.run(connect)
        kernel.run(train.replace('treadle.recipe("tiny")', small(tmp_path)))
        kernel.run("treadle.join_engines(client, devices=2)")
        assert kernel.value('client[:]["trainer.step"]') == [12, 12]
    finally:
        with contextlib.suppress(AssertionError):
            kernel.run("client.cluster.stop_cluster_sync()")
    ranks = json.loads((tmp_path / "runs/engines/attempts/1/attempt.json").read_text())["ranks"]
    assert [rank["devices"] for rank in ranks] == [2, 2]
    losses = treadle.Metrics(tmp_path / "runs/engines")["loss"]
    assert losses[12] < losses[1]
