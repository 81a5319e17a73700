"""Keeps the credentials of object stores out of what a run records."""

import os
import re

_VARIABLE = re.compile(
    r"(AWS|AZURE|GOOGLE|GCS|GCSFS|FSSPEC|HF)_\w*(SECRET|TOKEN|KEY|KEY_ID|CONNECTION_STRING)"
)
_IN_A_URL = re.compile(
    r"(?i)(?<=://)[^/\s@:]+:[^/\s@]+(?=@)|(?<=[?&])(?:x-(?:amz|goog)-[\w-]+|sig|signature|awsaccesskeyid)=[^&\s\"']+"
)


def redacted(text: str) -> str:
    """`text` without the keys that the environment holds, and without any URL's password or signature."""
    for name in os.environ:
        if _VARIABLE.fullmatch(name) and len(value := os.environ[name]) >= 8:
            text = text.replace(value, "[hidden]")
    return _IN_A_URL.sub("[hidden]", text)
