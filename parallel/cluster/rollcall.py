"""The roll call that ranks hold on the coordinator's port, just before jax.distributed takes that port.

jax.distributed aborts without saying which rank is missing, and lets two jobs listen on one port.
"""

import contextlib
import json
import queue
import socket
import ssl
import threading
import time
from collections.abc import Iterator

from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import notes
from treadle.parallel.cluster.environment import Launch, split_address
from treadle.parallel.cluster.group import name_ranks
from treadle.parallel.cluster.tls import KEY, Credentials

_FIX = f"Look at its log, its {KEY} and the network between the hosts, or raise cluster.join_timeout."
_GREETING = 10  # Seconds that a caller has for the handshake, and then to say which rank it is.


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def roll_call(job: Launch, seconds: float, credentials: Credentials | None = None) -> str:
    """Returns once every rank is present, with this host's address on the network that they share.

    With `credentials`, a process that lacks them is neither heard nor believed.
    """
    host, port = split_address(job.coordinator or "")
    tls = credentials.context(server=job.rank == 0) if credentials else None
    return (_call if job.rank == 0 else _answer)(job, host, port, seconds, tls)


def _listen(host: str, port: int) -> socket.socket:
    try:
        if is_loopback(host):
            return socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise InputError(
            f"Rank 0 cannot listen on port {port}: {error.strerror}. Give the coordinator a free port."
        ) from None


def _call(job: Launch, host: str, port: int, seconds: float, tls: ssl.SSLContext | None) -> str:
    present: set[int] = set()
    answered: list[socket.socket] = []
    verdict: tuple[int, str] = (0, "")
    with contextlib.ExitStack() as connections:
        with _listen(host, port) as server:
            for connection, rank, size in _arrivals(server, tls, time.monotonic() + seconds):
                answered.append(connections.enter_context(connection))
                if size != job.size:
                    verdict = (
                        2,
                        f"Rank {rank} counts {size} ranks and rank 0 counts {job.size}. Make them agree.",
                    )
                elif rank in present:
                    verdict = 2, f"Two processes claim to be rank {rank}. Give each a rank of its own."
                present.add(rank)
                if verdict[0] or len(present) == job.size - 1:
                    break
            else:
                absent = [rank for rank in range(1, job.size) if rank not in present]
                notes.tell(suspects=absent)
                missing = name_ranks(absent)
                verdict = 1, f"After {seconds:g} s, {missing} had not joined {job.coordinator}. {_FIX}"
        for connection in answered:
            with contextlib.suppress(OSError):
                connection.sendall(json.dumps(verdict).encode() + b"\n")
        _raise_if_bad(*verdict)
        # A rank on this host may have come over loopback, which the other hosts cannot reach.
        return min(map(_own_address, answered), key=is_loopback)


def _arrivals(
    server: socket.socket, tls: ssl.SSLContext | None, deadline: float
) -> Iterator[tuple[socket.socket, int, int]]:
    """Each rank's connection, number and count of ranks. A silent caller holds up no other."""
    heard: queue.SimpleQueue[tuple[socket.socket, int, int]] = queue.SimpleQueue()

    def hear(connection: socket.socket) -> None:
        try:
            connection.settimeout(_GREETING)
            if tls:
                connection = tls.wrap_socket(connection, server_side=True)
            rank, size = map(int, _receive(connection, _GREETING))
            heard.put((connection, rank, size))
        except (OSError, ValueError, TypeError):  # Not a rank of this job: a health check, say.
            connection.close()

    server.settimeout(0.02)
    while time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError, ConnectionError):
            caller, _ = server.accept()
            threading.Thread(target=hear, args=[caller], name="treadle-roll-call", daemon=True).start()
        while not heard.empty():
            yield heard.get()


def _answer(job: Launch, host: str, port: int, seconds: float, tls: ssl.SSLContext | None) -> str:
    deadline = time.monotonic() + seconds
    while True:
        try:
            with (
                socket.create_connection((host, port), timeout=min(seconds, _GREETING)) as plain,
                tls.wrap_socket(plain) if tls else plain as connection,
            ):
                connection.sendall(json.dumps([job.rank, job.size]).encode() + b"\n")
                status, message = _receive(connection, seconds + 5)
                address = _own_address(connection)
            break
        except (OSError, ValueError, TypeError) as error:
            if time.monotonic() > deadline:
                raise TreadleError(
                    f"After {seconds:g} s, rank 0 had not answered at {job.coordinator} ({error}). {_FIX}"
                ) from None
            time.sleep(0.2)
    _raise_if_bad(status, message)
    return address


def _receive(connection: socket.socket, seconds: float) -> list:
    connection.settimeout(seconds)
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(4096))


def _own_address(connection: socket.socket) -> str:
    return connection.getsockname()[0].removeprefix("::ffff:")


def _raise_if_bad(status: int, message: str) -> None:
    if status:
        raise (InputError if status == InputError.exit_status else TreadleError)(message)
