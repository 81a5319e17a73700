"""The logs here are written from the format strings in NCCL's source."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.parallel.fabric import verdict as verdicts
from treadle.parallel.fabric.doctor import describe
from treadle.parallel.fabric.verdict import combine, judge

SPELLINGS = {
    "2.4": "Ring 0{channel} : {a} -> {b} [{way}] via NET/{net}",
    "2.5": "Ring 0{channel} : {a}[1b000] -> {b}[c7000] [{way}] via NET/{net}",
    "2.8": "Channel 0{channel} : {a}[1b000] -> {b}[c7000] [{way}] via NET/{net}",
    "2.22": "Channel 0{channel}/0 : {a}[1] -> {b}[0] [{way}] via NET/{net}",
}
# None of these shows the transport, though each looks as if it did.
TRAPS = [
    "NET/Socket : Using [0]eth0:10.0.0.1<0>",
    "NET/IB : GPU Direct RDMA Enabled for HCA 0 'mlx5_0'",
    "Connected all rings, use ring PXN 0 GDR 1",
    "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
    "Channel 01 : 1[1] -> 0[0] via SHM/direct/direct",
]


def said(rank, text, host=None):
    return f"{host or f'node{rank}'}:{100 + rank}:{200 + rank} [0] NCCL INFO {text}\n"


def rank_log(rank, send, receive=None, version="2.22", ranks=2):
    peer = (rank + 1) % ranks
    lines = [*TRAPS, f"comm 0x1 rank {rank} nRanks {ranks} nNodes {ranks} localRanks 1 localRank 0 MNNVL 0"]
    for channel in range(2):
        spell = SPELLINGS[version].format
        lines.append(spell(channel=channel, a=peer, b=rank, way="receive", net=receive or send))
        lines.append(spell(channel=channel, a=rank, b=peer, way="send", net=send))
    return "".join(said(rank, line) for line in lines)


def one_node(line, ranks=range(2)):
    return "".join(said(rank, text.format(rank=rank), "box") for rank in ranks for text in (*TRAPS, line))


GDR = "IB/0/GDRDMA"
JOBS = {
    "gdr": rank_log(0, GDR) + rank_log(1, GDR),
    "partial-gdr": rank_log(0, GDR) + rank_log(1, "IB/0"),
    "host-rdma": rank_log(0, "IB/0") + rank_log(1, "IB/1"),
    "socket": rank_log(0, GDR) + rank_log(1, "Socket/0"),
    "intra-node": one_node("comm 0x1 rank {rank} nRanks 2 nNodes 1 localRanks 2 localRank {rank} MNNVL 0"),
    "unknown": one_node("comm 0x1 rank {rank} nRanks 16 nNodes 2 localRanks 8 localRank {rank} MNNVL 0"),
}


@pytest.fixture(scope="module")
def verdict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def of(*logs):
        for number, log in enumerate(logs):
            (folder / f"{number}.log").write_bytes(log.encode() if isinstance(log, str) else log)
        return judge(folder / f"{number}.log" for number in range(len(logs)))

    return of


@pytest.mark.parametrize("version", SPELLINGS)
@pytest.mark.parametrize(
    ("send", "receive", "expected"),
    [
        (GDR, GDR, "gdr"),
        ("IBext_v8/3(5)/GDRDMA(PCI)/Shared", "AWS Libfabric/1/GDRDMA", "gdr"),
        ("IB/0", GDR, "partial-gdr"),
        (GDR, "IB/0/Shared", "partial-gdr"),
        ("AWS Libfabric/0", "IB/2(1)", "host-rdma"),
        ("Socket/0", GDR, "socket"),
        ("Socket/1/Shared", "FastSocket/0", "socket"),
    ],
)
def test_channel_lines_of_every_version_decide_in_both_directions(verdict, version, send, receive, expected):
    found = verdict(rank_log(0, send, receive, version), rank_log(1, send, receive, version))
    assert (found.transport, found.ranks, found.ranks_without_log) == (expected, {0, 1}, [])


def over_nvlink(rank, nodes):
    communicator = f"comm 0x1 rank {rank} nRanks 2 nNodes {nodes} localRanks 2 localRank {rank} MNNVL 1"
    return said(rank, communicator) + said(rank, f"Channel 00/0 : {rank}[0] -> {1 - rank}[0] via P2P/MNNVL")


def test_hosts_joined_by_nvlink_cross_no_network(verdict):
    logs = over_nvlink(0, 1), over_nvlink(1, 1)
    for found in (verdict(*logs), combine([verdict(log).as_json() for log in logs])):
        assert (found.transport, found.mnnvl, len(found.hosts)) == ("intra-node", True, 2)
        assert "between hosts too" in describe(found)


def test_nvlink_between_some_hosts_does_not_excuse_the_network_between_others(verdict):
    assert verdict(over_nvlink(0, 2)).transport == "unknown"
    found = verdict(over_nvlink(0, 2), rank_log(1, "Socket/0"))
    assert found.transport == "socket" and "joined by NVLink" in describe(found)
    assert not verdict(JOBS["gdr"]).mnnvl


@pytest.mark.parametrize("way", ["SHM/direct/direct", "SHM/CE/direct", "direct shared memory"])
def test_a_host_whose_gpus_talk_through_its_memory_is_named(verdict, way):
    line = "Channel 00 : 0[0] -> 1[1] via "
    logs = said(0, line + "P2P/IPC"), said(1, line + way)
    found = combine([verdict(log).as_json() for log in logs])
    assert found.as_json()["shm_hosts"] == ["node1"]
    assert "On node1, GPUs talk through host memory" in describe(found)


def test_collnet_lines_count(verdict):
    line = "CollNet 00/0 : 0 [send] via COLLNET/SHARP/0"
    assert verdict(said(0, line + "/GDRDMA")).transport == "gdr"
    assert verdict(JOBS["gdr"] + said(0, line)).transport == "partial-gdr"


def test_libfabric_over_its_tcp_provider_is_a_socket(verdict):
    log = said(0, "NET/OFI Selected Provider is tcp") + rank_log(0, "AWS Libfabric/0")
    assert verdict(log).transport == "socket"


def test_without_channel_lines_one_node_must_be_shown_and_is_never_guessed(verdict):
    old = "comm 0x1 rank {rank} nranks 2 cudaDev {rank} nvmlDev {rank} - Init COMPLETE"
    assert verdict(one_node(old)).transport == "intra-node"
    assert verdict(one_node(old, ranks=[0])).transport == "unknown"
    assert verdict(one_node("Using network IB")).transport == "unknown"
    assert verdict("").transport == "unknown"
    assert verdict(JOBS["intra-node"], JOBS["unknown"]).transport == "unknown"
    assert verdict(JOBS["intra-node"], JOBS["intra-node"].replace("box", "other")).transport == "unknown"


def test_the_evidence_names_the_host_rank_and_line_and_the_cause(verdict):
    cause = "NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'"
    bad = said(2, cause) + rank_log(2, "IB/0", ranks=4)
    found = verdict(rank_log(0, GDR, ranks=4), bad)
    worst = found.channels[0]
    assert (worst.host, worst.path, worst.ranks, worst.count) == ("node2", "host-rdma", {2}, 4)
    assert worst.file.endswith("1.log") and bad.splitlines()[worst.line_number - 1].endswith(worst.line)
    assert found.causes == [f"node2: {cause}"]


def test_ranks_without_a_log_are_listed_and_change_nothing(verdict):
    found = verdict(rank_log(0, GDR, ranks=4), rank_log(2, GDR, ranks=4))
    assert (found.transport, found.ranks_without_log) == ("gdr", [1, 3])


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines()).encode()


MANGLINGS = {
    "none": str.encode,
    "srun": each_line(lambda line: f" 12: {line}"),
    "mpirun": each_line(lambda line: f"[1,3]<stdout>:{line}"),
    "torchrun": each_line(lambda line: f"[default0]:{line}"),
    "timestamps": each_line(lambda line: f"[2026-05-05 06:16:47] {line}"),
    "colour": each_line(
        lambda line: f"\x1b[36m(pid=7)\x1b[0m {line.replace('/G', chr(27) + '[1;31m/G')}\x1b[0m"
    ),
    "docker": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stdout"})),
    "trailing spaces": each_line(lambda line: line + "  "),
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "cr": lambda log: log.replace("\n", "\r").encode(),
    "no final newline": lambda log: log.rstrip().encode(),
    "utf-16": lambda log: log.encode("utf-16"),
    "stray bytes": lambda log: b"\xff\xfe\x00" + log.encode().replace(b"/0", b"/0\x00\xc3"),
    "gzip": lambda log: gzip.compress(log[:100].encode()) + gzip.compress(log[100:].encode()),
    "cut gzip": lambda log: gzip.compress(log.encode())[:-8],
    "no beginning": lambda log: (log.splitlines(keepends=True)[-1][1:] + log).encode(),
}


@pytest.mark.parametrize("mangling", MANGLINGS)
@pytest.mark.parametrize("expected", JOBS)
def test_the_way_a_log_was_kept_does_not_change_its_verdict(verdict, expected, mangling):
    assert verdict(MANGLINGS[mangling](JOBS[expected])).transport == expected


@pytest.mark.parametrize("expected", JOBS)
def test_a_line_cut_at_any_byte_does_not_change_the_verdict(verdict, expected):
    log = JOBS[expected]
    last = log.splitlines(keepends=True)[-1]
    for cut in range(len(last)):
        assert verdict(log + last[:cut]).transport == expected, last[:cut]
        interleaved = last[:cut] + last + last[cut:]
        assert verdict(log + interleaved).transport == expected, interleaved


def test_a_line_that_a_launcher_broke_in_two_does_not_change_the_verdict(verdict):
    last = JOBS["gdr"].splitlines()[-1]
    for cut in range(len(last)):
        assert verdict(f"{JOBS['gdr']}{last[:cut]}\n[1,1]<stdout>:{last[cut:]}\n").transport == "gdr", cut


@given(st.sampled_from(list(JOBS)), st.randoms(), st.binary(max_size=60), st.integers(300, 900))
def test_order_noise_and_block_size_do_not_change_the_verdict(verdict, expected, random, noise, block):
    lines = [*JOBS[expected].encode().splitlines(keepends=True), noise + b"\n"]
    random.shuffle(lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdicts, "BLOCK", block)
        assert verdict(b"start\n" + b"".join(lines)).transport == expected


@pytest.mark.parametrize("filler", [rank_log(0, GDR).encode(), b"x" * 1000], ids=["lines", "one line"])
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch, filler):
    monkeypatch.setattr(verdicts, "BLOCK", 1 << 14)
    (tmp_path / "log").write_bytes(filler * 4000 + b" " + rank_log(1, "Socket/0").encode())
    tracemalloc.start()
    found = judge([tmp_path / "log"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.transport == "socket" and peak < (tmp_path / "log").stat().st_size / 5


def test_verdicts_of_single_ranks_combine_to_that_of_the_job(verdict):
    logs = rank_log(0, GDR, ranks=3), rank_log(1, "IB/0", ranks=3)
    found = combine([json.loads(json.dumps(verdict(log).as_json())) for log in logs])
    assert (found.transport, found.ranks_without_log, found.hosts) == ("partial-gdr", [2], {"node0", "node1"})


def test_a_missing_file_and_another_archive_are_refused(verdict, tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        judge([tmp_path / "absent"])
    with pytest.raises(InputError, match="Unpack"):
        verdict(b"PK\x03\x04" + JOBS["gdr"].encode())


def test_the_command_takes_several_files(cli, tmp_path):
    (tmp_path / "a.log").write_text(rank_log(0, GDR))
    (tmp_path / "b.gz").write_bytes(gzip.compress(rank_log(1, "IB/0").encode()))
    done = cli("doctor", "--nccl-log", tmp_path / "a.log", tmp_path / "b.gz", "--json")
    assert json.loads(done.stdout)["transport"] == "partial-gdr"
    assert "node1, rank 1: host-rdma" in cli("doctor", "--nccl-log", tmp_path).stdout
