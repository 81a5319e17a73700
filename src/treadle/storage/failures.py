"""Sorts a store's failures into those that pass, which are retried, and those that are explained.

A store's own words are never repeated, since they may quote a key or a signed URL.
"""

import errno
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from treadle.errors import Conflict, InputError, TreadleError
from treadle.terminal import plural, warn

T = TypeVar("T")

_QUIET = 10.0  # Seconds after a warning in which further retries are only counted.
_NO_BUCKET = {"NoSuchBucket", "InvalidBucketName", "ContainerNotFound", "ParamValidationError"}
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "RequestExpired", "TokenRetrievalError", "RefreshError"}
_NO_KEY = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError"}
_RENEWAL = {"CredentialRetrievalError", "MetadataRetrievalError"}  # The source of a role's keys was slow.
_PASSING = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "BadDigest"}
# The HTTP clients' errors for a connection that failed, by the name of any base class.
_CUT = re.compile(r"Connect|Timeout|Incomplete|Payload|Transport|ResponseParser|HTTPClientError|^ServiceRe")


def patience() -> float:
    """Seconds for which one request is retried."""
    given = os.environ.get("TREADLE_STORE_PATIENCE") or "120"
    if not re.fullmatch(r"\d*\.?\d+", given) or not float(given):
        raise InputError(f"TREADLE_STORE_PATIENCE is {given!r}. Give a number of seconds, such as 600.")
    return float(given)


def retrying(url: str, verb: str, attempt: Callable[[], T]) -> T:
    """The result of `attempt`, repeated with backoff. A missing object is a FileNotFoundError."""
    first, tries = None, 0
    while True:
        began = time.monotonic()
        try:
            return attempt()
        except (TreadleError, MemoryError):
            raise
        except Exception as error:
            reason = _passing(error, url, verb)
        first, tries = first or began, tries + 1
        if (left := first + patience() - time.monotonic()) <= 0:
            raise TreadleError(
                f"Cannot {verb} {url}: {reason}, after {plural(tries, 'attempt')} in {patience():g} s. "
                "Check the endpoint and the network, or raise TREADLE_STORE_PATIENCE."
            )
        _retries.tell(f"Cannot {verb} {url} ({reason}). Trying again")
        time.sleep(min(left, random.Random().uniform(0.5, 1) * min(10, 0.05 * 2 ** min(tries, 10))))


def _passing(error: Exception, url: str, verb: str) -> str:
    """The name of a failure that may pass. Any other is raised."""
    status, code = status_of(error), _code(error)
    names = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__} | {code}
    reason = " ".join(filter(None, [f"HTTP {status}" if status else "", code])) or type(error).__name__
    cannot = f"Cannot {verb} {url}:"
    if names & _NO_BUCKET:
        raise InputError(f"{cannot} there is no such bucket. Check its name, and the endpoint.") from None
    if "OfflineModeIsEnabled" in names:
        raise InputError(f"{cannot} HF_HUB_OFFLINE is set. Set it to 0, or prepare the data first.") from None
    if "GatedRepoError" in names:
        raise InputError(f"{cannot} it is gated. Accept its terms, then run `hf auth login`.") from None
    if names & {"RepositoryNotFoundError", "RevisionNotFoundError", "HFValidationError"}:
        raise InputError(f"{cannot} no such repository or revision. Check it, or `hf auth login`.") from None
    if names & _EXPIRED:
        raise InputError(f"{cannot} the credentials have expired. Renew them, and repeat this.") from None
    if names & _NO_KEY:
        raise InputError(
            f"{cannot} no credentials were found. See docs/guides/buckets.md for where."
        ) from None
    if names & _RENEWAL or code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
        return reason
    if status in (409, 412) or names & {"FileExistsError", "GenerationMismatchError"}:
        raise Conflict(f"{cannot} another process has written it.") from None
    if status in (401, 403) or "PermissionError" in names or str(error).startswith("Forbidden"):
        raise InputError(f"{cannot} access is denied ({reason}). Check the key and its rights.") from None
    if status == 404 or isinstance(error, FileNotFoundError):
        raise FileNotFoundError(errno.ENOENT, "No such object", url) from None
    if status == 416:
        raise EOFError from None
    if any(map(_CUT.search, names)):
        return reason
    if isinstance(error, OSError) and error.filename and not status:  # It is about a local file.
        raise error
    raise TreadleError(f"{cannot} {reason}. Check the URL, and the store's settings.") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def status_of(error: Exception) -> int:
    """The HTTP status, wherever the client keeps it, or 0."""
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        if isinstance(reply, dict):
            return reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if isinstance(status := getattr(reply, "status_code", None) or getattr(cause, "code", None), int):
            return status
    return 0


def _code(error: Exception) -> str:
    """The store's name for the failure, such as SlowDown."""
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        code = (
            reply.get("Error", {}).get("Code")
            if isinstance(reply, dict)
            else getattr(cause, "error_code", "")
        )
        if isinstance(code := getattr(code, "value", code), str) and code.isalpha():
            return code
    return ""


class _Retries:
    """A hundred requests in flight may all fail at once, and one line is enough for them."""

    def __init__(self) -> None:
        self._lock, self.count, self.said = threading.Lock(), 0, -_QUIET

    def tell(self, text: str) -> None:
        with self._lock:
            self.count += 1
            if time.monotonic() - self.said >= _QUIET:
                self.said = time.monotonic()
                warn(f"{text}; this is retry {self.count:,} of this process.")


_retries = _Retries()
