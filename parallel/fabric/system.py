"""A read-only view of one host: its files, tools, libraries, packages and NCCL settings."""

import ctypes
import functools
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple


class Check(NamedTuple):
    status: Literal["pass", "warn", "fail", "unknown"]
    evidence: str
    """Free of host names and clock readings, so that like hosts give like text."""
    mend: str = ""
    """How to fix it. The name is a key of `doctor --json`."""


class Unanswered(Exception):
    """A tool is missing, failed or hung. The check that needed it is unknown."""


@dataclass
class System:
    root: Path = Path("/")
    env: Mapping[str, str] = field(default_factory=lambda: os.environ)
    package_path: list[str] = field(default_factory=lambda: sys.path)
    python: str = sys.executable
    patience: float = 15
    """Seconds to wait for a tool. A driver that has gone idle takes several to wake."""
    _answers: dict[tuple[str, ...], str | Unanswered] = field(default_factory=dict)

    def read(self, path: str | Path) -> str:
        """A file's text, or nothing if it cannot be read."""
        try:
            return self.locate(path).read_text(errors="replace").strip()
        except OSError:
            return ""

    def locate(self, path: str | Path) -> Path:
        """A string is a path on the host, and a Path has been located already."""
        return path if isinstance(path, Path) else self.root / path.lstrip("/")

    def glob(self, pattern: str) -> list[Path]:
        return sorted(self.root.glob(pattern.lstrip("/")))

    def run(self, *command: str, slowness: float = 1) -> str:
        """A tool's output. Raises Unanswered, and does not ask a tool that hung a second time."""
        answer = self._answers.get(command[:1]) or self._answers.get(command)
        if answer is None:
            answer = self._answers[command] = self._run(command, self.patience * slowness)
        if isinstance(answer, Unanswered):
            raise answer
        return answer

    def _run(self, command: tuple[str, ...], seconds: float) -> str | Unanswered:
        name, tool = Path(command[0]).name, self.which(command[0])
        if not tool:
            return Unanswered(f"{name} is not installed")
        # Its children could hold a pipe open, and a call stuck in the driver outlives a kill.
        with tempfile.TemporaryFile() as output:
            try:
                process = subprocess.Popen(
                    [tool, *command[1:]],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self.env,
                    start_new_session=True,
                )
                status = process.wait(seconds)
            except OSError as error:
                return Unanswered(f"{name} cannot run: {error.strerror}")
            except subprocess.TimeoutExpired:
                with suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(0.2)
                hung = self._answers[command[:1]] = Unanswered(f"{name} did not answer in {seconds:g} s")
                return hung
            output.seek(0)
            text = re.sub(r"\x1b\[[0-9;]*m", "", output.read(1 << 20).decode(errors="replace"))
        last_line = text.strip().rpartition("\n")[2][-300:]
        return Unanswered(f"{name} failed: {last_line or f'exit status {status}'}") if status else text

    def which(self, tool: str) -> str | None:
        return shutil.which(tool, path=self.env.get("PATH", ""))

    def package(self, name: str) -> importlib.metadata.Distribution | None:
        return next(iter(importlib.metadata.distributions(name=name, path=self.package_path)), None)

    def library(self, name: str) -> Path | None:
        """The file behind a shared library's name, whose own name usually ends in its full version."""
        folders = [folder for folder in self.env.get("LD_LIBRARY_PATH", "").split(":") if folder]
        for conf in self.glob("/etc/ld.so.conf.d/*.conf"):
            folders += re.findall(r"^/\S+", self.read(conf), re.MULTILINE)
        folders += ["/usr/lib64", "/usr/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"]
        files = (self.locate(folder) / name for folder in folders)
        return next((file.resolve() for file in files if os.access(file, os.F_OK)), None)

    def loads(self, library: Path) -> bool:
        try:
            ctypes.CDLL(str(library))
        except OSError:
            return False
        return True

    @functools.cached_property
    def gpus(self) -> list[Path]:
        """NVIDIA's display devices on the PCI bus, which are there with or without a driver."""
        return [
            device
            for device in self.glob("/sys/bus/pci/devices/*")
            if self.read(device / "vendor") == "0x10de" and self.read(device / "class").startswith("0x03")
        ]

    @functools.cached_property
    def nccl_settings(self) -> dict[str, str]:
        """What NCCL will see: the environment, over the user's file, over the administrator's."""
        users = self.env.get("NCCL_CONF_FILE") or f"{self.env.get('HOME', '')}/.nccl.conf"
        text = f"{self.read('/etc/nccl.conf')}\n{self.read(users)}"
        in_files = dict(re.findall(r"^(NCCL_\w+)=(.*?)\s*$", text, re.MULTILINE))
        return in_files | {
            name: value for name, value in self.env.items() if name.startswith("NCCL_") and value
        }
