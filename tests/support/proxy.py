"""A proxy on loopback in front of an S3 server, which counts requests, delays them and deals faults.

with Proxy(endpoint) as proxy:            # then point AWS_ENDPOINT_URL at proxy.url
    proxy.delay = 0.05
    proxy.faults = ["error", "cut"]       # for the next two requests
    proxy.rule = lambda request: "throttle" if request.method == "PUT" else None
"""

import contextlib
import http.client
import os
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REFUSALS = {
    "error": (500, "InternalError"),
    "throttle": (503, "SlowDown"),
    "denied": (403, "AccessDenied"),
    "expired": (400, "ExpiredToken"),
}
PASSING = ("error", "throttle", "cut", "lost")
"""Faults that a retry should cure. `cut` hangs up before the server hears the request. With `lost`, the
server carries it out, and the reply breaks off."""


@dataclass
class Request:
    method: str
    path: str
    """/BUCKET/KEY"""
    query: str
    headers: dict
    """By names in lower case."""
    received: int = 0
    """Bytes in the reply's body."""


class Proxy:
    def __init__(self, endpoint):
        self.upstream = urlsplit(endpoint)
        assert self.upstream.hostname == "127.0.0.1", "the server must be on loopback"
        self.delay = 0.0
        """Seconds added to each request."""
        self.faults = []
        self.rule = lambda request: None
        """Gives a request's fault, once `faults` is used up. It may block, which holds the request back."""
        self.ignore_conditions = False
        self.requests = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def bytes(self):
        """In the bodies of the replies to `requests`. Clear that list to count anew."""
        return sum(request.received for request in self.requests)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def fault_for(self, request):
        self.requests.append(request)
        with contextlib.suppress(IndexError):
            return self.faults.pop(0)
        return self.rule(request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        upstream = self.server.proxy.upstream
        self.onward = http.client.HTTPConnection(upstream.hostname, upstream.port, timeout=60)
        with contextlib.closing(self.onward), contextlib.suppress(ConnectionError):  # Clients get killed.
            super().handle()

    def relay(self):
        proxy, size = self.server.proxy, int(self.headers.get("Content-Length", 0))
        body, (path, _, query) = self.rfile.read(size), self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() != "expect"}
        request = Request(self.command, unquote(path), query, headers)
        fault = "cut" if len(body) < size else proxy.fault_for(request)
        time.sleep(proxy.delay)
        if fault == "cut":
            return self.hang_up()
        if fault in REFUSALS:
            status, code = REFUSALS[fault]
            said = f"<Error><Code>{code}</Code><Message>Dealt by the proxy.</Message></Error>".encode()
            self.answer(status, [("Content-Type", "application/xml"), ("Content-Length", len(said))])
            return self.wfile.write(said * (self.command != "HEAD"))
        if proxy.ignore_conditions and headers.keys() & {"if-match", "if-none-match"}:
            headers = _unconditional(self.command, proxy.url + self.path, headers, body)
        self.onward.request(self.command, self.path, body, headers)
        reply = self.onward.getresponse()
        content = reply.read()
        if fault == "lost" and (self.command != "GET" or len(content) < 2):
            return self.hang_up()
        length = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        kept = [p for p in reply.getheaders() if p[0].lower() not in ("transfer-encoding", "content-length")]
        sent = content[: len(content) // 2] if fault == "lost" else content
        request.received = len(sent)
        self.answer(reply.status, [*kept, ("Content-Length", length)])
        self.wfile.write(sent)
        return self.hang_up() if fault == "lost" else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def hang_up(self):
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def _unconditional(method, url, headers, body):
    """The conditions are among the signed headers, so the request is signed again, with the tests' keys."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    dropped = ("if-match", "if-none-match", "authorization", "x-amz-date", "x-amz-content-sha256")
    request = AWSRequest(method, url, {k: v for k, v in headers.items() if k not in dropped}, body)
    keys = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    S3SigV4Auth(keys, "s3", "us-east-1").add_auth(request)
    return dict(request.headers)
