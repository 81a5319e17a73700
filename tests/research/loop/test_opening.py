import contextlib
import itertools
import json
import shlex
import shutil

import jax
import optax
import pytest
from runs import config, contents, losses, write_text

import treadle
from treadle import InputError, Trainer
from treadle.data.tokenizer import load_tokenizer
from treadle.research.loop import opening, preflight, resume
from treadle.research.runs import lock
from treadle.research.runs.checkpoints import SAVED
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.source import Run
from treadle.research.training.optimizer import ScheduleConfig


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


@pytest.fixture
def lowered():
    """The functions that JAX reports having lowered, which comes before compiling or a look in a cache."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 0)()
    assert names.pop()
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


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
        ("ftp://127.0.0.1/run", {}, "and local paths, not ftp://"),
        ("text.txt", {}, "as a run folder"),
        ("run", {"optim.lr": 0.5}, "optim.lr: 0.003 → 0.5"),
        ("run", {"steps": 12}, "steps: 20 → 12(.|\n)*add --extend"),
        ("run", {"data.train": "other.txt"}, "data.train: not the same content"),
    ],
)
def test_bad_input_is_refused_before_compiling_with_nothing_changed(begun, lowered, out, changes, words):
    (begun / "empty.txt").touch()
    (begun / "short.txt").write_text("Too short.")
    write_text(begun / "other.txt", seed=1)
    before = contents(begun)
    with pytest.raises(InputError, match=words):
        Trainer(config("text.txt", changes), out)
    assert contents(begun) == before
    assert not (begun / "new").exists()
    assert not lowered


def test_a_second_job_is_kept_out_of_a_run(begun):
    first = lock.take(begun / "run")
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


@pytest.mark.slow
def test_extend_keeps_the_warm_up_says_the_jump_and_can_be_repeated(begun, capsys):
    short = config("text.txt", {"steps": 6, "schedule": {"kind": "cosine", "warmup": 0.5, "final": 0.1}})
    with Trainer(short, "new") as trainer:
        last = trainer.train()["lr"][6]
    longer = short.override({"steps": 100})
    with Trainer(longer, "new", extend=True) as trainer:
        rates = trainer.train(2)["lr"]
    cosine = optax.cosine_decay_schedule(3e-3, 97, 0.1)
    assert [rates[7], rates[8]] == pytest.approx([float(cosine(3)), float(cosine(4))])
    assert f"from {last:.3g} at step 6 to {rates[7]:.3g} at the next" in capsys.readouterr().err
    stored = treadle.recipe("new/config.json")
    for again, extend in (
        (longer, True),
        (longer, False),
        (stored, False),
        (stored.override({"steps": 200}), True),
    ):
        with Trainer(again, "new", extend=extend) as trainer:
            assert (trainer.step, trainer.config.schedule.warmup_steps) == (8, 3)
    with pytest.raises(InputError, match=r"schedule.warmup_steps: 3 → 4"):
        Trainer(longer.override({"steps": 300, "schedule.warmup_steps": 4}), "new", extend=True)


@pytest.mark.parametrize("kind", ["cosine", "wsd"])
def test_lengths_in_steps_overrule_the_schedules_shares(kind):
    schedule = ScheduleConfig(kind, warmup=0.9, decay=0.9, warmup_steps=2, decay_steps=2)
    assert [schedule.factor(done, 6) for done in range(6)] == pytest.approx([0.5, 1, 1, 1, 1, 0.5])


@pytest.mark.parametrize("first_release", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_whose_checkpoints_were_deleted_keeps_its_metrics(begun, first_release):
    if first_release:  # It left no mark, so only a finished run can be told.
        with Trainer(config("text.txt"), "run") as trainer:
            trainer.train()
        (begun / "run" / SAVED).unlink()
    shutil.rmtree("run/checkpoints")
    before = contents(begun)
    with pytest.raises(InputError, match="are gone"):
        Trainer(config("text.txt"), "run")
    assert contents(begun) == before


def test_a_run_that_died_before_its_first_save_starts_again_and_says_so(begun, capsys):
    shutil.rmtree("run/checkpoints")
    (begun / "run" / SAVED).unlink()
    with Trainer(config("text.txt"), "run") as trainer:
        assert trainer.step == 0
    assert "reached step 5 with no checkpoint" in capsys.readouterr().err


def test_a_run_without_its_facts_never_resumes_on_other_data(begun):
    (begun / "run/facts.json").unlink()
    with pytest.raises(InputError, match="not the same content"):
        Trainer(config(write_text(begun / "other.txt", seed=1)), "run")
    Trainer(config("text.txt"), "run").close()
    for file in (begun / "run").rglob("facts.json"):
        file.unlink()
    with pytest.raises(InputError, match="lost the data's hashes"):
        Trainer(config("text.txt"), "run")


@pytest.mark.parametrize("file", ["config.json", "facts.json"])
@pytest.mark.slow
def test_no_value_in_a_runs_records_gives_a_traceback(begun, file):
    path, settings = begun / "run" / file, config("text.txt")
    whole = json.loads(path.read_text())
    facts = {"tokenizer": "", "train": {}, "validation": {}}
    for key, value in itertools.product(whole, (None, [[]], {}, "x")):
        path.write_text(json.dumps(whole | {key: value}))
        for use in (
            lambda: treadle.recipe("run/config.json"),
            lambda: treadle.compare("run", "run"),
            lambda: repr(treadle.Metrics("run")),
            lambda: resume.with_stored_choices(
                settings.override({"steps": 30}), RunFolder("run"), extend=True
            ),
        ):
            with contextlib.suppress(InputError):
                use()
        with pytest.raises(InputError):
            resume.check_same_experiment(RunFolder("run"), settings, facts, extend=False)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["books", "books/**/*"])
def test_a_run_inside_its_own_data_resumes(begun, data):
    (begun / "books").mkdir()
    write_text(begun / "books/a.txt")
    for began in (0, 1):
        with Trainer(config(data), "books/runs/a") as trainer:
            assert trainer.step == began
            trainer.train(1)


def test_a_folder_whose_run_never_took_a_step_accepts_a_fixed_config(begun):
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


@pytest.mark.slow
def test_nccls_log_is_captured_before_weights_are_read_and_their_fit_is_checked_once(begun, monkeypatch):
    events = []

    def noting(name, function):
        return lambda *given, **named: events.append(name) or function(*given, **named)

    monkeypatch.setattr(opening, "_uses_nccl", lambda: True)
    monkeypatch.setattr(
        opening, "capture_log", lambda folder, rank: events.append(folder.is_dir() and folder)
    )
    for name in ("check_fits", "_read"):
        monkeypatch.setattr(Run, name, noting(name, getattr(Run, name)))
    Trainer(config("text.txt").override({"init_from": "run", "model.window": 4}), "new").close()
    assert events == ["check_fits", begun / "new/attempts/1", "_read"]
    assert (begun / "new/attempts/1/attempt.json").exists()


def test_a_resume_takes_a_change_to_the_future_and_says_so(begun, capsys):
    with Trainer(config("text.txt", {"skip_batches.6": 1}), "run") as trainer:
        assert trainer.step == 5
    assert "After step 5, skip_batches changes" in capsys.readouterr().err
    assert treadle.recipe("run/config.json").skip_batches == {6: 1}


def test_adapters_on_an_untrained_model_are_refused(begun):
    with pytest.raises(InputError, match=r"lora would freeze.*init_from"):
        Trainer(config("text.txt", {"lora.rank": 2}), "new")
