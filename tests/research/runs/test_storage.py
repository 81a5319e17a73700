"""Saving on the file systems of a cluster, whose faults are put between the process and a local folder."""

import os
import subprocess

import pytest
from jobs import results, run_ranks
from runs import arguments, write_text

pytestmark = pytest.mark.slow

# As NFS does, rank 1 remembers that a name was missing, until it lists that name's folder.
STALE_NAMES = """
import errno, io, pathlib
missing, root = set(), os.getcwd()

def looks_up(function):
    def call(path, *arguments, **options):
        if isinstance(path, int):
            return function(path, *arguments, **options)
        name = pathlib.Path(os.path.abspath(os.fsdecode(path)))
        if missing & {name, *name.parents}:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(name))
        try:
            return function(path, *arguments, **options)
        except FileNotFoundError:
            if name.is_relative_to(root):
                missing.add(name)
            raise
    return call

def lists(function):
    def call(path="."):
        if not isinstance(path, int):
            folder = pathlib.Path(os.path.abspath(path))
            missing.difference_update([name for name in set(missing) if name.parent == folder])
        return function(path)
    return call

if rank == 1:
    os.stat, io.open = looks_up(os.stat), looks_up(io.open)
    os.listdir, os.scandir = lists(os.listdir), lists(os.scandir)
"""

SAVE_AND_RESTORE = """
start(ClusterConfig())
import jax, numpy as np
from treadle.research.runs.checkpoints import Checkpoints
from treadle.research.runs.config import CheckpointConfig

sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
state = {"weights": {"w": jax.make_array_from_callback((4,), sharding, np.arange(4.0).__getitem__)}}
assert not any(map(os.path.exists, ["checkpoints", "checkpoints/1"]))
checkpoints = Checkpoints(".", CheckpointConfig())
checkpoints.save(1, state)
checkpoints.wait()
step, found = checkpoints.restore(state)
checkpoints.close()
print("RESULT", step, found["weights"]["w"].addressable_data(0).tolist())
"""

# As Lustre does when it is mounted without flock, files under nolocks/ refuse every lock.
NO_LOCKS = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int refuses(int file) {
    char link[64], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/nolocks/") && (errno = ENOSYS);
}
int flock(int file, int how) { return refuses(file) ? -1 : syscall(SYS_flock, file, how); }
int control(int file, int command, void *argument) {
    int locks = command == F_SETLK || command == F_SETLKW;
    locks |= command == F_OFD_SETLK || command == F_OFD_SETLKW;
    return locks && refuses(file) ? -1 : syscall(SYS_fcntl, file, command, argument);
}
int fcntl(int, int, ...) __attribute__((alias("control")));
int fcntl64(int, int, ...) __attribute__((alias("control")));
"""


def test_a_rank_that_remembers_a_name_as_missing_still_saves_and_restores(tmp_path):
    done = run_ranks(STALE_NAMES + SAVE_AND_RESTORE, cwd=tmp_path)
    assert results(done) == ["1 [0.0, 1.0]", "1 [2.0, 3.0]"]


def test_a_mount_without_locks_is_refused_before_the_first_step(cli, tmp_path):
    library = tmp_path / "refuse.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NO_LOCKS, text=True, check=True
    )
    command = arguments(write_text(tmp_path / "text.txt"), tmp_path / "nolocks/run")
    said = cli(*command, env=os.environ | {"LD_PRELOAD": str(library)}, status=2).stderr
    assert "need file locks" in said and "Step 1" not in said
    assert not (tmp_path / "nolocks/run").exists()
