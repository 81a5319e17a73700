"""Calls the user's functions side by side: plain ones on threads, and `async` ones on one event loop."""

import asyncio
import concurrent.futures
import functools
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

from treadle.errors import explain

TICK, BLOCKED = 0.02, 0.2  # Seconds between two beats of an event loop, and those from which it was blocked.


class Outcome(NamedTuple):
    value: Any = None
    fault: str | None = None
    """What went wrong, to follow the function's name."""
    fix: str = "Fix the function"
    timed_out: bool = False


class Calls:
    """At most `limit` run at once, each for `timeout` seconds. With 0, `start` makes the call itself.

    Leaving its `with` block cancels the unfinished. A thread cannot be stopped, and is left behind.
    """

    def __init__(self, limit: int, timeout: float | None) -> None:
        self._limit, self._timeout, self._places = limit, timeout, asyncio.Semaphore(limit)
        self._started: list[Future[Outcome]] = []
        self._pulse: _Pulse | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for future in reversed(self._started):  # The last first, or each would make room for the next.
            future.cancel()
        if self._pulse:
            self._pulse.beating.cancel()

    def start(self, call: Callable[[], Any]) -> Future[Outcome]:
        if self._limit:
            self._started.append(asyncio.run_coroutine_threadsafe(self._watched(call), _loop("calls")))
            return self._started[-1]
        outcome, done = _called(call), Future[Outcome]()
        done.set_result(_awaiting(outcome.value).result() if inspect.isawaitable(outcome.value) else outcome)
        return done

    async def _watched(self, call: Callable[[], Any]) -> Outcome:
        async with self._places:
            blocked_before = math.inf
            try:
                async with asyncio.timeout(self._timeout):
                    outcome = await asyncio.wrap_future(_on_a_thread(call))
                    if not inspect.isawaitable(outcome.value):
                        return outcome
                    self._pulse = self._pulse or _Pulse()
                    blocked_before = self._pulse.blocked
                    return await asyncio.wrap_future(_awaiting(outcome.value))
            except TimeoutError:
                assert self._timeout
                late = f"took over {self._timeout:g} s"
                # The time may have gone to other calls, and then this one must not count as slow.
                if self._pulse and self._pulse.blocked - blocked_before > self._timeout / 2:
                    fix = "Make what blocks a plain function, which runs on a thread"
                    return Outcome(None, f"{late} while an async function blocked the event loop,", fix)
                return Outcome(None, late, "Raise objective.timeout", True)


class _Pulse:
    """Counts the seconds for which the coroutines' loop does not turn."""

    def __init__(self) -> None:
        self._last_beat = time.monotonic(), 0.0
        self.beating = asyncio.run_coroutine_threadsafe(self._beat(), _loop("coroutines"))

    @property
    def blocked(self) -> float:
        then, so_far = self._last_beat
        gap = time.monotonic() - then
        return so_far + (gap if gap > BLOCKED else 0)

    async def _beat(self) -> None:
        while True:
            self._last_beat = time.monotonic(), self.blocked
            await asyncio.sleep(TICK)


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """Their names. A built-in function may not tell."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []


def first_done(futures: list[Future[Outcome]], seconds: float) -> None:
    concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_COMPLETED)


@functools.cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, since the user's HTTP client is bound to the loop of its first use.

    The time-outs have one of their own, so that they hold even if a coroutine blocks.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"treadle-{name}", daemon=True).start()
    return loop


def _on_a_thread(call: Callable[[], Any]) -> Future[Outcome]:
    """A pool's threads would keep the process from ending while a call hangs."""
    future = Future[Outcome]()
    future.set_running_or_notify_cancel()
    threading.Thread(
        target=lambda: future.set_result(_called(call)), name="treadle-call", daemon=True
    ).start()
    return future


def _awaiting(awaitable: Awaitable[Any]) -> Future[Outcome]:
    async def awaited() -> Outcome:
        try:
            return Outcome(await awaitable)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return _failed(error)

    return asyncio.run_coroutine_threadsafe(awaited(), _loop("coroutines"))


def _called(call: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(call())
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return _failed(error)


def _failed(error: BaseException) -> Outcome:
    outcome = Outcome(None, f"raised {explain(error)}")
    if "thread" in str(error).lower():  # As signal.alarm and sqlite3 complain.
        return outcome._replace(fix="If it must run on the main thread, set objective.concurrency=0")
    return outcome
