"""The harness's tasks by name, and their downloads."""

import json
import os
import re
import shlex
import subprocess
import sys

import hub
import models
import pytest

import treadle
from treadle.research.evaluation.suite import open_tasks

pytestmark = pytest.mark.slow

# The Hub's data set viewer is another host, which the test does not serve.
TREADLE = "import datasets, treadle.cli; datasets.config.USE_PARQUET_EXPORT = False; treadle.cli.main()"


def test_a_failed_download_gives_steps_that_bring_the_task_to_a_machine_with_no_internet(tmp_path):
    def run(words, **settings):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "JAX_NUM"))}
        command = [sys.executable, "-c", TREADLE, *words]
        return subprocess.run(command, env=env | settings, cwd=tmp_path, capture_output=True, text=True)

    models.write_model(tmp_path / "model")
    score = ["eval", "model", "--tasks", "lambada_openai", "--json"]
    offline = {"HF_HOME": "copy", "HF_HUB_OFFLINE": "1"}
    failed = run(score, **offline)
    assert failed.returncode == 2 and "Cannot download EleutherAI/lambada_openai" in failed.stderr
    home, advice = re.search(r"HF_HOME=(\S+) treadle (.*)", failed.stderr).groups()
    files = {"README.md": b"", "test.jsonl": b'{"text": "The cat sat"}\n{"text": "on a mat"}\n'}
    with hub.serving({"EleutherAI/lambada_openai": files}) as address:
        fetched = run(shlex.split(advice), HF_HOME=home, HF_ENDPOINT=address)
    assert fetched.returncode == 0, fetched.stderr
    (tmp_path / home).rename(tmp_path / "moved")
    done = run(score, **offline | {"HF_HOME": "moved"})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tasks"]["lambada_openai"]["items"] == 2


def test_tags_and_patterns_stand_for_their_tasks_and_a_mistyped_name_gets_the_nearest(monkeypatch):
    import lm_eval.tasks

    from treadle.research.evaluation import harness

    # The whole index would take ten seconds.
    arc = lm_eval.tasks.TaskManager(include_path=lm_eval.tasks.__path__[0] + "/arc", include_defaults=False)
    monkeypatch.setattr(harness, "_everything", lambda: arc)
    assert harness._find("ai2_arc")[1] == ["ai2_arc"]
    assert harness._find("arc_e*")[1] == ["arc_easy"]
    with pytest.raises(treadle.InputError, match="Did you mean arc_easy"):
        open_tasks("arc-easy")
