"""What each cloud does that SeaweedFS does not, against mocks on loopback and stand-ins for its client."""

import contextlib
import datetime
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from fsspec.asyn import get_loop
from seaweed import KEYS, endpoint

from treadle.errors import InputError, TreadleError
from treadle.storage import locate, stores

slow = pytest.mark.slow  # These need the s3 extra.
RANGE = 206, {"ETag": '"v"', "Content-Range": "bytes 0-1/7"}, b"co"


@contextlib.contextmanager
def serving(answer):
    """Gives the URL of a server whose replies are `answer(request)`: a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            with contextlib.suppress(ConnectionError):  # The client may have given up.
                self.send_response_only(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_PUT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def signing_of(request):
    """Whether the signature is in the URL, and its region."""
    text = unquote(request.path) + request.headers.get("Authorization", "")
    return "Signature" in request.path, re.search(r"/([\w-]+)/s3/aws4_request", text)[1]


@slow
@pytest.mark.parametrize(
    "refusal",
    [
        (301, {"x-amz-bucket-region": "eu-west-1"}, b"<Error><Code>PermanentRedirect</Code></Error>"),
        (400, {}, b"<Error><Code>AuthorizationQueryParametersError</Code><Region>eu-west-1</Region></Error>"),
    ],
    ids=["redirect", "bad signature"],
)
def test_ranges_of_a_bucket_in_another_region_are_read_by_signed_urls(refusal, capsys):
    seen = []

    def answer(request):
        seen.append(signing_of(request))
        return RANGE if seen[-1][1] == "eu-west-1" else refusal

    with serving(answer) as url, endpoint(url):
        assert [locate(f"s3://far/{name}").read_range(0, 2) for name in "abc"] == [b"co"] * 3
    assert seen == [(True, "us-east-1")] + [(True, "eu-west-1")] * 3
    assert not capsys.readouterr().err


@slow
def test_aws_region_is_the_clients_region():
    seen = []
    recording = serving(lambda request: seen.append(signing_of(request)) or RANGE)
    with recording as url, endpoint(url, AWS_REGION="eu-west-1"):
        locate("s3://far/a").read_range(0, 2)
    assert seen == [(True, "eu-west-1")]


@slow
def test_reading_without_signed_urls_is_told_once(capsys):
    with serving(lambda request: (403, {}, b"") if signing_of(request)[0] else RANGE) as url, endpoint(url):
        assert [locate("s3://strict/a").read_range(0, 2) for _ in range(2)] == [b"co"] * 2
    assert capsys.readouterr().err.count("200 rows a second") == 1


@contextlib.contextmanager
def machine_with_a_role(fault, minutes=60):
    """The only credentials are a mock's. `fault` may give a reply in place of the one for each token."""
    tokens = []

    def answer(request):
        if request.command == "PUT":
            tokens.append(request.path)
            return fault(len(tokens)) or (200, {}, b"token")
        if not request.headers.get("x-aws-ec2-metadata-token"):
            return 401, {}, b""
        if request.path.endswith("/"):
            return 200, {}, b"role"
        end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
        keys = {"AccessKeyId": "made-up", "SecretAccessKey": "made-up", "Token": "made-up"}
        return 200, {}, json.dumps(keys | {"Expiration": f"{end:%Y-%m-%dT%H:%M:%SZ}"}).encode()

    with serving(answer) as metadata, serving(lambda request: RANGE) as s3:
        role = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata, "AWS_EC2_METADATA_DISABLED": "false"}
        with endpoint(s3, BOTO_CONFIG=os.devnull, **role):
            for name in KEYS:
                del os.environ[name]
            yield tokens


@slow
def test_one_slow_answer_for_a_machines_credentials_is_asked_again(monkeypatch):
    monkeypatch.setattr(stores, "_ROLE_SECONDS", 1)
    over = threading.Event()
    with machine_with_a_role(lambda number: number == 1 and over.wait(30) and None) as tokens:
        try:
            assert locate("s3://near/a").read_range(0, 2) == b"co"
        finally:
            over.set()
    assert len(tokens) > 1


@slow
def test_a_failed_renewal_of_a_machines_credentials_is_tried_again(monkeypatch):
    # botocore would put off the end of keys that are already near it when they come.
    monkeypatch.setattr("botocore.utils.InstanceMetadataFetcher._evaluate_expiration", lambda *_: None)
    with machine_with_a_role(lambda number: number == 2 and (503, {}, b""), minutes=5) as tokens:
        assert locate("s3://near/a").read_range(0, 2) == b"co"
    assert len(tokens) > 2


@slow
def test_a_machine_without_a_role_has_no_credentials():
    with (
        machine_with_a_role(lambda number: (404, {}, b"")),
        pytest.raises(InputError, match="no credentials"),
    ):
        locate("s3://near/a").read_range(0, 2)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in `sleep`."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(stores, "time", clock)
    return clock


def test_gcs_gets_one_write_a_second_to_each_object(clock, monkeypatch):
    writes = []
    client = SimpleNamespace(pipe_file=lambda path, data: writes.append((path, clock.now)))
    monkeypatch.setattr(stores.fsspec, "filesystem", lambda protocol, **options: client)
    store = stores.Gcs()
    for path in ("b/lease", "b/other", "b/lease", "b/other", "b/lease"):
        store.write(path, b"")
    assert writes == [("b/lease", 0), ("b/other", 0), ("b/lease", 1), ("b/other", 1), ("b/lease", 2)]


@pytest.mark.parametrize(("end", "error"), [("success", None), ("failed", "failed"), ("pending", "still")])
def test_a_copy_in_azure_is_awaited(end, error, clock, monkeypatch):
    statuses = ["pending"] * 3
    monkeypatch.setenv("TREADLE_STORE_PATIENCE", "2")

    async def properties():
        return SimpleNamespace(
            copy=SimpleNamespace(status=statuses.pop() if statuses else end, progress="1/2")
        )

    blob = SimpleNamespace(get_blob_properties=properties)
    service = SimpleNamespace(get_blob_client=lambda container, name: blob)
    client = SimpleNamespace(cp_file=lambda source, target: None, service_client=service, loop=get_loop())
    monkeypatch.setattr(stores.fsspec, "filesystem", lambda protocol, **options: client)
    with pytest.raises(TreadleError, match=error) if error else contextlib.nullcontext():
        stores.Azure().copy("c/a", "c/b")
    assert not statuses
