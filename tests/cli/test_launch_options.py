"""What `launch` makes of --min-hosts, --spares and --workers, before anything starts."""

import shlex

import jax
import pytest
from ablations import small_arguments, small_config
from typer.testing import CliRunner

import treadle
from treadle.cli import application
from treadle.errors import InputError
from treadle.experiments.ablation import placing


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(placing, "simulate_devices", lambda n: None)  # JAX has started here.
    monkeypatch.setattr(jax, "devices", lambda devices=jax.devices()[:1]: devices)  # noqa: B008
    monkeypatch.setattr(jax, "device_count", lambda: 1)

    def run(words):
        small = [*small_arguments(tmp_path), "--out", "out"] if " sweep" in words else []
        given = {word.partition("=")[0] for word in words.split() if "=" in word}
        small = [str(word) for word in small if str(word).partition("=")[0] not in given]
        arguments = ["launch", "--dry-run", *shlex.split(words), *small]
        return CliRunner().invoke(application(), arguments, catch_exceptions=False).stdout

    return run


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--restarts=1 --min-hosts=1 -- train", "--min-hosts applies only with --hosts or --slurm"),
        ("--hosts=a,b --min-hosts=1 -- train", "only with --restarts"),
        ("--hosts=a,b --restarts=1 --spares=1 --min-hosts=2 -- train", "more than the job's 1 host"),
        ("--hosts=a,b --restarts=1 --spares=2 -- train", "leaves no host"),
        ("--hosts=a,b --restarts=1 --min-hosts=1 -- sweep", "use --workers"),
        ("--slurm --workers=2 -- train", "trials of a sweep"),
        ("--hosts=a,b,c --workers=2 -- sweep", "cannot share 3 hosts"),
        ("--slurm --workers=2 --nodes=2 -- sweep --workers=2", "each trial spans them all"),
        ("--slurm --workers=2 --gpus=3 -- sweep --workers=2", "cannot share 3 GPUs"),
        ("--slurm --workers=2 -- sweep optim.lrr=1,2", "Did you mean optim.lr"),
        ("--slurm --workers=2 --gpus=4 -- sweep batch_size=8,6", "batch_size=6 does not divide among 4"),
        ("--slurm --workers=2 --nodes=2 -- sweep optim.lr=1,2", "batch_size=8 does not divide among 16"),
        ("--hosts=a,b --workers=2 --devices=3 -- sweep optim.lr=1,2", "does not divide among 3"),
        ("--slurm --workers=2 -- sweep optim.lr=1,2 --val-data missing.txt", "missing.txt"),
        ("--slurm --workers=2 -- sweep optim.lr=1,2 --metric eval_los", "Did you mean eval_loss"),
        ("--slurm --workers=2 --gpus=1 -- sweep diloco.workers=1,2 optim.ema=0.9", "diloco does not work"),
        ("--slurm --workers=2 -- sweep seq_len=16,65536", "seq_len=65536"),
        ("--slurm --workers=2 -- sweep optim.lr=1,2 freeze=nothing", "nothing"),
        ("--slurm --workers=2 --gpus=0 -- sweep model.attention=xla,cudnn", "attention=cudnn needs"),
    ],
)
def test_a_dry_run_refuses_what_the_job_would(dry_run, tmp_path, words, said):
    with pytest.raises(InputError, match=said):
        dry_run(words)
    assert not (tmp_path / "out").exists()


def test_workers_are_an_array_of_shares_of_a_node_or_of_whole_nodes(dry_run, tmp_path):
    text = dry_run("--slurm --workers=5 --gpus=2 -- sweep model.attention=xla,cudnn")
    for words in ("--array=0-4", "--nodes=1", "--gpus-per-node=2", "--cpus-per-task=8", "--mem=64G"):
        assert f"#SBATCH {words}\n" in text
    assert "--exclusive" not in text
    assert "#SBATCH --exclusive" in dry_run("--slurm --workers=5 --nodes=2 --gpus=4 -- sweep optim.lr=1,2")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("workers", "size", "last"), [(2, 2, "out'"), (4, 1, "out'"), (8, 1, "--workers=2'")]
)
def test_workers_over_ssh_take_several_hosts_each_or_share_one(dry_run, workers, size, last):
    lines = dry_run(f"--hosts=a,b,c,d --workers={workers} -- sweep optim.lr=1,2").splitlines()
    assert [f"TREADLE_WORLD_SIZE={size} " in line and line.endswith(last) for line in lines] == [True] * 4


def test_a_job_that_may_shrink_asks_slurm_for_its_spares_and_to_outlive_a_node(dry_run):
    text = dry_run("--slurm --nodes=4 --spares=1 --min-hosts=3 --restarts=2 -- train")
    assert "#SBATCH --nodes=3-5\n#SBATCH --no-kill\n" in text
    assert '"sizes": [3, 4]' in text


@pytest.mark.slow
def test_a_dry_run_refuses_another_experiment_in_the_folder_and_leaves_it_as_it_was(dry_run, tmp_path):
    treadle.sweep(small_config(tmp_path), {"seq_len": [16]}, seeds=1, out="out")
    before = (tmp_path / "out/sweep.json").read_bytes()
    dry_run("--slurm --workers=2 -- sweep seq_len=16,32")
    with pytest.raises(InputError, match="holds a different experiment"):
        dry_run("--slurm --workers=2 -- sweep seq_len=16,32 steps=13")
    assert (tmp_path / "out/sweep.json").read_bytes() == before
