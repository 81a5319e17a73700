"""Shares the shards among this process's workers, and among processes through the dataset's folder.

A shard is done when its receipt is there. A lease on it only saves work: two processes that make the same
shard write the same bytes.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from rich import progress

from treadle.data.prepare.shard import Job, Task, make_shard
from treadle.data.prepare.worker import Worker, tokenizer_threads
from treadle.data.store.dataset import MANIFEST
from treadle.errors import Held, InputError
from treadle.storage import overlapped, read_json, write_json
from treadle.storage.lease import Lease
from treadle.terminal import console, say

Step = Callable[[Task], dict[str, Any]]
_QUIET_BELOW = 2**24  # Bytes that are over before a progress bar could be read.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_receipt(job: Job, task: Task) -> dict[str, Any] | None:
    path = job.scratch / f"{task.name}.json"
    receipt = read_json(path) if path.is_file() else {}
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
    receipts = partial(overlapped, partial(read_receipt, job), remote=job.remote)
    pending = deque(task for task, done in zip(order, receipts(order), strict=True) if not done)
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
    if len(ready := list(filter(None, receipts(tasks)))) < len(tasks):
        raise InputError(
            f"Another `prepare`, with other input, is writing to {job.out}. Choose another --out."
        )
    return ready


def conclude(job: Job, write_manifest: Callable[[Callable[[], None]], None]) -> None:
    """Returns when there is a manifest. One process writes it, and is given the check of its lock."""
    while not (job.out / MANIFEST).is_file():
        with _lock(job, "manifest") as check:
            if check is None:
                time.sleep(0.2)
            elif not (job.out / MANIFEST).is_file():
                write_manifest(check)


def _work(job: Job, pending: deque[Task], make: Callable, advance: Callable[[int], None]) -> None:
    """Takes tasks until there are none. `advance` raises when it is time to give up."""
    busy: set[str] = set()
    while True:
        try:
            task = pending.popleft()
        except IndexError:
            return
        done = read_receipt(job, task)  # A lease costs requests, so it is not taken for nothing.
        with nullcontext() if done else _lock(job, task.name) as check:
            if done or read_receipt(job, task):
                advance(sum(piece.size for piece in task.pieces))
            elif (job.out / MANIFEST).is_file():  # Another process has finished, and removed the receipts.
                return
            elif check:
                receipt = job.scratch / f"{task.name}.json"
                receipt.unlink(missing_ok=True)  # One from other input must not outlive its shard.
                made = make(task, partial(_checked, check, advance))
                check()
                write_json(receipt, made | {"key": task.key})
            else:  # Come back to it, in case the process that has it dies.
                pending.append(task)
                if task.name in busy:
                    busy.clear()
                    time.sleep(0.2)
                busy.add(task.name)
        advance(0)


def _checked(check: Callable[[], None], advance: Callable[[int], None], size: int) -> None:
    check()
    advance(size)


@contextmanager
def _lock(job: Job, name: str) -> Iterator[Callable[[], None] | None]:
    """None if another process has it, or else a function that raises once it is lost."""
    try:
        lease = Lease(job.scratch / f"{name}.lock", wait=False)
    except Held:
        yield None
    else:
        with lease:
            yield lease.check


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
