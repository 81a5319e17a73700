"""Starts a PyTorch twin, in $TREADLE_REFERENCE_PYTHON or else in this Python."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.parallel.allocator import ENVIRONMENT

PAUSE = 0.05  # Seconds before each turn, since the last contender's idle threads spin for a moment.


def twin_command(*arguments: str, script: str = "twin.py", needs: Sequence[str] = ()) -> list[str]:
    """`needs` names the modules that `script` imports besides PyTorch."""
    python = os.environ.get("TREADLE_REFERENCE_PYTHON", sys.executable)
    for module, name in {"torch": "PyTorch", **{each: each for each in needs}}.items():
        probe = f"import importlib.util as util; raise SystemExit(util.find_spec({module!r}) is None)"
        try:
            subprocess.run([python, "-c", probe], check=True)
        except (OSError, subprocess.CalledProcessError):
            raise InputError(
                f"This benchmark needs {name}, which {python} lacks. Install it there, or set "
                "TREADLE_REFERENCE_PYTHON to a Python that has it."
            ) from None
    return [python, "-P", str(Path(__file__).with_name(script)), *arguments]


@contextmanager
def answering(command: list[str]) -> Iterator[Callable[[str], Any]]:
    """A function that gives a twin a line and returns its answer. The twin has our allocator settings."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=ENVIRONMENT | os.environ
    ) as process:

        def ask(line: str) -> Any:
            print(line, file=process.stdin, flush=True)
            if process.stdout is None or not (answer := process.stdout.readline()):
                raise TreadleError("The PyTorch twin stopped. Its error is above.")
            return json.loads(answer)

        yield ask


@contextmanager
def twin(shape: dict[str, Any]) -> Iterator[Callable[[str, int], dict[str, float]]]:
    """A function that has the twin take some "eager" or "compiled" steps."""
    with answering(twin_command("serve", json.dumps(shape))) as ask:
        yield lambda mode, steps: ask(f"{mode} {steps}")
