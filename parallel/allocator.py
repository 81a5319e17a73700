"""Tells glibc to keep freed memory. XLA on a CPU allocates its buffers anew for every step."""

import ctypes
import os
import platform

# mallopt's parameters, by the environment variables that set the same things.
_SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_ARENA_MAX": (-8, 1),
}


def keep_freed_memory() -> None:
    """Saves a page fault for each page of each buffer. The user's own MALLOC_* settings stand."""
    if platform.libc_ver()[0] == "glibc":
        for variable, setting in _SETTINGS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(*setting)
