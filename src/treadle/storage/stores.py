"""One attempt at each thing that Treadle asks of a store, through fsspec.

fsspec has no common spelling for versions and conditions, so each store adds its own. Paths have no scheme.
"""

import functools
import os
import time
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import fsspec
from fsspec.asyn import sync

from treadle.errors import InputError, TreadleError
from treadle.storage.failures import patience, retrying, status_of
from treadle.storage.signed import Signed

CONNECTIONS = 128
_ROLE_SECONDS, _ROLE_ATTEMPTS = 3, 3  # For a machine's credentials. botocore asks once, for 1 s.


class Stat(NamedTuple):
    st_size: int
    st_mtime: float
    """By the store's clock, or 0 where it does not say."""
    version: str
    """It changes when the content does."""


class Store:
    """Any fsspec file system. `version` is None for no condition, and "" for an object that is absent."""

    protocol: ClassVar[str]
    extra: ClassVar[str]
    version_key: ClassVar[str]
    time_key: ClassVar[str] = "mtime"

    def __init__(self, **options: Any) -> None:
        options = {"use_listings_cache": False, "skip_instance_cache": True} | options
        try:
            self.fs = fsspec.filesystem(self.protocol, **options)
        except ImportError:
            raise InputError(
                f'{self.protocol}:// needs a package. Install it: pip install ".[{self.extra}]".'
            ) from None

    def stat(self, path: str) -> Stat:
        if (info := self.fs.info(path))["type"] != "file":
            raise FileNotFoundError(path)
        return self._stat(info)

    def read(self, path: str, start: int, stop: int | None) -> tuple[bytes, str]:
        """The bytes, and the version that the object had once they were read."""
        whole = not start and stop is None
        data = self.fs.cat_file(path) if whole else self.fs.cat_file(path, start, stop)
        return data, self.stat(path).version

    def fetch(self, path: str) -> tuple[bytes, str]:
        """The whole object, and its version."""
        before = self.stat(path).version
        data, after = self.read(path, 0, None)
        return (data, after) if before == after else self.fetch(path)

    def write(self, path: str, data: bytes, version: str | None = None) -> str | None:
        """Returns the new version, if the reply gives it."""
        self.fs.pipe_file(path, data, **({} if version is None else self._condition(version)))
        return None

    def files(self, folder: str) -> Iterator[tuple[str, Stat]]:
        """Every object below `folder`."""
        listing = self.fs.find(folder, detail=True)  # For an object, adlfs gives a list.
        for path, info in listing.items() if isinstance(listing, dict) else ():
            if info["type"] == "file" and path.startswith(f"{folder}/") and not path.endswith("/"):
                yield path, self._stat(info)

    def children(self, folder: str) -> Iterator[str]:
        yield from (path for path in self.fs.ls(folder, detail=False) if path.rstrip("/") != folder)

    def is_folder(self, path: str) -> bool:
        return self.fs.info(path)["type"] == "directory"

    def delete(self, path: str) -> None:
        self.fs.rm_file(path)

    def copy(self, source: str, target: str) -> None:
        """Returns once `target` is whole."""
        self.fs.cp_file(source, target)

    def _stat(self, info: dict[str, Any]) -> Stat:
        when = info.get(self.time_key)
        return Stat(info["size"], when.timestamp() if when else 0.0, str(info[self.version_key]).strip('"'))

    def _condition(self, version: str) -> dict[str, Any]:
        raise NotImplementedError


