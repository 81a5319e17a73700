import platform
import subprocess
import sys

import pytest

# Steps whose blocks never fit an earlier one's gap, and then steps that reuse a block.
PROGRAM = """
import ctypes, resource, time
from treadle.parallel.allocator import keep_freed_memory

keep_freed_memory()
libc, MB = ctypes.CDLL(None), 2**20
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

def step(size, pinned):
    block = libc.malloc(size * MB)
    for at in range(0, size, 10):
        ctypes.memset(block + at * MB, 1, 10 * MB)
        time.sleep(0.01)
    if pinned:
        libc.malloc(size * MB)  # Never touched. It keeps the gaps apart.
    libc.free(block)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

faults = [step(size, True) for size in (200, 210, 220, 230)] + [step(230, False) for _ in range(5)]
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak) // 1024, faults[1] - faults[0], faults[-1] - faults[-3])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_blocks_do_not_pile_up_and_one_that_is_reused_is_kept():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    peak, fresh_faults, later_faults = map(int, done.stdout.split())
    assert peak < 2 * 230  # All four blocks are 860 MB.
    assert later_faults < fresh_faults / 10
