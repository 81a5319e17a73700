"""The transport that NCCL really used, judged from the channel lines of its log (NCCL 2.4 onward)."""

import dataclasses
import gzip
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.terminal import warn

MOST_HOSTS = 4096  # Further hosts are judged too, under one name.

_WORTH_READING = re.compile(
    rb"NET/|anks |nNodes |GDR|NCCL_|libibverbs|Direct RDMA|MNNVL|via SHM|shared memory"
)
_HOST = re.compile(r"(?<![\w.-])([\w.-]{1,255}):\d+:\d+ \[\d+\] (?:\S+ )?NCCL [A-Z]+ ")
_CHANNEL = re.compile(
    r"(?:(?<!\d)(?P<first>\d{1,6})(?:\[\w*\])?(?: -> (?P<second>\d{1,6})(?:\[\w*\])?)? "
    r"\[(?P<way>send|receive)\] )?"
    r"via (?:COLL)?NET/(?P<network>[\w -]{0,40})(?P<nic>/\d+(?:\(\d+\))?)?"
)
_SHM = re.compile(r"via (?:SHM/|direct shared memory)")  # The second is how older versions say it.
_MNNVL = re.compile(r"via P2P/MNNVL|\bMNNVL 1\b")
_COMMUNICATOR = re.compile(r"\brank (\d{1,6}) n[rR]anks (\d{1,6}) ")
_NODES = re.compile(r"\bnNodes (\d{1,6})\s")
_LINE_END = re.compile(r"""[\s"',<\\]""")
_SUFFIX_ALONE = re.compile(r"(?:^|[\s:>|\]])/GDRDMA(?:\(PCI\))?(?:/Shared)?\s*$")
_TCP_PROVIDER = re.compile(r"NET/OFI Selected [Pp]rovider is (?:tcp|sockets)")
# None of these decides anything. They say why, once the channel lines have said what.
_CAUSES = re.compile(
    r"Direct RDMA Disabled for \w{3}|NET/IB : No device found|Failed to open libibverbs|"
    r"NCCL_(?:IB_DISABLE|IB_HCA|NET|NET_GDR_LEVEL|NET_GDR_READ|DMABUF_ENABLE) set "
)

MEANINGS = {
    "gdr": "Every network channel goes straight between GPU memory and the NIC (GPUDirect RDMA).",
    "partial-gdr": "Some network channels go through host memory, and the slowest sets the pace.",
    "host-rdma": "The network channels use RDMA, but copy through host memory: GPUDirect RDMA is off.",
    "socket": "Network channels run over TCP, which is usually several times slower than RDMA.",
    "intra-node": "The job ran on one node, so nothing crossed a network.",
    "unknown": "The log has no whole network channel line, and does not show a job on one node.",
}
ONE_NVLINK_DOMAIN = (
    "NVLink joins all the job's GPUs, between hosts too (MNNVL), so nothing crossed a network."
)
SHM_FIX = (
    "That is normal for GPUs without NVLink. Otherwise use --gpus-per-node rather than Slurm's "
    "--gpus-per-task, unset NCCL_P2P_DISABLE, and see nvlink and acs in `treadle doctor`."
)
FIXES = {
    "partial-gdr": "Run `treadle doctor` on those hosts: see peer-memory, gpu-nic-distance and settings.",
    "host-rdma": "Load nvidia-peermem or use the open kernel driver. `treadle doctor` shows what is amiss.",
    "socket": "Run `treadle doctor` where the job runs: see verbs, ports and settings.",
    "unknown": "Log with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,NET,GRAPH until a collective has run.",
}


@dataclass
class Channels:
    """The network channels of one host that take one path: "gdr", "host-rdma" or "socket"."""

    host: str
    path: str
    file: str
    line_number: int
    line: str
    """The first of them, as an example."""
    count: int = 0
    ranks: set[int] = field(default_factory=set)


