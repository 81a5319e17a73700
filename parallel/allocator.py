"""Tells glibc to keep freed memory, within bounds. XLA on a CPU allocates its buffers anew for every step."""

import ctypes
import functools
import mmap
import os
import platform
import threading
from pathlib import Path

ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}
_PARAMETERS = (-1, -4, -8)  # mallopt's numbers for the same three settings.
_SLACK = 64 << 20  # Bytes by which freed memory may raise the process's peak.
_TICK = 0.025
_STATM = Path("/proc/self/statm")


@functools.cache
def keep_freed_memory() -> None:
    """Saves a page fault for each page of each buffer. The user's own MALLOC_* settings stand."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for (variable, value), parameter in zip(ENVIRONMENT.items(), _PARAMETERS, strict=True):
            if variable not in os.environ:
                libc.mallopt(parameter, int(value))
        if _STATM.exists():
            threading.Thread(target=_trim_at_peaks, args=(libc,), name="treadle-heap", daemon=True).start()


def _trim_at_peaks(libc: ctypes.CDLL) -> None:
    """Returns freed pages to the system whenever the process outgrows the most that it has needed.

    A step's temporaries are one block. A small allocation in its gap leaves that too short for the next step,
    and the process would then hold the block twice, or more. That shows only while the step runs, hence a
    thread. Steps that reuse their block set no new peak, and so pay nothing.
    """
    needed, never = _resident(), threading.Event()
    while not never.wait(_TICK):  # Not time.sleep, which tests often replace.
        if _resident() > needed + _SLACK:
            libc.malloc_trim(0)
            needed = max(needed, _resident())


def _resident() -> int:
    try:
        return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:  # The process is out of file descriptors for now.
        return 0
