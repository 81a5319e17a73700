"""A command replaces its own files, and no others."""

import json

import pytest
import quizzes
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import treadle
from treadle.errors import InputError
from treadle.experiments.ablation.folder import SweepFolder
from treadle.research.evaluation import results
from treadle.research.huggingface.export import new_folder
from treadle.research.runs.folder import RunFolder
from treadle.storage import locate
from treadle.storage.outputs import Output, picture

NOTES = Output("treadle notes", rb"# Notes\n")
AMONG_CHECKPOINTS = "is among a run's checkpoints"


@pytest.mark.parametrize("before", [None, "", "# Notes\nolder"])
def test_a_new_an_empty_and_an_own_file_are_written(tmp_path, before):
    if before is not None:
        (tmp_path / "a").write_text(before)
    NOTES.write(tmp_path / "a", "# Notes\nnewer")
    assert (tmp_path / "a").read_text() == "# Notes\nnewer"


@pytest.mark.parametrize("name", ["file", "folder", "link", "dangling"])
def test_anything_else_is_refused_and_stays(tmp_path, name):
    (tmp_path / "file").write_text("Mine\n# Notes\n")
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("file")
    (tmp_path / "dangling").symlink_to("unmounted")
    before = (tmp_path / name).lstat()
    with pytest.raises(InputError, match=r"would be lost\. Choose another --out"):
        NOTES.write(tmp_path / name, "# Notes\n")
    assert (tmp_path / name).lstat().st_ino == before.st_ino


@pytest.mark.slow
def test_an_object_in_a_bucket_is_guarded_too(bucket):
    place = locate(bucket)
    (place / "mine").write_bytes(b"Mine")
    for text in ("# Notes\nolder", "# Notes\nnewer"):
        NOTES.write(place / "notes", text)
    with pytest.raises(InputError, match="would be lost"):
        NOTES.write(place / "mine", "# Notes\n")
    assert [(place / name).read_text() for name in ("mine", "notes")] == ["Mine", "# Notes\nnewer"]


def test_a_picture_is_known_by_its_writers_name(tmp_path):
    image, plot, notes = Image.new("RGB", (4, 4)), picture("treadle plot"), PngInfo()
    notes.add_text("Software", plot.writer)
    image.save(tmp_path / "ours.png", pnginfo=notes)
    image.save(tmp_path / "ours.jpg", comment=plot.writer)
    for suffix in ("png", "jpg"):
        plot.check(tmp_path / f"ours.{suffix}")
        image.save(tmp_path / f"photo.{suffix}")
        with pytest.raises(InputError, match="would be lost"):
            plot.check(tmp_path / f"photo.{suffix}")


def test_results_replace_earlier_results(tmp_path):
    for shots in (None, 5):
        results.save([results.Result('a "quiz"', shots, False, [{"id": "a"}])], tmp_path)
    assert results.read(tmp_path, 'a "quiz"').shots == 5


def test_results_never_replace_the_questions_and_eval_says_so_before_it_opens_a_model(tmp_path, cli):
    (quiz := tmp_path / "quiz.json").write_text(questions := json.dumps(quizzes.items()))
    assert "would be lost" in cli("eval", "absent", "--tasks", quiz, "--out", tmp_path, status=2).stderr
    with pytest.raises(InputError, match="would be lost"):
        treadle.evaluate_tasks(None, quiz, out=tmp_path)
    assert quiz.read_text() == questions


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run/checkpoints/3").mkdir(parents=True)
    (tmp_path / "run/config.json").write_text('{"format": 2, "model": {}}')
    return tmp_path / "run"


@pytest.mark.parametrize(
    "name", ["run/checkpoints/9", "run/checkpoints/3/a/b", "run/other/../checkpoints/a", "link/a"]
)
def test_nothing_is_written_among_a_runs_checkpoints(run, name, monkeypatch):
    monkeypatch.chdir(run.parent)
    (run.parent / "link").symlink_to(run / "checkpoints/3")
    with pytest.raises(InputError, match=AMONG_CHECKPOINTS):
        NOTES.write(locate(name), "# Notes\n")
    assert list(run.glob("checkpoints/**/*")) == [run / "checkpoints/3"]


def test_checkpoints_that_are_linked_to_another_mount_are_guarded_too(run, tmp_path):
    (run / "checkpoints").rename(tmp_path / "scratch")
    (run / "checkpoints").symlink_to(tmp_path / "scratch")
    (tmp_path / "scratch/3/weights").mkdir()
    (tmp_path / "scratch/3/checksums.json").touch()
    for path in (run / "checkpoints/9", tmp_path / "scratch/3/notes"):
        with pytest.raises(InputError, match=AMONG_CHECKPOINTS):
            NOTES.check(path)


@pytest.mark.parametrize("name", ["run/a", "run/checkpoints/../a", "checkpoints/3/a", "bare/checkpoints/a"])
def test_a_runs_own_folder_and_other_folders_named_checkpoints_are_written(run, tmp_path, name):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    NOTES.write(tmp_path / name, "# Notes\n")
    assert (tmp_path / name).read_text() == "# Notes\n"


@pytest.mark.slow
def test_a_runs_checkpoints_in_a_bucket_are_guarded_too(bucket):
    place = locate(bucket)
    NOTES.write(place / "checkpoints/a", "# Notes\n")
    (place / "config.json").write_bytes(b'{"format": 2, "model": {}}')
    with pytest.raises(InputError, match=AMONG_CHECKPOINTS):
        NOTES.check(place / "checkpoints/9")


def test_an_export_and_results_stay_out_of_a_runs_checkpoints(run):
    out = run / "checkpoints/9"
    with pytest.raises(InputError, match=AMONG_CHECKPOINTS), new_folder(out):
        pass
    with pytest.raises(InputError, match=AMONG_CHECKPOINTS):
        results.check_outputs(["quiz"], out)
    assert not out.exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "prepare text.txt --out",
        "tokenizer text.txt --vocab-size 260 --out",
        "launch --processes 1 --logs",
    ],
)
def test_no_command_writes_among_a_runs_checkpoints(run, cli, arguments):
    (run.parent / "text.txt").write_text("The loom stands still. " * 50)
    rest = ["--", "doctor"] if arguments.startswith("launch") else []
    done = cli(*arguments.split(), run / "checkpoints/9", *rest, status=2, cwd=run.parent)
    assert AMONG_CHECKPOINTS in done.stderr
    assert not (run / "checkpoints/9").exists()


def test_no_run_or_sweep_begins_among_a_runs_checkpoints(run):
    out = run / "checkpoints/9"
    for begin in (RunFolder(out).claim, SweepFolder(out).check_usable):
        with pytest.raises(InputError, match=AMONG_CHECKPOINTS):
            begin()
    assert not out.exists()