@dataclass
class Verdict:
    channels: list[Channels] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)
    """Those that wrote a line."""
    world_size: int = 0
    """The size of the largest communicator, or 0 if no line gives one."""
    nodes: int = 0
    """The most nodes that a communicator says it spans, or 0 if none says."""
    cut_lines: int = 0
    """Channel lines that end too early to tell, and were set aside."""
    causes: list[str] = field(default_factory=list)
    mnnvl: bool = False
    """Whether NCCL used multi-node NVLink. It counts the hosts that are joined so as one node."""
    shm_hosts: set[str] = field(default_factory=set)
    """Those on which some GPUs talk through host memory rather than peer to peer."""

    @property
    def transport(self) -> str:
        paths = {channels.path for channels in self.channels}
        if "socket" in paths:
            return "socket"
        if paths:
            return "partial-gdr" if len(paths) > 1 else paths.pop()
        # NCCL before 2.19 does not count nodes. There, one host that holds every rank shows one node.
        all_here = self.nodes == 0 and self.world_size > 0 and self.hosts and not self.ranks_without_log
        joined = len(self.hosts) <= 1 or self.mnnvl
        return "intra-node" if (self.nodes == 1 or all_here) and joined and not self.cut_lines else "unknown"

    @property
    def meaning(self) -> str:
        by_nvlink = self.mnnvl and self.transport == "intra-node"
        return ONE_NVLINK_DOMAIN if by_nvlink else MEANINGS[self.transport]

    @property
    def ranks_without_log(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.ranks]

    def as_json(self) -> dict[str, Any]:
        return {
            "transport": self.transport,
            "meaning": self.meaning,
            "mend": FIXES.get(self.transport),
            **dataclasses.asdict(self),
            "channels": [
                dataclasses.asdict(channel) | {"ranks": sorted(channel.ranks)} for channel in self.channels
            ],
            "hosts": sorted(self.hosts),
            "shm_hosts": sorted(self.shm_hosts),
            "ranks": sorted(self.ranks),
            "ranks_without_log": self.ranks_without_log,
        }


def judge(paths: Iterable[str | os.PathLike[str]]) -> Verdict:
    """The verdict on one job's logs, plain or gzipped."""
    reader = _Reader()
    for path in paths:
        reader.read(Path(path))
    return reader.verdict()


def combine(parts: list[dict[str, Any]]) -> Verdict:
    """One verdict from the `as_json` of each process's verdict on its own log."""
    return Verdict(
        channels=[
            Channels(**stored | {"ranks": set(stored["ranks"])})
            for part in parts
            for stored in part["channels"]
        ],
        hosts={host for part in parts for host in part["hosts"]},
        ranks={rank for part in parts for rank in part["ranks"]},
        world_size=max(part["world_size"] for part in parts),
        nodes=max(part["nodes"] for part in parts),
        cut_lines=sum(part["cut_lines"] for part in parts),
        causes=list(dict.fromkeys(cause for part in parts for cause in part["causes"]))[:10],
        mnnvl=any(part["mnnvl"] for part in parts),
        shm_hosts={host for part in parts for host in part["shm_hosts"]},
    )


