"""A cluster of two or three nodes on one machine, each with its own network, name and sshd. It needs root.

Everything runs in namespaces of the script's own. Nothing outside can be reached from them, and when the
script ends, the kernel ends every process in them.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ADDRESSES = {"login": "192.0.2.1", "node1": "192.0.2.11", "node2": "192.0.2.12", "node3": "192.0.2.13"}
NODES = ["node1", "node2"]
TREADLE = [sys.executable, "-m", "treadle"]
MODEL = [
    "model.layers=1",
    "model.width=32",
    "seq_len=16",
    "batch_size=4",
    "log_every=1",
    "cluster.hang_timeout=60",
]
PACKAGES = "slurmctld slurmd slurm-client munge openssh-server openssh-client openmpi-bin iproute2"


def enter(*programs, nodes=2):
    """Runs this script again inside new namespaces. There, it returns, in an empty folder."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.getpid() != 1 or "TESTBED" not in os.environ:
        missing = [name for name in ("unshare", "ip", "ssh", "sshd", *programs) if not shutil.which(name)]
        if missing or os.geteuid():
            sys.exit(f"This needs root, and Debian's {PACKAGES}. Missing: {', '.join(missing) or 'root'}.")
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
        folder = tempfile.mkdtemp(prefix="treadle-testbed-")
        command = ["setpriv", "--pdeathsig", "KILL", "unshare", *spaces, sys.executable, "-u", *sys.argv]
        if subprocess.call(command, env=os.environ | {"TESTBED": folder}):
            sys.exit(f"Failed. Runs and logs are in {folder}")
        shutil.rmtree(folder)
        sys.exit()
    os.chdir(os.environ["TESTBED"])
    NODES[:] = list(ADDRESSES)[1 : 1 + nodes]
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
    os.environ.setdefault("TREADLE_CACHE", str(Path("cache").absolute()))
    words = random.Random(0).choices(["the", "cat", "sat", "on", "a", "red", "mat"], k=4000)
    Path("some text.txt").write_text(" ".join(words))
    _make_network()
    _start_sshd()


def run(*command, **options):
    """The command's standard output. It must end well within ten minutes."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def on(node):
    """The start of a command that runs on `node`."""
    return ["nsenter", f"--net=/run/netns/{node}", f"--uts=/run/uts-{node}"]


def daemon(name, *command):
    with Path(f"{name}.log").open("a") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def until(condition, seconds=300, pause=0.05):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain."
        time.sleep(pause)
    return value


def set_link(node, state):
    run("ip", "link", "set", f"to-{node}", state)


def power_off(node):
    """Cuts the link first, so that nothing hears of it, and then ends every process on the node."""
    set_link(node, "down")
    for pid in run("ip", "netns", "pids", node).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def power_on(node):
    set_link(node, "up")
    daemon(f"sshd-{node}", *on(node), shutil.which("sshd"), "-D", "-e", "-f", Path("sshd_config").absolute())
    probe = ["ssh", "-o", "BatchMode=yes", node, "true"]
    until(lambda: subprocess.run(probe, capture_output=True).returncode == 0, 60, 0.1)


def train(out, *settings):
    return ["train", "--data", "some text.txt", "--out", out, *MODEL, *settings]


def losses(out):
    """(step, loss) for every whole row of a run's metrics, the validation loss among them."""
    path = Path(out, "metrics.jsonl")
    rows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [(row["step"], row.get("loss", row.get("eval_loss"))) for row in rows]


def ranks():
    """The live processes that `treadle launch` started, by rank."""
    found = {}
    for process in psutil.process_iter(["cmdline", "environ"]):
        words, variables = process.info["cmdline"] or [], process.info["environ"] or {}
        if words[1:4] == ["-P", "-m", "treadle"]:
            found[int(variables.get("TREADLE_RANK") or variables.get("SLURM_PROCID", -1))] = process
    return found


def _make_network():
    run("mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run")
    Path("hosts").write_text(
        "127.0.0.1 localhost\n" + "".join(f"{a} {name}\n" for name, a in ADDRESSES.items())
    )
    run("mount", "--bind", "hosts", "/etc/hosts")
    run("hostname", "login")
    setup = ["link set lo up", "link add switch type bridge", f"addr add {ADDRESSES['login']}/24 dev switch"]
    run("ip", "-batch", "-", input="\n".join([*setup, "link set switch up"]))
    for node in NODES:
        run("ip", "netns", "add", node)
        run("ip", "link", "add", f"to-{node}", "type", "veth", "peer", "name", "eth0", "netns", node)
        run("ip", "link", "set", f"to-{node}", "master", "switch", "up")
        setup = ["link set lo up", f"addr add {ADDRESSES[node]}/24 dev eth0", "link set eth0 up"]
        run("ip", "-netns", node, "-batch", "-", input="\n".join(setup))
        Path(f"/run/uts-{node}").touch()
        run("unshare", f"--uts=/run/uts-{node}", "hostname", node)


def _start_sshd():
    """Plain `ssh NODE` then works, with keys made here. The machine's own keys and settings are not read."""
    here = Path.cwd()
    for key in ("host-key", "user-key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    Path("known_hosts").write_text(f"* {Path('host-key.pub').read_text()}")
    Path("sshd_config").write_text(
        f"HostKey {here}/host-key\nAuthorizedKeysFile {here}/user-key.pub\nStrictModes no\nUsePAM yes\n"
        f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nPidFile none\nSetEnv HOME={here}\n"
    )
    Path("ssh_config").write_text(
        f"IdentityFile {here}/user-key\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {here}/known_hosts\n"
    )
    Path("bin").mkdir()
    Path("bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {here}/ssh_config "$@"\n')
    Path("bin/ssh").chmod(0o755)
    os.environ["PATH"] = f"{here}/bin:{os.environ['PATH']}"
    Path("/run/sshd").mkdir()
    for node in NODES:
        power_on(node)
