"""Deals seeded kills, signals, full disks and flipped bits to runs. None may change a loss, or a weight.

python tests/research/loop/soak.py --faults 900 --seed 0

It needs Linux and `unshare`, for a small disk of its own. Each command runs in a fork of this process, which
has imported everything and started no device. A fault strikes at a random one of the command's operations on
files, or a few milliseconds after it. Runs that lose devices are held to rounding, and the others to the bit.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import itertools
import json
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import numpy as np

ALLOWED = {"SIGKILL": {-9}, "SIGTERM": {0, 75, -15}, "SIGINT": {0, 75, 130, -2}, "full disk": {0, 1, 2}}
"""Each fault, and the exit statuses that it may lead to."""
FLIP = "flipped bit"
"""In one replica's state, after a random step. Later steps may round a low bit away."""
MODEL = Path(__file__).absolute().parents[2] / "support/bigram.py"
SETTINGS = (
    "steps=24 batch_size=4 seq_len=8 model.type=bigram:Bigram optim.lr=0.05 "
    "optim.name=adamw schedule.kind=constant log_every=2 eval.every=8 eval.batches=1 data.feed=numpy "
    "checkpoint.every=4 checkpoint.keep=2 checkpoint.keep_every=12 data.holdout=0.01 "
    "data.train.words.path=../words.txt data.train.noise.path=../noise.txt "
    'data.train.noise.weight={"0":0,"17":9,"18":0} rewind.times=1 rewind.margin=0.3 rewind.settle=0'
)
DILOCO = "diloco.workers=2 diloco.every=6 diloco.parts=2"
# Each run, its command, the run that is deleted as soon as it has a checkpoint, and its devices at first.
# One with more than two may lose one at each fault.
JOBS = (
    ("trunk", f"train {SETTINGS}", None, 1),
    ("a", "branch trunk/checkpoints/12 steps=28 batch_size=8 skip_batches.15=2 seed=1", "trunk", 1),
    ("b", "branch a/checkpoints/24 steps=36 schedule.decay_steps=10 data.train.noise.weight=0.3", "a", 1),
    ("diloco", f"train {SETTINGS} {DILOCO} diloco.precision=bf16 checkpoint.keep_every=8", None, 2),
    ("its-branch", "branch diloco/checkpoints/8 steps=28 diloco.every=5 diloco.lr=0.5", "diloco", 2),
    ("shrinking", f"train {SETTINGS} batch_size=12", None, 4),
    ("both", f"train {SETTINGS} batch_size=12 {DILOCO}", None, 4),
)
LOSSES = ("step", "loss", "lr", "grad_norm", "loss_max", "loss_max_step", "tokens", "eval_loss")
_OPERATIONS = {"open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"}


def attempt(name, command, fault=None, at=0, delay=0.0):
    """Runs a command. Returns its exit status, its output, its operations, and whether the fault struck.

    For a flip, `at` is a seed, and the last is one more than the number of the device.
    """
    shared = memoryview(mmap.mmap(-1, 16)).cast("q")
    with tempfile.TemporaryFile("w+") as output:
        if not (pid := os.fork()):
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            os._exit(
                _child([*command.split(), "--code", str(MODEL), "--out", name], fault, at, delay, shared)
            )
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        Path("ballast").unlink(missing_ok=True)
        output.seek(0)
        return status, output.read(), shared[0], shared[1]


def _child(arguments, fault, at, delay, shared):
    from treadle.cli import main

    disk, ballast = str(Path.cwd()), Path("ballast").open("wb", buffering=0)  # noqa: SIM115

    def strike():
        shared[1] = 1
        if fault != "full disk":
            os.kill(os.getpid(), signal.Signals[fault])
            return
        with contextlib.suppress(OSError):
            while True:
                ballast.write(bytes(1 << 20))

    def count(event, details):
        writes = event != "open" or details[2] & (os.O_WRONLY | os.O_RDWR)
        if event in _OPERATIONS and writes and str(details[0]).startswith(disk):
            shared[0] += 1
            if shared[0] == at and fault != FLIP:
                threading.Timer(delay, strike).start() if delay else strike()

    if fault == FLIP:
        _flip_after_a_step(random.Random(at), shared)
    sys.addaudithook(count)
    signal.alarm(600)  # A hang shows as an exit status that no fault allows.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` would have it ignored.
    sys.argv = ["treadle", *arguments]
    try:
        main()
    except SystemExit as end:
        return end.code or 0
    except KeyboardInterrupt:
        return 130
    except BaseException:
        traceback.print_exc()
        return 99
    return 0


def _flip_after_a_step(chance, shared):
    import jax
    from faults import flip_a_bit

    from treadle.research.training.program import Program

    step, calls, at = Program.step, itertools.count(1), chance.randint(1, 6)

    def faulty(*arguments):
        state, metrics = step(*arguments)
        if next(calls) == at:
            shared[1] = 1 + chance.randrange(jax.device_count())
            flip_a_bit(state, jax.devices()[shared[1] - 1], chance)
        return state, metrics

    Program.step = faulty


