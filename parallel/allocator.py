"""Tells glibc to keep freed memory. XLA on a CPU allocates its buffers anew for every step."""

import ctypes
import os
import platform

ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}
_PARAMETERS = (-1, -4, -8)  # mallopt's numbers for the same three settings.


def keep_freed_memory() -> None:
    """Saves a page fault for each page of each buffer. The user's own MALLOC_* settings stand."""
    if platform.libc_ver()[0] == "glibc":
        for (variable, value), parameter in zip(ENVIRONMENT.items(), _PARAMETERS, strict=True):
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, int(value))
