"""A real S3 server on loopback, SeaweedFS, and the fixtures that point this process and its children at it.

def test_it(bucket):                      # "s3://NAME/FOLDER", empty
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy, endpoint(proxy.url):
        ...
"""

import json
import logging
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

BUCKET = "treadle"
KEYS = {"AWS_ACCESS_KEY_ID": "made-up-access-key", "AWS_SECRET_ACCESS_KEY": "made-up-secret-key"}
READER = {"AWS_ACCESS_KEY_ID": "made-up-reader-key", "AWS_SECRET_ACCESS_KEY": "made-up-reader-secret"}
"""Keys that may not write."""
_ONE_VOLUME = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # A second would hold up writes for 15 s.
_SEALED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}
# A client that outlives its test meets a port of ours that takes no connection, and never the cloud.
_NOWHERE = socket.socket()
_NOWHERE.bind(("127.0.0.1", 0))
for _name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[_name]
_DEAD = f"127.0.0.1:{_NOWHERE.getsockname()[1]}"
os.environ.update(_SEALED | KEYS | {"AWS_ENDPOINT_URL": f"http://{_DEAD}"})
# So does Google's client, which comes with other packages, and its search for a machine's credentials.
os.environ.update(STORAGE_EMULATOR_HOST=f"http://{_DEAD}", GCE_METADATA_HOST=_DEAD, GCE_METADATA_IP=_DEAD)
os.environ["NO_GCE_CHECK"] = "true"


@contextmanager
def endpoint(url, **variables):
    """Sends every S3 request to `url`, with made-up keys and none of the user's own settings."""
    from treadle.storage.stores import connect

    assert url.startswith("http://127.0.0.1:")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    with mock.patch.dict(
        os.environ, kept | _SEALED | KEYS | variables | {"AWS_ENDPOINT_URL": url}, clear=True
    ):
        connect.cache_clear()
        try:
            yield
        finally:
            logging.getLogger("treadle").handlers.clear()  # The last run's log would go on being sent.
            connect.cache_clear()


@contextmanager
def server(folder):
    """Runs the server, with its files in `folder`. Gives its URL once BUCKET can be written."""
    weed = os.environ.get("TREADLE_WEED") or shutil.which("weed")
    if not weed:
        pytest.fail("This needs SeaweedFS. Run `make test-all`, or set TREADLE_WEED to its `weed` program.")
    identities = [
        {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for name, (key, secret), actions in [
            ("writer", KEYS.values(), ["Admin", "Read", "Write", "List"]),
            ("reader", READER.values(), ["Read", "List"]),
        ]
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as held:
        ports = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"]
    command += ["-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", f"-s3.config={folder}/keys.json"]
    command += ["-volume.max=64", "-volume.minFreeSpace=0", *(f"-{name}={ports[name]}" for name in names)]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | _ONE_VOLUME, stdout=log, stderr=log)
    try:
        url = f"http://127.0.0.1:{ports['s3.port']}"
        with endpoint(url):
            _make_bucket(process, folder / "log")
        yield url
    finally:
        process.kill()
        process.wait()


def _make_bucket(process, log):
    from treadle.storage.stores import connect

    deadline, fs = time.monotonic() + 120, connect("s3").fs
    while process.poll() is None and time.monotonic() < deadline:
        try:
            fs.makedirs(BUCKET, exist_ok=True)
            return fs.pipe_file(f"{BUCKET}/ready", b"ready")
        except Exception:
            time.sleep(0.2)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with server(tmp_path_factory.mktemp("seaweedfs")) as url:
        yield url


@pytest.fixture
def bucket(s3_server):
    with endpoint(s3_server):
        yield f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"


def upload(folder, url):
    """Copies a local folder's files to a bucket, as `aws s3 sync` would, and returns their URL."""
    from treadle.storage import locate, overlapped

    files = [path for path in folder.rglob("*") if path.is_file()]
    list(overlapped(lambda path: (locate(url) / path.relative_to(folder)).upload(path), files, True))
    return locate(url)