def outcome(name):
    """A finished run's numbers, its rewinds, and its last weights."""
    rows = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    config = json.loads(Path(name, "config.json").read_text())
    with tempfile.TemporaryFile() as weights:
        if not (pid := os.fork()):  # TensorStore starts threads, which later forks would lack.
            import tensorstore

            item = Path(name, "checkpoints", str(config["steps"]), "weights").absolute()
            for key in json.loads((item / "_METADATA").read_text())["tree_metadata"].values():
                store = {"driver": "ocdbt", "base": f"file://{item}", "path": key["key_metadata"][0]["key"]}
                array = tensorstore.open({"driver": "zarr", "kvstore": store}).result().read().result()
                os.write(weights.fileno(), array.tobytes())
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        weights.seek(0)
        return [[row.get(key) for key in LOSSES] for row in rows], config["rewinds"], weights.read()


def assert_same(name, found, expected, *, to_rounding):
    assert found[1] and found[2], "the run should have rewound, and have weights"
    if to_rounding:
        assert found[1] == expected[1], f"{name} rewound otherwise"
        for numbers in (lambda run: np.array(run[0], float), lambda run: np.frombuffer(run[2], np.float32)):
            np.testing.assert_allclose(numbers(found), numbers(expected), rtol=0, atol=1e-4, err_msg=name)
        return
    for want, got in zip(expected, found, strict=True):
        differing = [pair for pair in itertools.zip_longest(want, got) if pair[0] != pair[1]]
        assert not differing, f"{name} differs from the unbroken run: {differing[:3]}"


def soak(faults, seed):
    chance, expected, operations = random.Random(seed), {}, {}
    dealt, finished, caught = collections.Counter(), 0, 0
    while dealt.total() < faults:
        for name, command, trunk, most in JOBS:
            devices = most
            while True:
                kinds = [*ALLOWED, *([FLIP] * 3 if name == "shrinking" and devices > 1 else [])]
                fault = chance.choice(kinds) if name in expected and dealt.total() < faults else None
                # A third is more than lies between two saves, so a run gets on, and takes several faults.
                at = chance.randint(1, 2**30 if fault == FLIP else operations[name] // 3) if fault else 0
                status, said, done, struck = attempt(
                    name, f"{command} --devices {devices}", fault, at, chance.choice([0, 0.003, 0.03])
                )
                dealt[fault] += bool(struck)
                print(
                    f"{dealt.total():4} {name:10} on {devices} {fault if struck else '-':11} {status}",
                    flush=True,
                )
                if fault == FLIP and struck and status:
                    verdict = f"outvote device {struck - 1} of rank 0" if devices > 2 else "no majority"
                    assert status == 1 and verdict in " ".join(said.split()), said
                    caught += 1
                else:
                    assert status in (ALLOWED.get(fault, {0}) if struck else {0}), said
                    assert "copies of" not in said, said
                if trunk and any(Path(name, "checkpoints").glob("[0-9]*")):
                    shutil.rmtree(trunk, ignore_errors=True)
                if status == 0:
                    break
                if most > 2 and devices > 1 and chance.random() < 0.3:
                    devices -= 1
            operations.setdefault(name, done)
            finished += name in expected
            found = outcome(name)
            assert_same(name, found, expected.setdefault(name, found), to_rounding=most > 2)
        for name, *_ in JOBS:
            shutil.rmtree(name, ignore_errors=True)
    kinds = ", ".join(f"{dealt[fault]} × {fault}" for fault in (*ALLOWED, FLIP))
    print(f"{dealt.total()} faults ({kinds}) over {finished} runs changed no loss and no weight.")
    print(f"{caught} flips were caught and placed. The others were rounded away before the next save.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=900)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        with tempfile.TemporaryDirectory() as home:
            own = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv, "--inside", home]
            sys.exit(subprocess.run(own).returncode)
    home, chance = Path(options.inside), random.Random(0)
    (home / "words.txt").write_text(" ".join(chance.choices(["the", "cat", "sat"], k=300)))
    (home / "noise.txt").write_text("".join(chance.choices("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=900)))
    (home / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", home / "disk"], check=True)
    os.chdir(home / "disk")
    os.environ.update(JAX_PLATFORMS="cpu", TREADLE_CACHE=str(home / "cache"))
    os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", OPENBLAS_NUM_THREADS="1")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(home / "cache/xla")
    sys.path.append(str(MODEL.parent))
    slow = "treadle.research.loop.branching orbax.checkpoint tensorboardX matplotlib.backends.backend_agg"
    for module in [*slow.split(), "treadle.research.display.figures"]:
        importlib.import_module(module)
    importlib.import_module("treadle.cli").application()
    importlib.import_module("treadle").recipe()
    gc.disable()  # A collection in a fork would copy every page.
    soak(options.faults, options.seed)


if __name__ == "__main__":
    main()