class _Reader:
    def __init__(self) -> None:
        self.found = Verdict()
        self.channels: dict[tuple[str, str], Channels] = {}
        self.members: dict[int, set[int]] = defaultdict(set)  # Ranks seen, by their communicator's size.
        self.causes: dict[str, str] = {}
        self.highest_peer = -1
        self.loose_suffixes = 0
        self.libfabric_is_tcp = False

    def read(self, path: Path) -> None:
        before = 0
        for lines in line_batches(path):
            wanted = Counter(filter(_WORTH_READING.search, lines))
            for line, repeats in wanted.items():
                for channels in self._read_line(line.decode(), repeats):
                    if not channels.file:
                        channels.file, channels.line_number = str(path), before + lines.index(line) + 1
            before += len(lines)

    def _read_line(self, line: str, repeats: int) -> list[Channels]:
        self.loose_suffixes += repeats * bool(_SUFFIX_ALONE.search(line))
        self.libfabric_is_tcp |= bool(_TCP_PROVIDER.search(line))
        # Processes that share a pipe write into each other's lines, so a line may hold several records.
        before, *records = _HOST.split(line)
        touched = []
        for host, record in [("", before), *zip(records[::2], records[1::2], strict=True)]:
            if host and (host in self.found.hosts or len(self.found.hosts) < MOST_HOSTS):
                self.found.hosts.add(host)
            else:
                host = "unnamed"
            if match := _COMMUNICATOR.search(record):
                self.members[int(match[2])].add(int(match[1]))
            if match := _NODES.search(record):
                self.found.nodes = max(self.found.nodes, int(match[1]))
            self.found.mnnvl |= bool(_MNNVL.search(record))
            if _SHM.search(record):
                self.found.shm_hosts.add(host)
            if match := _CAUSES.search(record):
                self.causes.setdefault(match[0], f"{host}: {record.strip()[:200]}")
            for match in _CHANNEL.finditer(record):
                path = self._path(match, ended=record.endswith(("\n", "\r")))
                if path is None:
                    self.found.cut_lines += repeats
                    continue
                example = record[max(0, match.start() - 60) : match.end() + 30].strip()
                channels = self.channels.setdefault((host, path), Channels(host, path, "", 0, example))
                channels.count += repeats
                if match["way"]:
                    ends = [int(rank) for rank in (match["first"], match["second"]) if rank]
                    channels.ranks.add(ends[0 if match["way"] == "send" else -1])
                    self.highest_peer = max(self.highest_peer, *ends)
                touched.append(channels)
        return touched

    def _path(self, match: re.Match[str], ended: bool) -> str | None:
        """The path that a channel line shows, or None where /GDRDMA may have been cut off."""
        network, after = match["network"], match.string[match.end() :][:20]
        if "Socket" in network or (self.libfabric_is_tcp and re.search("Libfabric|OFI", network)):
            return "socket"
        if match["nic"] and after.startswith("/G"):
            return "gdr"
        if match["nic"] and (after.startswith("/S") or (ended and _LINE_END.match(after))):
            return "host-rdma"
        return None

    def verdict(self) -> Verdict:
        seen, channels = self.found, list(self.channels.values())
        bare = sum(channel.count for channel in channels if channel.path == "host-rdma")
        if 0 < bare <= self.loose_suffixes - seen.cut_lines:  # A launcher broke them just before /GDRDMA.
            channels = [channel for channel in channels if channel.path != "host-rdma"]
            seen.cut_lines += bare
        largest = max(self.members, default=0)
        # Each communicator numbers its ranks afresh, and a channel line does not say which it belongs to.
        owners = [channel.ranks for channel in channels] if len(self.members) <= 1 else []
        return dataclasses.replace(
            seen,
            channels=sorted(channels, key=lambda channel: (channel.path == "gdr", channel.host)),
            hosts=_whole_names(seen.hosts),
            shm_hosts=_whole_names(seen.shm_hosts),
            ranks=self.members[largest].union(*owners),
            world_size=max(largest, self.highest_peer + 1),
            causes=list(self.causes.values()),
        )


def _whole_names(hosts: set[str]) -> set[str]:
    """One name if all end alike: a cut line can shorten a host's name, or glue its own tail to the front."""
    shortest = min(hosts, key=len, default="")
    return {shortest} if hosts and all(host.endswith(shortest) for host in hosts) else hosts


BLOCK = 1 << 20
_COLOUR = re.compile(rb"(?:\x1b|\\u001b|\\033|#033)\[[0-9;?]*[A-Za-z]")
# NCCL writes plain ASCII. Dropping every other byte also reads UTF-16 and byte-order marks.
_STRAY = bytes(byte for byte in range(256) if not (32 <= byte < 127 or byte in b"\t\n\r\x1b"))
_OTHER_ARCHIVES = (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


def line_batches(path: Path) -> Iterator[list[bytes]]:
    """Lines with their endings, about a megabyte at a time. A line that was cut short has no ending."""
    rest = b""
    for block in _blocks(path):
        text = rest + block.translate(None, _STRAY)
        # A final \r waits for the \n that may follow it.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        if len(text) - end > BLOCK:  # A line without end is passed on in pieces, split between records.
            last = text.rfind(b"NCCL ", -1000)
            end = last - 100 if last >= 0 else len(text) - 200
        text, rest = text[:end], text[end:]
        yield _COLOUR.sub(b"", text).splitlines(keepends=True)
    yield _COLOUR.sub(b"", rest).splitlines(keepends=True)


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            head = raw.peek(8)
            if head.startswith(_OTHER_ARCHIVES):
                raise InputError(f"{path} is an archive other than gzip. Unpack it first.")
            file = gzip.GzipFile(fileobj=raw) if head.startswith(b"\x1f\x8b") else raw
            while block := file.read1(BLOCK):  # Unlike read, it loses nothing ahead of a damaged end.
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile):
        warn(f"{path} is a damaged gzip file. Only the part before the damage was read.")
    except OSError as error:
        raise InputError(f"Cannot read the log {path}: {error.strerror}. Check the path.") from None
