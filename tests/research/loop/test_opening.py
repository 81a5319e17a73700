import json
import shlex
import shutil

import pytest
from runs import config, contents, losses, write_text

from treadle import InputError, Trainer
from treadle.data.tokenizer import load_tokenizer
from treadle.research.loop import preflight
from treadle.research.runs.lock import Lock
from treadle.research.training.program import Program


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with Trainer(config(write_text(folder / "text.txt")), folder / "run") as trainer:
        trainer.train(5)
    return folder


@pytest.fixture
def begun(original, tmp_path, monkeypatch):
    """The working folder, with a moved copy of `text.txt` and of a `run` at step 5."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("out", "changes", "words"),
    [
        ("new", {"optim.lrr": 1}, "Did you mean optim.lr"),
        ("new", {"steps": "many"}, "steps"),
        ("new", {"batch_size": 9}, "batch_size"),
        ("new", {"mesh.fsdp": 3}, "mesh"),
        ("new", {"data.train": "missing.txt"}, "missing.txt"),
        ("new", {"data.train": "empty.txt"}, "empty"),
        ("new", {"data.train": "short.txt"}, "too short"),
        ("new", {"model.vocab_size": 100}, "model.vocab_size is 100"),
        ("gs://bucket/run", {}, "mounted file system"),
        ("text.txt", {}, "as a run folder"),
        ("run", {"optim.lr": 0.5}, "optim.lr: 0.003 → 0.5"),
        ("run", {"steps": 30}, "add --extend"),
        ("run", {"data.train": "other.txt"}, "data.train: not the same content"),
    ],
)
def test_bad_input_is_refused_before_compiling_with_nothing_changed(begun, monkeypatch, out, changes, words):
    (begun / "empty.txt").touch()
    (begun / "short.txt").write_text("Too short.")
    write_text(begun / "other.txt", seed=1)
    before = contents(begun)
    monkeypatch.setattr(Program, "_compile", lambda *_: pytest.fail("It compiled."))
    with pytest.raises(InputError, match=words):
        Trainer(config("text.txt", changes), out)
    assert contents(begun) == before
    assert not (begun / "new").exists()


def test_a_second_job_is_kept_out_of_a_run(begun):
    first = Lock(begun / "run")
    with pytest.raises(InputError, match="Another job"):
        Trainer(config("text.txt"), "run")
    first.release()


def test_the_layout_and_the_logging_may_change_on_a_resume(begun):
    changes = {
        "mesh.fsdp": 2,
        "log_every": 3,
        "checkpoint.keep": 1,
        "cluster.hang_timeout": 9,
        "data.feed": "auto",
    }
    with Trainer(config("text.txt", changes), "run") as trainer:
        assert trainer.step == 5


def test_extend_lets_a_run_grow_and_keeps_its_past(begun):
    past = losses("run")
    with pytest.raises(InputError, match="steps: 20 → 10"):
        Trainer(config("text.txt", {"steps": 10}), "run", extend=True)
    with Trainer(config("text.txt", {"steps": 22}), "run", extend=True) as trainer:
        trainer.train()
    assert losses("run")[:5] == past
    assert losses("run")[-1][0] == json.loads((begun / "run/config.json").read_text())["steps"] == 22


def test_a_folder_whose_run_never_took_a_step_accepts_a_mended_config(begun):
    for rate in (0.5, 0.1):
        Trainer(config("text.txt", {"optim.lr": rate}), "new").close()
    assert json.loads((begun / "new/config.json").read_text())["optim"]["lr"] == 0.1


def test_a_resume_uses_the_runs_own_tokenizer_when_the_original_is_out_of_reach(begun):
    load_tokenizer("byte").save(begun / "far/away/tokenizer")
    settings = config("text.txt", {"data.tokenizer": "far/away/tokenizer"})
    with Trainer(settings, "new") as trainer:
        trainer.train(1)
    shutil.rmtree(begun / "far")
    with Trainer(settings, "new") as trainer:
        assert trainer.step == 1


def test_too_much_raw_text_for_several_hosts_gets_a_prepare_command_that_works(tmp_path, monkeypatch, cli):
    text = write_text(tmp_path / "it's raw.txt", seed=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preflight, "RAW_TEXT_LIMIT", 1000)
    preflight.get_ready(config(text), tmp_path / "run", several_hosts=False)
    with pytest.raises(InputError) as caught:
        preflight.get_ready(config(text), tmp_path / "run", several_hosts=True)
    cli(*shlex.split(str(caught.value).splitlines()[-1])[1:])
    preflight.get_ready(config("prepared/1"), tmp_path / "run", several_hosts=True)
