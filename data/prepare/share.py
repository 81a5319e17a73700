"""Shares the shards among this process's workers, and among processes through the file system.

A shard is done when its receipt is there. A lock on it only saves work: two processes that make the same
shard write the same bytes, so a file system without locks gives the same dataset.
"""

import fcntl
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from rich import progress

from treadle.data.prepare.shard import Job, Task, make_shard
from treadle.data.prepare.worker import Worker, tokenizer_threads
from treadle.data.store.dataset import MANIFEST
from treadle.errors import InputError
from treadle.files import read_json, write_json
from treadle.terminal import console, say

Step = Callable[[Task], dict[str, Any]]
_QUIET_BELOW = 2**24  # Bytes that are over before a progress bar could be read.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_receipt(job: Job, task: Task) -> dict[str, Any] | None:
    path = job.scratch / f"{task.name}.json"
    receipt = read_json(path) if path.exists() else {}
    return receipt if receipt.get("key") == task.key else None


def share(
    job: Job, tasks: list[Task], step: Step | None = None, *, workers: int, rank: int, ranks: int
) -> list[dict[str, Any]]:
    """The tasks' receipts, when every one is done by this process or another.

    A task is to make a shard from its pieces. Or it is `step`, which works outside Python, so threads serve.
    """
    # Each rank starts on a share of its own, and then helps the others from the far end of theirs.
    first, stop = len(tasks) * rank // ranks, len(tasks) * (rank + 1) // ranks
    order = tasks[first:stop] + (tasks[stop:] + tasks[:first])[::-1]
    pending = deque(task for task in order if not read_receipt(job, task))
    total, left = (sum(piece.size for task in some for piece in task.pieces) for some in (tasks, pending))
    if 0 < len(pending) < len(tasks) and not (rank or step):
        say(f"Going on: {len(tasks) - len(pending):,} of {len(tasks):,} shards are done already.")
    count = max(1, min(workers, len(pending)))
    # With fewer shards than workers, as from one compressed file, the tokenizer's threads use the rest.
    threads, failures = workers // count, list[BaseException]()

    def work(make: Callable[[Task, Callable[[int], None]], dict[str, Any]]) -> None:
        try:
            _work(job, pending, make, advance)
        except BaseException as error:
            failures.append(error)

    def advance(size: int) -> None:
        if failures:
            raise CancelledError
        show(size)

    with ExitStack() as stack:
        show = stack.enter_context(_progress(total, total - left, shown=not rank and left > _QUIET_BELOW))
        stack.enter_context(tokenizer_threads(threads))
        team = [stack.enter_context(closing(Worker(job, threads))) for _ in range(0 if step else count - 1)]
        pool = stack.enter_context(ThreadPoolExecutor(count))
        for worker in team:
            stack.callback(worker.stop)
        # This process has the tokenizer loaded, so it is a worker too.
        own: Callable = (lambda task, _: step(task)) if step else partial(make_shard, job)
        others = [own] * (count - 1) if step else [worker.make_shard for worker in team]
        helping = [pool.submit(work, make) for make in others]
        work(own)
        try:
            while not failures and wait(helping, timeout=0.2).not_done:
                pass
        except KeyboardInterrupt as interrupt:
            failures.append(interrupt)
    if failures:
        raise failures[0]
    receipts = [receipt for task in tasks if (receipt := read_receipt(job, task))]
    if len(receipts) < len(tasks):
        raise InputError(
            f"Another `prepare`, with other input, is writing to {job.out}. Choose another --out."
        )
    return receipts


def _work(job: Job, pending: deque[Task], make: Callable, advance: Callable[[int], None]) -> None:
    """Takes tasks until there are none. `advance` raises when it is time to give up."""
    busy: set[str] = set()
    while True:
        try:
            task = pending.popleft()
        except IndexError:
            return
        with _lock(job, task) as free:
            if read_receipt(job, task):
                advance(sum(piece.size for piece in task.pieces))
            elif (job.out / MANIFEST).exists():  # Another process has finished, and removed the receipts.
                return
            elif free:
                receipt = job.scratch / f"{task.name}.json"
                receipt.unlink(missing_ok=True)  # One from other input must not outlive its shard.
                write_json(receipt, make(task, advance) | {"key": task.key})
            else:  # Come back to it, in case the process that has it dies.
                pending.append(task)
                if task.name in busy:
                    busy.clear()
                    time.sleep(0.2)
                busy.add(task.name)
        advance(0)


@contextmanager
def _lock(job: Job, task: Task) -> Iterator[bool]:
    """Whether we may make the shard. The system lets go of the lock when its process dies."""
    with (job.scratch / f"{task.name}.lock").open("ab") as file:
        free = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            free = False
        except OSError:
            pass  # This file system has no locks.
        yield free


@contextmanager
def _progress(total: int, done: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. In a log, a line for each tenth."""
    amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()]
    live = shown and (console.is_terminal or console.is_jupyter)
    columns: list = ["Preparing", progress.BarColumn(), *amounts, "left"]
    bar = progress.Progress(*columns, console=console, transient=True, disable=not live)
    row, tenths = bar.add_task("", total=total, completed=done), {10}

    def advance(size: int) -> None:
        bar.advance(row, size)
        if shown and not live and (tenth := int(bar.tasks[0].percentage) // 10) not in tenths and tenth:
            tenths.add(tenth)
            say(f"Preparing: {', '.join(str(column.render(bar.tasks[0])) for column in amounts)} left")

    with bar if live else ExitStack():
        yield advance
