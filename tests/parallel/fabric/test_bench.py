import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster.environment import Launch
from treadle.parallel.compiled.clusters import CLUSTERS, cluster_devices, load_cluster
from treadle.parallel.compiled.collectives import collectives
from treadle.parallel.fabric import bench as measure
from treadle.parallel.fabric.bench import _make_folder, bench, find_slow, show
from treadle.parallel.mesh import MeshConfig


def test_bandwidths_are_those_of_nccl_tests_and_plan_accepts_the_description(tmp_path, capsys):
    report = bench(tmp_path, MeshConfig(tensor=4), CLUSTERS["dgx-a100"], largest=4096, repeats=1)
    factors = {"all-reduce": {2: 1, 4: 1.5}, "broadcast": {2: 1, 4: 1}, "reduce": {2: 1, 4: 1}}
    assert [(row["axis"], row["op"]) for row in report["results"]] == [
        *itertools.product(["data", "tensor"], measure.OPS)
    ]
    for row in report["results"]:
        factor = factors.get(row["op"], {2: 0.5, 4: 0.75})[{"data": 2, "tensor": 4}[row["axis"]]]
        assert row["algorithm_gb_per_s"] == pytest.approx(4096 / row["seconds"] / 1e9)
        assert row["bus_gb_per_s"] == pytest.approx(factor * row["algorithm_gb_per_s"])
    gathers = [row for row in report["results"] if row["op"] == "all-gather"]
    assert gathers[0]["expected_bus_gb_per_s"] == pytest.approx(240)
    _make_folder(tmp_path)  # A second benchmark may replace the first one's files.
    described = load_cluster(tmp_path / "cluster.toml")
    assert described.nvlink_gb_per_s == pytest.approx(max(row["bus_gb_per_s"] for row in gathers), rel=0.01)
    assert (tmp_path / "collectives.png").read_bytes().startswith(b"\x89PNG")
    show(report)
    assert "of what dgx-a100 should give" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["cluster.toml", "collectives.json", "collectives.png"])
def test_a_file_of_the_users_own_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        bench(tmp_path, None, None, largest=4096, repeats=1)
    assert (tmp_path / name).read_text() == "mine"


def test_a_collective_over_the_wrong_devices_is_caught(monkeypatch):
    monkeypatch.setattr(measure, "program", lambda op, axis, platform: lambda x: jax.lax.psum(x, "b"))
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
    with pytest.raises(TreadleError, match="Wrong result of all-reduce over a"):
        measure.time_collective("all-reduce", mesh, "a", 1024, ["host"], repeats=1)


def test_on_gpus_a_broadcast_is_nccls_own():
    mesh, spec = Mesh(np.array(cluster_devices("dgx-h100", 1)), ("a",)), PartitionSpec("a")
    mapped = jax.shard_map(
        measure.program("broadcast", "a", "gpu"), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    x = jax.ShapeDtypeStruct((8 * 256,), "float32", sharding=NamedSharding(mesh, spec))
    (found,) = collectives(
        jax.jit(mapped).trace(x).lower(lowering_platforms=("cuda",)).compile().as_text(), mesh
    )
    assert (found.op, found.bytes, found.devices) == ("collective-broadcast", 1024, 8)


@pytest.mark.parametrize("nodes", [3, 4, 5, 8, 9, 64])
def test_the_tournament_singles_out_any_slow_node_or_link(nodes):
    for pairs in measure.rounds(nodes):
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
    pairs = [pair for pairs in measure.rounds(nodes) for pair in pairs]
    assert nodes > 8 or sorted(pairs) == list(itertools.combinations(range(nodes), 2))
    assert find_slow(dict.fromkeys(pairs, 40.0), 0.7) == ([], [])
    for node in range(nodes):
        assert find_slow({pair: 20.0 if node in pair else 40.0 for pair in pairs}, 0.7) == ([node], [])
    assert find_slow(dict.fromkeys(pairs, 40.0) | {pairs[1]: 5.0}, 0.7) == ([], [pairs[1]])


def run_ranks(arguments, coordinator, prefixes, changes=None):
    """Rank 0's JSON, from a process behind each prefix."""
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, prefix in enumerate(prefixes):
            env = os.environ | Launch(rank, len(prefixes), coordinator=coordinator).variables()
            command = [*prefix, sys.executable, "-m", "treadle", *map(str, arguments), "--json"]
            process = subprocess.Popen(
                command, env=env | (changes or {}).get(rank, {}), stdout=subprocess.PIPE
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(prefixes) and not any(outputs[1:])
    return json.loads(outputs[0])


@pytest.fixture
def loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.slow
def test_two_processes_measure_inside_and_between_themselves(tmp_path, loopback):
    arguments = ["bench", "collectives", "--devices", 2, "--max-mib", 1, "--repeats", 2, "--out", tmp_path]
    report = run_ranks(arguments, loopback, [[], []])
    assert {(row["axis"], row["link"]) for row in report["results"]} == {
        ("data", "network"),
        ("fsdp", "memory"),
    }
    assert load_cluster(tmp_path / "cluster.toml").gpus_per_node == 2


@pytest.mark.slow
def test_doctor_under_a_launcher_shows_the_rank_that_differs(loopback):
    report = run_ranks(["doctor"], loopback, [[], [], []], {1: {"NCCL_IB_DISABLE": "1"}})
    assert [(each["name"], each["ranks"]) for each in report["differences"]] == [("settings", [1])]


@pytest.fixture
def four_hosts():
    """The names of four network namespaces, at 10.77.0.1 to .4, on a bridge in a fifth."""
    if os.geteuid() or not shutil.which("tc"):
        pytest.skip("network namespaces need root and iproute2")
    switch, *hosts = [f"treadle-bench-{os.getpid()}-{number}" for number in range(5)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in (switch, *hosts):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add name br0 up type bridge")
        for number, name in enumerate(hosts):
            ip(f"-n {switch} link add port{number} up master br0 type veth peer name eth0 netns {name}")
            ip(f"-n {name} address add 10.77.0.{number + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield hosts


@pytest.mark.slow
def test_the_link_slowed_on_purpose_is_the_one_named(four_hosts, tmp_path):
    throttle = "qdisc add dev eth0 root tbf rate 40mbit burst 32kb latency 400ms"
    subprocess.run(["tc", "-n", four_hosts[2], *throttle.split()], check=True)
    arguments = ["bench", "collectives", "--devices", 1, "--max-mib", 1, "--repeats", 5, "--out", tmp_path]
    report = run_ranks(arguments, "10.77.0.1:29500", [["ip", "netns", "exec", name] for name in four_hosts])
    assert report["slow_nodes"] == [f"rank 2 ({socket.gethostname()})"]
    assert min(link["gb_per_s"] for link in report["links"]) < 0.0055  # 40 Mbit/s, and the first burst.
