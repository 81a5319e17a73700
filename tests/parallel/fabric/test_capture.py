import json
import os
import socket

import pytest

from treadle.errors import TreadleError
from treadle.parallel.fabric.doctor import capture_log, report_transport

LINE = "a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/{}\n"


@pytest.fixture(autouse=True)
def env(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    return os.environ


def alone(value):
    return [json.loads(json.dumps(value))]


def test_the_log_lands_in_the_folder_and_gdr_passes_quietly(env, tmp_path, capsys):
    folder = tmp_path / "100%h"
    folder.mkdir()
    capture_log(folder, 0)
    assert (env["NCCL_DEBUG"], env["NCCL_DEBUG_FILE"]) == ("INFO", f"{tmp_path}/100%%h/nccl-0.log")
    (folder / "nccl-0.log").write_text(LINE.format("IB/0/GDRDMA"))
    report_transport(folder, 0, alone, require_gdr=True)
    assert json.loads((folder / "nccl.json").read_text())["transport"] == "gdr"
    assert "WARNING" not in capsys.readouterr().err


def test_another_ranks_fallback_warns_and_can_be_fatal(env, tmp_path, capsys):
    theirs = []
    for rank, network in ((1, "Socket/0"), (0, "IB/0/GDRDMA")):
        env.pop("NCCL_DEBUG_FILE", None)
        capture_log(tmp_path, rank)
        (tmp_path / f"nccl-{rank}.log").write_text(LINE.format(network))
        report_transport(tmp_path, rank, lambda mine: theirs.append(mine) or theirs, require_gdr=False)
    assert "WARNING: NCCL transport: socket" in capsys.readouterr().err
    with pytest.raises(TreadleError, match=r"require_gdr.*socket"):
        report_transport(tmp_path, 0, lambda mine: theirs, require_gdr=True)


def test_the_users_own_log_file_is_kept_read_and_copied(env, tmp_path):
    env.update(NCCL_DEBUG_FILE=f"{tmp_path}/mine.%h.%p", NCCL_DEBUG_SUBSYS="ALL")
    capture_log(tmp_path, 0)
    assert (env["NCCL_DEBUG_FILE"], env["NCCL_DEBUG_SUBSYS"]) == (f"{tmp_path}/mine.%h.%p", "ALL")
    (tmp_path / f"mine.{socket.gethostname().split('.')[0]}.{os.getpid()}").write_text(LINE.format("IB/0"))
    assert report_transport(tmp_path, 0, alone, require_gdr=False).transport == "host-rdma"
    assert (tmp_path / "nccl-0.log").read_text() == LINE.format("IB/0")


def test_a_quiet_level_in_the_users_file_stands_and_the_verdict_says_why_it_is_unknown(env, tmp_path, capsys):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=WARN\n")
    capture_log(tmp_path, 0)
    assert not [name for name in env if name.startswith("NCCL")]
    assert report_transport(tmp_path, 0, alone, require_gdr=False).transport == "unknown"
    assert "NCCL_DEBUG=WARN hides" in capsys.readouterr().err


def test_one_host_needs_no_log_to_pass_and_is_told_of_shm(env, tmp_path, capsys):
    capture_log(tmp_path, 0)
    assert report_transport(tmp_path, 0, alone, require_gdr=True, one_host=True).transport == "intra-node"
    assert "warning" not in capsys.readouterr().err.lower()
    line = "a:1:2 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct\n"
    (tmp_path / "nccl-0.log").write_text(line)
    report_transport(tmp_path, 0, alone, require_gdr=True, one_host=True)
    assert "Warning: On a, GPUs talk through host memory" in capsys.readouterr().err
