"""Starts the PyTorch twin, in $TREADLE_REFERENCE_PYTHON or else in this Python."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.parallel.allocator import ENVIRONMENT


def twin_command(*arguments: str) -> list[str]:
    python = os.environ.get("TREADLE_REFERENCE_PYTHON", sys.executable)
    probe = "import importlib.util as util; raise SystemExit(util.find_spec('torch') is None)"
    try:
        subprocess.run([python, "-c", probe], check=True)
    except (OSError, subprocess.CalledProcessError):
        raise InputError(
            f"This benchmark needs PyTorch, which {python} lacks. Install it there, or set "
            "TREADLE_REFERENCE_PYTHON to a Python that has it."
        ) from None
    return [python, "-P", str(Path(__file__).with_name("twin.py")), *arguments]


@contextmanager
def twin(shape: dict[str, Any]) -> Iterator[Callable[[str, int], dict[str, float]]]:
    """A function that has the twin take some "eager" or "compiled" steps. It has our allocator settings."""
    command, pipe = twin_command("serve", json.dumps(shape)), subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=ENVIRONMENT | os.environ
    ) as process:

        def take(mode: str, steps: int) -> dict[str, float]:
            print(mode, steps, file=process.stdin, flush=True)
            if process.stdout is None or not (answer := process.stdout.readline()):
                raise TreadleError("The PyTorch twin stopped. Its error is above.")
            return json.loads(answer)

        yield take
