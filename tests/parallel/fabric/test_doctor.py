"""Each test writes the files and tools of a two-GPU host, as they are documented, and breaks one thing."""

import json
import shutil
import struct
from pathlib import Path

import orjson
import pytest

from treadle.parallel.fabric import software
from treadle.parallel.fabric.doctor import compare, examine, show_hosts
from treadle.parallel.fabric.system import System

BRIDGE = "sys/devices/pci0000:16/0000:16:01.0"
TOPOLOGY = """\t\x1b[4mGPU0\tGPU1\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV18\tPXB\tSYS\t0-55\t0\t\tN/A
GPU1\tNV18\t X \tSYS\tPIX\t56-111\t1\t\tN/A
NIC0\tPXB\tSYS\t X \tSYS
NIC1\tSYS\tPIX\tSYS\t X

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_1
"""
DRIVER = "NVRM version: NVIDIA UNIX {}  {}  Tue Mar  5 22:23:56 UTC 2024\nGCC version:  gcc version 11.4.0\n"
OPEN = "Open Kernel Module for x86_64"
LIMIT = "Max locked memory         {0}            {0}            bytes\n"
PORT = "sys/class/infiniband/mlx5_{}/ports/1/{}"


def bridge_config(control):
    """Error reporting at 0x100, and then ACS at 0x140."""
    return bytes(256) + struct.pack("<2H60x4H", 0x0001, 0x1401, 0x000D, 0x0001, 0x1F, control) + bytes(3768)


def wheel(name, version, *requires):
    text = f"Name: {name}\nVersion: {version}\n"
    text += "".join(f'Requires-Dist: {each}; extra == "with-cuda"\n' for each in requires)
    return {f"site/{name.replace('-', '_')}-0.dist-info/METADATA": text}


def jax_sees(count):
    return {"bin/python": f"#!/bin/sh\necho 'devices: {json.dumps(['NVIDIA H100'] * count)}'\n"}


HEALTHY = {
    "proc/driver/nvidia/version": DRIVER.format("x86_64 Kernel Module", "550.54.15"),
    "proc/sys/kernel/osrelease": "5.15.0-1042-nvidia\n",
    "proc/cpuinfo": "processor\t: 0\nflags\t\t: fpu vme\n" * 40,
    "proc/self/status": "Cpus_allowed:\tff,ffffffff\nCpus_allowed_list:\t0-39\n",
    "proc/self/limits": LIMIT.format("unlimited"),
    "sys/module/nvidia_peermem/version": "550.54.15\n",
    "dev/infiniband/uverbs0": "",
    "dev/shm/x": "",
    "usr/lib/libibverbs.so.1": Path(orjson.orjson.__file__),  # Any library that loads.
    f"{BRIDGE}/class": "0x060400\n",
    f"{BRIDGE}/config": bridge_config(0),
    **{
        f"{BRIDGE}/gpu{n}/{file}": text
        for n in "01"
        for file, text in (("vendor", "0x10de"), ("class", "0x030200"))
    },
    **{PORT.format(n, "state"): "4: ACTIVE\n" for n in "01"},
    **{PORT.format(n, "rate"): "400 Gb/sec (4X NDR)\n" for n in "01"},
    **{PORT.format(n, "link_layer"): "InfiniBand\n" for n in "01"},
    "bin/nvidia-smi": '#!/bin/sh\nexec /bin/cat "$HOME/smi/$1"\n',
    "smi/topo": TOPOLOGY,
    "smi/nvlink": "GPU 0: NVIDIA H100\n\t Link 0: 26.562 GB/s\n",
    "smi/--query-gpu=name": "NVIDIA H100\nNVIDIA H100\n",
    "smi/--query-gpu=compute_cap": "9.0\n9.0\n",
    **jax_sees(2),
    **wheel("jax", "0.12.1"),
    **wheel("jaxlib", "0.12.1"),
    **wheel("jax-cuda12-pjrt", "0.12.1"),
    **wheel("jax-cuda12-plugin", "0.12.1", "nvidia-cudnn-cu12<10.0,>=9.10.2.21", "nvidia-nccl-cu12>=2.18.1"),
    **wheel("nvidia-cuda-runtime-cu12", "12.9.79"),
    **wheel("nvidia-cublas-cu12", "12.9.1.4"),
    **wheel("nvidia-cudnn-cu12", "9.12.0.46"),
    **wheel("nvidia-nccl-cu12", "2.27.7"),
    **wheel("nvidia-dali-cuda120", "2.4.0"),
}


