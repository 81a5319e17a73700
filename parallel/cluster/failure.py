"""Makes a job of many ranks speak once, and end at once when one fails, with one message and status."""

import atexit
import contextlib
import faulthandler
import logging
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from treadle import terminal
from treadle.errors import Corrupted, Held, Preempted, TreadleError
from treadle.parallel.cluster import group, notes
from treadle.parallel.cluster.environment import detect

_GRACE = 4  # Seconds for a main thread to meet the same error by itself, and close its files on the way.
_failed = threading.Event()
_listening = threading.Event()

beats = 0
"""How far this rank has come, as the watchdog counts. After a hang, the lowest count marks the culprit."""


def listen(exit_timeout: float) -> None:
    """Starts to listen for the alarm, and raises it on any uncaught exception."""
    if _listening.is_set():
        return
    listener = threading.Thread(target=_listen, name="treadle-alarm", daemon=True)
    listener.start()
    _listening.set()
    exit_by_status()
    faulthandler.enable(sys.__stderr__ or 2)  # JAX aborts when heartbeats stop: show where this rank was.

    @atexit.register  # Runs before JAX's own shutdown, which a thread that still waits would crash.
    def finish() -> None:
        if group.client() is not None:
            try:
                group.barrier("finished", exit_timeout)
            except RuntimeError:
                leave(TreadleError(f"This rank finished, and {exit_timeout:g} s later the others had not."))
            group.announce("alarm", None)
        listener.join(_GRACE)


def exit_by_status() -> None:
    """Gives a launched script the command line's exit statuses, by which launchers requeue and restart."""
    if not hasattr(sys, "ps1"):  # Not at an interactive prompt.
        sys.excepthook = lambda kind, error, trace: leave(error)


def leave(error: BaseException, *, hung: bool = False) -> NoReturn:
    """Reports `error` and exits with its status, along with every other rank of the job."""
    if isinstance(error, TreadleError):
        status, message = error.exit_status, str(error)
    else:
        status, message = 1, "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, Held):
        notes.tell(held=True)
    if not _listening.is_set() or group.client() is None:
        _report(status, message)
        sys.exit(status)
    alarm = {"rank": group.rank(), "host": socket.gethostname(), "status": status, "message": message}
    alarm["suspects"] = error.hosts if isinstance(error, Corrupted) else []
    if not hung:
        _failed.set()

    def raise_alarm() -> None:
        with contextlib.suppress(RuntimeError):
            group.announce("alarm", alarm | {"hung": hung})

    threading.Thread(target=raise_alarm, daemon=True).start()  # A frozen coordinator would block this thread.
    time.sleep(3 * _GRACE)  # The listener ends the process, unless the coordinator is lost.
    notes.tell(suspects=[0])
    _report(status, f"The coordinator, rank 0, does not answer: it died, froze or is cut off.\n{message}")
    _exit(status)


def dump_stacks() -> None:
    """Writes where each working thread is to standard error and to this rank's log."""
    frames = sys._current_frames()
    stacks = [
        f"Rank {group.rank()}, {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident], 12))}"
        for thread in threading.enumerate()
        if thread.ident in frames and not (thread.daemon and thread.name.startswith("treadle-"))
    ]
    logging.getLogger("treadle").info("".join(stacks))
    print(*stacks, sep="", file=sys.stderr, flush=True)


def _listen() -> None:
    try:
        alarm = group.hear("alarm")
    except RuntimeError:  # jax.distributed has shut down, or is about to end this process.
        return
    if alarm is None:
        return
    try:
        failed_too = not alarm["hung"] and _failed.wait(_GRACE)
        group.post("answers", {"beats": beats, "failed": failed_too, "host": socket.gethostname()})
        with contextlib.suppress(RuntimeError):
            group.barrier("answered", _GRACE + 2)
        answers = group.posted("answers")
        silent = [rank for rank in range(group.size()) if rank not in answers]
        notes.tell(suspects=_suspects(alarm, answers, silent))
        if alarm["hung"] or silent:
            dump_stacks()
        _report(alarm["status"], _explain(alarm, answers, silent), aloud=group.rank() == 0)
        if (
            not silent
        ):  # Launchers kill the rest when one rank exits, so none may exit before rank 0 has spoken.
            group.barrier("reported", _GRACE)
        if group.rank() == 0:  # A rank that outlives the coordinator aborts, and loses its exit status.
            time.sleep(1)
    except RuntimeError:
        _report(alarm["status"], alarm["message"])
    finally:
        _exit(alarm["status"])


def _suspects(alarm: dict[str, Any], answers: dict[int, Any], silent: list[int]) -> list[int]:
    """The ranks to hold a failure against. Where that is all of them, the launcher blames no host."""
    if alarm["suspects"]:
        return [rank for rank, answer in answers.items() if answer["host"] in alarm["suspects"]]
    if silent:
        return silent
    if alarm["hung"]:
        return _furthest_behind(answers)
    return [rank for rank, answer in answers.items() if answer["failed"]]


def _furthest_behind(answers: dict[int, Any]) -> list[int]:
    least = min(answer["beats"] for answer in answers.values())
    return [rank for rank, answer in answers.items() if answer["beats"] == least]


def _explain(alarm: dict[str, Any], answers: dict[int, Any], silent: list[int]) -> str:
    message = alarm["message"]
    if alarm["hung"]:
        if len(behind := _furthest_behind(answers)) < len(answers):
            message += f" Furthest behind: {group.name_ranks(behind)}."
    elif silent or not all(answer["failed"] for answer in answers.values()):
        message = f"On rank {alarm['rank']} ({alarm['host']}): {message}"
    if silent:
        # What a survivor met, such as a closed connection, is only a symptom.
        message = f"No answer from {group.name_ranks(silent)}: dead, frozen or cut off.\n{message}"
    return message


def _report(status: int, message: str, aloud: bool = True) -> None:
    terminal.console.quiet = not aloud
    terminal.say(message if status == Preempted.exit_status else f"Error: {message}", "red")
    for handler in logging.getLogger("treadle").handlers:
        handler.flush()


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def speak_from_rank_0() -> None:
    """In a job of several ranks, leaves standard output to rank 0's results. Errors show from any rank."""
    job = detect()
    if job.size == 1 or sys.stdout.fileno() != 1:  # The latter: this has been done already.
        return
    terminal.console.quiet = job.rank > 0
    nowhere = os.open(os.devnull, os.O_WRONLY)
    sys.stdout.flush()
    sys.stdout = os.fdopen(nowhere if job.rank else os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
    # Native code prints on descriptor 1, which would spoil --json: NCCL warnings, and Gloo only greetings.
    os.dup2(2 if shutil.which("nvidia-smi") else nowhere, 1)
