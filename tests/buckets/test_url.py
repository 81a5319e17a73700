import os
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from proxy import PASSING
from seaweed import KEYS, READER, endpoint

from treadle.errors import Conflict, InputError, TreadleError
from treadle.storage import locate, read_json, write_json

slow = pytest.mark.slow


@given(st.lists(st.sampled_from(["a", "b c", "é.txt", "a.tar.gz", ".hidden", "x=1"]), min_size=2, max_size=4))
def test_a_url_has_the_names_that_a_path_has(parts):
    text, path = "s3://" + "/".join(parts), Path(*parts)
    url = locate(text)
    assert url == locate(Path(text)) == locate(url) == locate(f"{text}/") == pickle.loads(pickle.dumps(url))
    assert (url.name, url.stem, url.suffixes) == (path.name, path.stem, path.suffixes)
    assert str(url.with_suffix(".x").parent / "y") == f"s3://{path.with_suffix('.x').parent / 'y'}"
    assert [str(above) for above in url.parents] == [f"s3://{above}" for above in path.parents[:-1]]


@pytest.mark.parametrize(
    "text", ["s3://key:SECRET@bucket/a", "s3://key:SEC/RET@bucket/a", "https://127.0.0.1/a?Signature=SECRET"]
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(text):
    with pytest.raises(InputError, match="credentials in the environment") as error:
        locate(text)
    assert "SEC" not in str(error.value)


def test_a_url_never_becomes_a_local_folder():
    with pytest.raises(InputError, match="Only a local path"):
        Path(locate("s3://bucket/a"))
    with pytest.raises(InputError, match="not ftp://"):
        locate("ftp://127.0.0.1/a")


def test_local_paths_import_nothing_of_buckets(tmp_path):
    code = "import sys, treadle.data.paths as p; p.find(sys.argv[1]); print(*sys.modules)"
    (tmp_path / "a.txt").write_text("text")
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert "treadle.storage" in modules
    assert not {"fsspec", "treadle.storage.url"} & set(modules)


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_package_names_its_extra(scheme, package, extra, monkeypatch):
    import fsspec

    def absent(protocol, **options):
        raise ImportError(package)

    monkeypatch.setattr(fsspec, "filesystem", absent)
    with endpoint("http://127.0.0.1:1"), pytest.raises(InputError, match=rf'pip install ".\[{extra}\]"'):
        locate(f"{scheme}://bucket/a").read_bytes()


@slow
def test_objects_are_written_listed_read_and_deleted(bucket, tmp_path):
    root = locate(bucket)
    assert not root.exists()
    write_json(root / "a" / "one.json", {"a": 1})
    (tmp_path / "local").write_bytes(content := os.urandom(300_000))
    (root / "a b+%é#.bin").upload(tmp_path / "local")
    (root / "a b+%é#.bin").copy(url := root / "a" / "c" / "two.bin")
    (root / "empty").touch()
    assert read_json(root / "a" / "one.json") == {"a": 1}
    assert [child.name for child in root.iterdir()] == ["a", "a b+%é#.bin", "empty"]
    assert list(root.glob("*/c/*.bin")) == [url]
    assert root.files()[url][::2] == url.stat()[::2]
    assert (url.is_file(), url.is_dir(), url.parent.is_file(), url.parent.is_dir()) == (1, 0, 0, 1)
    assert [url.read_range(start, 20) for start in (5, 299_990, 300_000)] == [
        content[5:25],
        content[-10:],
        b"",
    ]
    with url.open() as file:
        assert file.read(70_000) + file.read() == content
        file.seek(-5, os.SEEK_END)
        assert file.read(10) == content[-5:]
    assert (root / "empty").open().read() == (root / "empty").read_bytes() == b""
    url.download(tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content
    root.rmtree()
    assert not root.files()
    with pytest.raises(FileNotFoundError):
        url.read_bytes()


@slow
def test_one_of_many_conditional_writes_wins(bucket):
    url, version = locate(bucket) / "claim", None

    def write(data):
        try:
            return data, url.write_if(data, version)
        except Conflict:
            return None

    for turn in range(3):
        with ThreadPoolExecutor(6) as pool:
            [won] = filter(None, pool.map(write, [bytes([turn, writer]) for writer in range(6)]))
        assert url.read_versioned() == won
        stale, version = version, won[1]
    with pytest.raises(Conflict, match="has changed"):
        url.read_range(0, 1, stale)
    url.unlink()
    assert write(b"gone") is None


@slow
@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_that_passes_is_retried_and_said(fault, bucket, proxy, capsys):
    url = locate(bucket) / "a"
    for action, expected in [
        (lambda: bool(url.write_if(b"first", None)), True),
        (lambda: url.write_bytes(b"second"), None),
        (lambda: url.read_range(1, 4), b"econ"),
        (lambda: list(url.parent.files()), [url]),
    ]:
        proxy.faults = [fault, fault]
        assert action() == expected
        assert not proxy.faults
    assert "Trying again" in capsys.readouterr().err


@slow
def test_ranges_are_read_from_a_bucket_that_forbids_signed_urls(bucket, proxy):
    (url := locate(bucket) / "a").write_bytes(b"content")
    proxy.rule = lambda request: "denied" if "Signature" in request.query else None
    assert [url.read_range(start, 2) for start in range(3)] == [b"co", b"on", b"nt"]
    assert sum("Signature" in request.query for request in proxy.requests) == 1


@slow
def test_retries_end_and_a_slow_reply_is_one_of_them(bucket, proxy, capsys):
    proxy.delay = 0.4
    given_up = pytest.raises(TreadleError, match=r"Timeout.* after \d attempts? in 0.8 s")
    with endpoint(proxy.url, TREADLE_STORE_PATIENCE="0.8"), given_up:
        (locate(bucket) / "a").read_range(0, 1)
    assert "Signature" not in capsys.readouterr().err + "".join(
        traceback.format_exception(given_up.excinfo.value)
    )


@slow
def test_refusals_are_short_and_hold_no_key(bucket, proxy):
    url = locate(bucket) / "a"

    def refused(action, message, **variables):
        with endpoint(proxy.url, **variables), pytest.raises(InputError, match=message) as error:
            action()
        assert "made-up" not in str(error.value)
        assert error.value.__cause__ is None

    refused(locate("s3://absent/a").exists, "no such bucket")
    refused(url.touch, "access is denied", **READER)
    refused(url.exists, "denied.*SignatureDoesNotMatch", AWS_SECRET_ACCESS_KEY="made-up-and-wrong")
    refused(url.exists, "no credentials", **dict.fromkeys(KEYS, ""))
    proxy.rule = lambda request: "expired"
    refused(lambda: read_json(url), "^Cannot read .* expired")
    refused(url.exists, "expired")