def without(*beginnings):
    return {path: None for path in HEALTHY if path.startswith(beginnings)}


def host(root, changes=None, patience=20):
    """A change to an upper-case name sets a variable, and None removes a file."""
    env = {"PATH": str(root / "bin"), "HOME": str(root)}
    for name, content in (HEALTHY | (changes or {})).items():
        path = root / name
        if name.isupper():
            env[name] = content
        elif content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copy(content, path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            path.chmod(0o755)
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    for gpu in (root / BRIDGE).glob("gpu*"):
        (root / "sys/bus/pci/devices" / gpu.name).symlink_to(gpu)
    return examine(System(root, env, [str(root / "site")], str(root / "bin/python"), patience))


def short_of_passing(report):
    return {check["name"]: check["status"] for check in report["checks"] if check["status"] != "pass"}


NO_PEERMEM = without("sys/module")
OPEN_DRIVER = {"proc/driver/nvidia/version": DRIVER.format(OPEN, "570.86.15")}
FAR_NIC = {"smi/topo": TOPOLOGY.replace("PIX", "NODE")}
SMI_CHECKS = dict.fromkeys(["cublas", "gpus", "nvlink", "gpu-nic-distance", "cores"], "unknown")
B200S = {"smi/--query-gpu=compute_cap": "10.0\n10.0\n"}
NO_CUBLAS = without("site/nvidia_cublas")
CASES = {
    "healthy": ({}, {}),
    "old driver": ({"proc/driver/nvidia/version": DRIVER.format(OPEN, "470.82.01")}, {"driver": "fail"}),
    "no driver": (without("proc/driver"), {"driver": "fail"}),
    "plugin of another jaxlib": (wheel("jaxlib", "0.11.2"), {"jax": "fail"}),
    "untested jax": (wheel("treadle", "0.1", "jax<=0.11.2"), {"jax": "warn"}),
    "tested jax": (wheel("treadle", "0.1", "jax<=0.12.1", "jax[cuda12]"), {}),
    "bound to a core": ({"proc/self/status": "Cpus_allowed:\t00,00100001\n"}, {"cores": "warn"}),
    "a rank and two cores for each gpu": (
        {"proc/self/status": "Cpus_allowed:\t00,00000003\n"}
        | {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"},
        {},
    ),
    "no nvlink between hosts": ({"NCCL_MNNVL_ENABLE": "0"}, {"settings": "warn"}),
    "old cudnn": (wheel("nvidia-cudnn-cu12", "8.9.7.29"), {"cudnn": "fail"}),
    "no nccl": (without("site/nvidia_nccl"), {"nccl": "fail"}),
    "nameless nccl": (without("site/nvidia_nccl") | {"usr/lib/libnccl.so.2": ""}, {"nccl": "unknown"}),
    "no cuda": (without("site/nvidia_cuda"), {"cuda": "fail"}),
    "dali for another cuda": (without("site/nvidia_dali") | wheel("nvidia-dali-cuda130", "2.4.0"), {}),
    "two dalis": (wheel("nvidia-dali-cuda130", "2.4.0"), {"dali": "fail"}),
    "cublas 12.9 on blackwell": (B200S, {"cublas": "fail"}),
    "cublas 13.1 on blackwell": (B200S | NO_CUBLAS | wheel("nvidia-cublas", "13.1.2.11"), {"cublas": "fail"}),
    "cublas 13.2 on blackwell": (B200S | NO_CUBLAS | wheel("nvidia-cublas", "13.2.0.9"), {}),
    "cublas 12.9 on an rtx 50": ({"smi/--query-gpu=compute_cap": "12.0\n"}, {}),
    "jax on the cpu": (jax_sees(0), {"gpus": "fail"}),
    "a hidden gpu": (jax_sees(1) | {"CUDA_VISIBLE_DEVICES": "0"}, {"gpus": "warn"}),
    "pcie only": ({"smi/topo": TOPOLOGY.replace("NV18", "SYS")}, {"nvlink": "warn"}),
    "a dead nvlink": ({"smi/nvlink": "GPU 0: NVIDIA H100\n\t Link 0: <inactive>\n"}, {"nvlink": "warn"}),
    "no verbs": (without("usr/lib"), {"verbs": "fail"}),
    "verbs that do not load": ({"usr/lib/libibverbs.so.1": "broken"}, {"verbs": "fail"}),
    "no device in the container": (without("dev/infiniband"), {"verbs": "fail"}),
    "a port down": ({PORT.format(1, "state"): "1: DOWN\n"}, {"ports": "warn", "gpu-nic-distance": "warn"}),
    "no subnet manager": (
        {PORT.format(n, "state"): "2: INIT\n" for n in "01"},
        {"ports": "fail", "gpu-nic-distance": "unknown"},
    ),
    "no nic": (without("sys/class"), {"ports": "warn", "gpu-nic-distance": "unknown"}),
    "no peermem": (NO_PEERMEM, {"peer-memory": "fail"}),
    "older peermem": (NO_PEERMEM | {"sys/kernel/mm/memory_peers/nv_mem/version": "1.3"}, {}),
    "dma-buf": (NO_PEERMEM | OPEN_DRIVER, {}),
    "old kernel": (
        NO_PEERMEM | OPEN_DRIVER | {"proc/sys/kernel/osrelease": "5.4.0"},
        {"peer-memory": "fail"},
    ),
    "a far nic": (FAR_NIC, {"gpu-nic-distance": "warn"}),
    "a far nic allowed": (FAR_NIC | {"NCCL_NET_GDR_LEVEL": "PHB"}, {}),
    "acs on": ({f"{BRIDGE}/config": bridge_config(0x1D)}, {"acs": "warn"}),
    "not root": ({f"{BRIDGE}/config": bytes(64)}, {"acs": "unknown"}),
    "virtual": ({"proc/cpuinfo": "processor\t: 0\nflags\t\t: fpu hypervisor\n"}, {"acs": "unknown"}),
    "memlock": ({"proc/self/limits": LIMIT.format(65536)}, {"memlock": "fail"}),
    "no shared memory": (without("dev/shm"), {"shared-memory": "warn"}),
    "ib disabled": ({"NCCL_IB_DISABLE": "1"}, {"settings": "warn"}),
    "ib disabled for all": ({"etc/nccl.conf": "NCCL_IB_DISABLE=1\n"}, {"settings": "warn"}),
    "and enabled again": ({"etc/nccl.conf": "NCCL_IB_DISABLE=1\n", "NCCL_IB_DISABLE": "0"}, {}),
    "no overlap": ({"XLA_FLAGS": "--xla_gpu_enable_latency_hiding_scheduler=false"}, {"settings": "warn"}),
    "no tool": (without("bin/nvidia-smi"), SMI_CHECKS),
    "a failing tool": (
        {"bin/nvidia-smi": "#!/bin/sh\necho Driver/library version mismatch; exit 18\n"},
        SMI_CHECKS,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_fault_is_found_by_its_own_check_with_a_fix(tmp_path, case):
    changes, expected = CASES[case]
    report = host(tmp_path, changes)
    assert short_of_passing(report) == expected
    assert all(
        check["evidence"] and (check["mend"] or check["status"] == "pass") for check in report["checks"]
    )
    assert compare([report])["ok"] == ("fail" not in expected.values())


def test_a_hanging_tool_is_asked_once_and_leaves_its_checks_unknown(tmp_path):
    hang = {"bin/nvidia-smi": '#!/bin/sh\necho >> "$HOME/asked"; /bin/sleep 30\n'}
    assert short_of_passing(host(tmp_path, hang, patience=1)) == SMI_CHECKS
    assert (tmp_path / "asked").read_text() == "\n"


def test_the_host_that_differs_is_named(tmp_path, capsys):
    reports = [host(tmp_path / name, NO_PEERMEM if name == "c" else {}) | {"host": name} for name in "abcd"]
    report = compare(reports)
    assert [(each["name"], each["hosts"], each["ranks"]) for each in report["differences"]] == [
        ("peer-memory", ["c"], [2])
    ]
    show_hosts(report)
    assert "c (rank 2) differs" in capsys.readouterr().out


def test_a_laptop_hears_what_works_and_no_alarm(tmp_path, capsys):
    report = compare(
        [host(tmp_path, without("proc/driver", "sys", "bin", "site/nvidia", "site/jax_cuda", "usr"))]
    )
    show_hosts(report)
    said = capsys.readouterr().out
    assert report["ok"] and "run on the CPU" in said and ".[plan]" in said
    assert "fail" not in said and "warn" not in said


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without a GPU")
def test_the_command_exits_0_without_a_gpu_and_asks_xla_itself_about_its_flags(cli, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    report = json.loads(cli("doctor", "--json").stdout)
    evidence = {check["name"]: check["evidence"] for check in report["checks"]}
    assert "NCCL_P2P_DISABLE=1" in evidence["settings"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_long_gone=true")
    assert "xla_gpu_long_gone" in software.settings(System(patience=120)).evidence
