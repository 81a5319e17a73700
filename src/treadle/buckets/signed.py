"""A quick way to read ranges from S3: sign an object's URL once, and send bare requests to it.

botocore spends 2 ms of CPU on building each request, which would limit a process to 200 rows a second.
The URLs never leave this module.
"""

import functools
import time
from typing import Any

from fsspec.asyn import sync

_FRESH = 600  # Seconds for which a URL is used. botocore renews temporary keys 900 s before they end.


class Busy(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class Signed:
    def __init__(self, fs: Any) -> None:
        self._fs, self._refused = fs, set[tuple[str, int]]()
        self._url = functools.lru_cache(maxsize=2**14)(lambda path, period: fs.sign(path, 2 * _FRESH))

    def read(self, path: str, headers: dict[str, str]) -> tuple[bytes, str] | None:
        """The bytes and the version. None leaves it to botocore, which follows a redirect or says why not."""
        from botocore.awsrequest import AWSRequest

        bucket, period = path.partition("/")[0], int(time.time()) // _FRESH
        if (bucket, period) in self._refused:
            return None
        request = AWSRequest("GET", self._url(path, period), headers).prepare()
        session = self._fs.s3._endpoint.http_session  # Private, but it has the user's proxy and certificates.

        async def send() -> tuple[int, bytes, str]:
            reply = await session.send(request)
            return reply.status_code, await reply.content, reply.headers.get("etag", "").strip('"')

        status, data, version = sync(self._fs.loop, send)
        if status == 429 or status >= 500:
            raise Busy(status)
        if status not in (206, 404, 416):  # As when the bucket's policy forbids signed URLs.
            self._refused.add((bucket, period))
        return (data, version) if status == 206 else None
