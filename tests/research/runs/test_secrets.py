import json
import subprocess
import sys
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.research.runs.folder import RunFolder, write_record
from treadle.research.runs.secrets import redacted, secret_in
from treadle.terminal import say

SECRET = "made-up-7f3k9Q2x"


@pytest.fixture
def run(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.claim()
    yield folder
    folder.release()


def stored(run):
    return "".join(file.read_text() for file in run.path.rglob("*") if file.is_file())


def test_a_changed_job_script_is_named_and_not_stored(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    (tmp_path / "job.sh").write_text("treadle train\n")
    for words in (["init", "-q"], ["add", "job.sh"], ["commit", "-qm", "Add a job"]):
        subprocess.run([*git, *words], check=True)
    (tmp_path / "job.sh").write_text(f"JUDGE={SECRET} treadle train\n")
    attempt = run.begin({}, {})
    assert json.loads((attempt / "attempt.json").read_text())["git"]["changed"] == [" M job.sh"]
    assert SECRET not in stored(run)


@pytest.mark.parametrize("name", ["TREADLE_JUDGE", "NCCL_ANYTHING", "SLURM_JOB_COMMENT", "OTHER"])
def test_a_variable_is_not_stored_whatever_its_name(run, name, monkeypatch):
    monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "^docker0,lo")
    attempt = run.begin({}, {})
    say(f"The judge refused {SECRET}.")
    assert "The judge refused [hidden]." in stored(run)
    assert SECRET not in stored(run)
    variables = json.loads((attempt / "attempt.json").read_text())["environment"]
    assert (variables["NCCL_IB_DISABLE"], variables["NCCL_SOCKET_IFNAME"]) == ("1", "^docker0,lo")


@pytest.mark.parametrize("arguments", [["--judge", SECRET], [f"--judge={SECRET}"], [f"judge={SECRET}"]])
def test_a_scripts_arguments_are_not_stored(run, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", *arguments])
    monkeypatch.setattr(sys, "orig_argv", ["python", *sys.argv])
    run.begin({}, {})
    say(f"The judge refused {SECRET}.")
    assert "mine.py" in stored(run)
    assert SECRET not in stored(run)


def test_a_traceback_keeps_its_places_and_loses_its_code_and_messages(run):
    run.begin({}, {})
    try:
        try:
            {}["made-up-7f3k9Q2x"]
        except KeyError as error:
            raise RuntimeError(f"Denied:\n{SECRET}") from error
    except RuntimeError:
        say(f"Error: {traceback.format_exc()}")
    say(f"The reward failed. ValueError: no such key, {SECRET}")
    assert SECRET not in stored(run)
    for kept in ("test_secrets.py", "KeyError", "RuntimeError", "The reward failed. ValueError"):
        assert kept in stored(run)


@given(st.from_regex(r"Z[A-Za-z0-9%+_-]{1,30}", fullmatch=True))
def test_no_part_of_a_url_that_can_hold_a_secret_is_kept(secret):
    for url in (f"https://me:{secret}@h/f", f"https://{secret}@h/f", f"https://h/f?part=1&code={secret}"):
        assert secret not in redacted(f"Cannot read {url} now.")


def test_ordinary_lines_are_stored_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    monkeypatch.setenv("MODE", "training")
    text = f"Error: {tmp_path} has no training text.\ns3://bucket/lr=1/a@b and hf://datasets/a/b@main/c?.txt"
    assert redacted(text) == text


@pytest.mark.parametrize(
    "keys", [{"judge": f"Bearer {SECRET}"}, {"judge": ["https://me:word@h/v1"]}, {"api_key": "never-seen"}]
)
def test_a_config_that_holds_a_secret_is_refused_before_it_is_stored(run, keys, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", SECRET)
    with pytest.raises(InputError, match=rf"^objective\.{next(iter(keys))} holds") as refusal:
        run.begin({"objective": keys}, {})
    assert SECRET not in str(refusal.value)
    assert not list(run.path.rglob("*.json"))


def test_a_run_that_stored_a_secret_goes_on(tmp_path):
    config = {"objective": {"api_key": SECRET}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_record(tmp_path / "config.json", config | {"steps": 2})
    assert json.loads((tmp_path / "config.json").read_text())["steps"] == 2


@pytest.mark.parametrize("value", ["<|end_of_text|>", "conversations", "/"])
def test_a_variable_that_only_sounds_secret_refuses_nothing(value, monkeypatch):
    monkeypatch.setenv("END_TOKEN", value)
    assert secret_in(f"data.end={value}") is None


@pytest.mark.parametrize("who", ["reward judge", "environment"])
def test_a_rewards_exception_keeps_only_its_class_whatever_that_is_called(who):
    text = f"Error: The {who} raised Unauthorized: 401\nfor {SECRET} (job.py, line 5) for the record"
    assert redacted(text) == f"Error: The {who} raised Unauthorized: [hidden]"
