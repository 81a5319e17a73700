"""A quick way to read ranges from S3: sign an object's URL once, and send bare requests to it.

botocore spends 2 ms of CPU on building each request, which would limit a process to 200 rows a second.
The URLs never leave this module.
"""

import functools
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from fsspec.asyn import sync

from treadle.terminal import warn

_FRESH = 600  # Seconds for which a URL is used. botocore renews temporary keys 900 s before they end.


class Busy(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class Signed:
    def __init__(self, fs: Any, in_region: Callable[[str], Any]) -> None:
        """`in_region` makes a client like `fs` for another region. A URL is good only in its signer's."""
        self._fs, self._in_region = fs, in_region
        self._signers: dict[str, Any] = {}  # For each bucket that has named its region.
        self._refused, self._told = set[tuple[str, int]](), set[str]()
        self._changing = threading.Lock()
        self._url = functools.lru_cache(maxsize=2**14)(
            lambda signer, path, period: signer.sign(path, 2 * _FRESH)
        )

    def read(self, path: str, headers: dict[str, str]) -> tuple[bytes, str] | None:
        """The bytes and the version. None leaves it to botocore, which follows a redirect or says why not."""
        bucket, period = path.partition("/")[0], int(time.time()) // _FRESH
        if (bucket, period) in self._refused:
            return None
        signer = self._signers.get(bucket, self._fs)
        status, data, reply = self._get(self._url(signer, path, period), headers)
        if status == 206:
            return data, reply.get("etag", "").strip('"')
        if status == 429 or status >= 500:
            raise Busy(status)
        if status in (404, 416):
            return None
        if signer is self._fs and (region := _region_in(reply, data)):
            with self._changing:
                if bucket not in self._signers:
                    self._signers[bucket] = self._in_region(region)
            return self.read(path, headers)
        self._refused.add((bucket, period))  # As when the bucket's policy forbids signed URLs.
        return None

    def tell_of_slow_read(self, path: str) -> None:
        """For a range that botocore has read, after `read` could not."""
        bucket = path.partition("/")[0]
        with self._changing:
            if bucket not in self._told and any(name == bucket for name, _ in self._refused.copy()):
                self._told.add(bucket)
                warn(
                    f"s3://{bucket} does not serve ranges by signed URLs, so each process reads only about "
                    "200 rows a second. Allow them in its policy, or copy the data to a disk."
                )

    def _get(self, url: str, headers: dict[str, str]) -> tuple[int, bytes, Any]:
        from botocore.awsrequest import AWSRequest

        request = AWSRequest("GET", url, headers).prepare()
        session = self._fs.s3._endpoint.http_session  # Private, but it has the user's proxy and certificates.

        async def send() -> tuple[int, bytes, Any]:
            reply = await session.send(request)
            return reply.status_code, await reply.content, reply.headers

        return sync(self._fs.loop, send)


def _region_in(headers: Any, body: bytes) -> str | None:
    """The bucket's region, which a redirect has in a header and the refusal of a signature in its body."""
    named = re.search(rb"<Error>.*<Region>([\w-]+)</Region>", body[:4096], re.DOTALL)
    return headers.get("x-amz-bucket-region") or (named[1].decode() if named else None)
