"""A process that makes shards.

multiprocessing would not do. Forking is unsafe once JAX has threads, and spawning runs the user's script
again, which would start its training once more in each worker.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from treadle.data.prepare.shard import Job, Task, make_shard
from treadle.errors import TreadleError


class Worker:
    """The parent's end. The process ends when the parent does, since its pipes then close."""

    def __init__(self, job: Job, threads: int) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "RAYON_NUM_THREADS": str(threads),  # For tokenizers 0.2x.
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [sys.executable, "-P", "-m", __name__, str(threads)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        self._unsent = [job]

    def make_shard(self, task: Task, advance: Callable[[int], None]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            if self._unsent:
                _send(self._process.stdin, self._unsent.pop())
            _send(self._process.stdin, task)
            while isinstance(answer := pickle.load(self._process.stdout), int):
                advance(answer)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise TreadleError(
                f"A worker ended with status {self._process.wait()} while it read {task.pieces[0].path}. "
                "If memory ran out, use fewer --workers. Repeat the command to go on."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)


@contextmanager
def tokenizer_threads(count: int) -> Iterator[None]:
    """Limits the threads of tokenizers 1.0, whose setting is the whole process's."""
    import tokenizers

    limit = getattr(tokenizers, "set_max_threads", lambda count: None)
    before = getattr(tokenizers, "get_max_threads", lambda: None)()
    limit(count)
    try:
        yield
    finally:
        limit(before)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends us.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not write into the answers.
    with suppress(EOFError, pickle.UnpicklingError), tokenizer_threads(threads):
        job = pickle.load(sys.stdin.buffer)
        gc.freeze()  # Or each collection, of which short documents cause many, would search the libraries.
        while True:
            task = pickle.load(sys.stdin.buffer)
            try:
                _send(answers, make_shard(job, task, lambda done: _send(answers, done)))
            except (TreadleError, OSError) as error:
                _send(answers, error)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