class S3(Store):
    """One request for each thing. s3fs's own `info` and `cat_file` may make three, and hide the version."""

    protocol, extra, version_key, time_key = "s3", "s3", "ETag", "LastModified"

    def __init__(self) -> None:
        settings = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        super().__init__(
            config_kwargs=settings | {"read_timeout": patience() / 4, "signature_version": "s3v4"}
        )
        self.fs.retries = 1  # Its retries and botocore's would be silent.
        self.fs.session = self._session()
        self._signed = Signed(self.fs, self._in_region)

    def stat(self, path: str) -> Stat:
        try:
            reply = self.fs.call_s3("head_object", **self._place(path))
        except OSError as error:
            if status_of(error) in (400, 403):  # The refusal of a HEAD has no body to give its reason.
                self.read(path, 0, 1)
            raise
        return self._stat(reply | {"size": reply["ContentLength"]})

    def read(self, path: str, start: int, stop: int | None) -> tuple[bytes, str]:
        place, span = self._place(path), _range(start, stop)

        async def get() -> tuple[bytes, str]:
            reply = await self.fs._call_s3("get_object", **place, **span)  # fsspec's name for the async form.
            async with reply["Body"]:
                data = await reply["Body"].read()
            return data if "ContentRange" in reply else data[start:stop], reply["ETag"].strip('"')

        if span and (quick := self._signed.read(path, span)):
            return quick
        result = sync(self.fs.loop, get)
        if span:
            self._signed.tell_of_slow_read(path)
        return result

    def fetch(self, path: str) -> tuple[bytes, str]:
        return self.read(path, 0, None)

    def write(self, path: str, data: bytes, version: str | None = None) -> str | None:
        if version is None:
            return super().write(path, data)
        condition = {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
        return self.fs.call_s3("put_object", **self._place(path), Body=data, **condition)["ETag"].strip('"')

    def files(self, folder: str) -> Iterator[tuple[str, Stat]]:
        for name, entry in self._list(folder):
            if not name.endswith("/"):  # Consoles make such objects to stand for folders.
                yield name, self._stat(entry | {"size": entry["Size"]})

    def children(self, folder: str) -> Iterator[str]:
        yield from (name for name, _ in self._list(folder, Delimiter="/") if name != f"{folder}/")

    def is_folder(self, path: str) -> bool:
        return any(self._list(path, MaxKeys=1)) or "/" not in path

    def delete(self, path: str) -> None:
        self.fs.call_s3("delete_object", **self._place(path))

    def _session(self) -> Any:
        """It has its credentials already: a client that is made without them never asks again."""
        from aiobotocore.session import AioSession
        from botocore.exceptions import NoCredentialsError

        session = AioSession(**self.fs.kwargs)
        if region := os.environ.get("AWS_REGION"):  # AWS's other tools read it first, and botocore never.
            session.set_config_variable("region", region)
        if session.get_config_variable("metadata_service_timeout") == 1:
            session.set_config_variable("metadata_service_timeout", _ROLE_SECONDS)
        if self.fs.anon or self.fs.key or "aws_access_key_id" in self.fs.client_kwargs:
            return session
        # botocore's own setting for attempts does not repeat a request for a token that timed out.
        for _ in range(_ROLE_ATTEMPTS):
            if sync(self.fs.loop, session.get_credentials):
                return session
        raise NoCredentialsError

    def _in_region(self, region: str) -> Any:
        config = self.fs.config_kwargs
        if self.fs.s3.meta.endpoint_url.endswith(".amazonaws.com"):
            # Otherwise botocore signs for AWS's global address, which does not serve the newer regions.
            config = config | {"s3": {"addressing_style": "virtual"}}
        changes = {"client_kwargs": self.fs.client_kwargs | {"region_name": region}, "config_kwargs": config}
        return fsspec.filesystem("s3", session=self.fs.session, skip_instance_cache=True, **changes)

    def _list(self, folder: str, **options: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        bucket, _, prefix = f"{folder}/".partition("/")
        while True:  # A page that fails is asked for again, not the whole listing.
            ask = functools.partial(
                self.fs.call_s3, "list_objects_v2", Bucket=bucket, Prefix=prefix, **options
            )
            page = retrying(f"s3://{folder}", "list", ask)
            for entry in (*page.get("Contents", ()), *page.get("CommonPrefixes", ())):
                yield f"{bucket}/{entry.get('Key') or entry['Prefix']}", entry
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    @staticmethod
    def _place(path: str) -> dict[str, str]:
        bucket, _, key = path.partition("/")
        if not key:
            raise FileNotFoundError(path)
        return {"Bucket": bucket, "Key": key}


class NoSuchBucket(Exception):
    """It has S3's name, by which failures.py knows it."""


class _Vague(Store):
    """Its client does not tell a missing bucket from a missing folder."""

    def is_folder(self, path: str) -> bool:
        try:
            return super().is_folder(path)
        except FileNotFoundError:
            if not self.fs.exists(path.partition("/")[0]):
                raise NoSuchBucket from None
            raise


class Gcs(_Vague):
    protocol, extra, version_key = "gs", "gcs", "generation"

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[str, float] = {}  # When, for each object of the last second.

    def write(self, path: str, data: bytes, version: str | None = None) -> str | None:
        """GCS throttles a second write to an object within a second, as a lease or a commit would make."""
        if (written := self._written.get(path)) is not None:
            time.sleep(max(0, written + 1 - time.monotonic()))
        super().write(path, data, version)
        self._written[path] = now = time.monotonic()
        for other, when in self._written.copy().items():
            if when < now - 1:
                self._written.pop(other, None)
        return None

    def _condition(self, version: str) -> dict[str, Any]:
        return {"if_generation_match": int(version or 0)}


class Azure(_Vague):
    protocol, extra, version_key, time_key = "az", "azure", "etag", "last_modified"

    def copy(self, source: str, target: str) -> None:
        """adlfs only starts the copy, and a checkpoint must not be committed before it ends."""
        super().copy(source, target)
        container, _, name = target.partition("/")
        blob = self.fs.service_client.get_blob_client(container, name)
        progress, moved = None, time.monotonic()
        while (copy := sync(self.fs.loop, blob.get_blob_properties).copy).status == "pending":
            if copy.progress != progress:
                progress, moved = copy.progress, time.monotonic()
            elif time.monotonic() - moved > patience():
                break
            time.sleep(0.2)
        if copy.status != "success":
            state = "stands still" if copy.status == "pending" else "has failed"
            raise TreadleError(f"Azure's copy of az://{source} to az://{target} {state}. Repeat the command.")

    def _condition(self, version: str) -> dict[str, Any]:
        from azure.core import MatchConditions

        unchanged = {"etag": f'"{version}"', "match_condition": MatchConditions.IfNotModified}
        return unchanged if version else {"overwrite": False}


class Hub(Store):
    """Hugging Face's repositories, which are only read. A version is the hash that a download carries."""

    protocol, version_key = "hf", "hash"

    def __init__(self) -> None:
        super().__init__(use_listings_cache=True)  # It cannot work without. Each listing clears it.
        self._hashes: set[str] = set()

    def stat(self, path: str) -> Stat:
        if (info := self.fs.info(path, refresh=True, expand_info=True))["type"] != "file":
            raise FileNotFoundError(path)
        return self._stat(info)

    def read(self, path: str, start: int, stop: int | None) -> tuple[bytes, str]:
        from huggingface_hub import utils

        headers = utils.build_hf_headers() | _range(start, stop) | {"Accept-Encoding": "identity"}
        reply = utils.get_session().get(self.fs.url(path), headers=headers, timeout=patience() / 4)
        utils.hf_raise_for_status(reply)
        linked = (answer.headers.get("X-Linked-Etag") for answer in (*reply.history, reply))
        version = (next(filter(None, linked), None) or reply.headers.get("ETag", "")).strip('W/"')
        data = reply.content if reply.status_code == 206 else reply.content[start:stop]
        return data, version if version in self._hashes else self.stat(path).version  # A mirror has its own.

    def fetch(self, path: str) -> tuple[bytes, str]:
        return self.read(path, 0, None)

    def files(self, folder: str) -> Iterator[tuple[str, Stat]]:
        self.fs.invalidate_cache()
        return super().files(folder)

    def children(self, folder: str) -> Iterator[str]:
        self.fs.invalidate_cache()
        return super().children(folder)

    def _stat(self, info: dict[str, Any]) -> Stat:
        self._hashes.add(content := info["lfs"]["sha256"] if info["lfs"] else info["blob_id"])
        return super()._stat(info | {"hash": content})


def _range(start: int, stop: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}


STORES: dict[str, type[Store]] = {"s3": S3, "gs": Gcs, "az": Azure, "hf": Hub}


@functools.cache
def connect(scheme: str) -> Store:
    """This process's client, with the credentials and the endpoint that the store's own tools would use."""
    return STORES[scheme]()


os.register_at_fork(after_in_child=connect.cache_clear)
