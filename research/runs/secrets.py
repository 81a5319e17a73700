"""Keeps secrets out of a run, which is copied, shared and sent to buckets.

No name or shape marks every secret. So a run leaves out whatever could hold one and is not needed: source
code, a script's arguments, the messages of other code's exceptions, and all but known variables. Only a
config must be stored whole. There a secret has to be recognized, and is refused.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.storage import Location

HIDDEN = "[hidden]"

_SETTINGS = ("JAX_", "XLA_", "NCCL_", "CUDA_", "TREADLE_", "SLURM_JOB_", "SLURM_RESTART_")
# Variables whose meaning is known, and is no secret.
_PUBLIC = re.compile(
    r"JAX_(PLATFORMS|NUM_\w+|PROCESS_ID|COORDINATOR_ADDRESS|COMPILATION_CACHE_DIR|DEFAULT_MATMUL_PRECISION)"
    r"|XLA_(FLAGS|(PYTHON_)?CLIENT_(MEM_FRACTION|PREALLOCATE|ALLOCATOR))"
    r"|NCCL_(ALGO|PROTO|DEBUG(_SUBSYS|_FILE)?|NET(_PLUGIN|_GDR_LEVEL)?|P2P_LEVEL|IB_HCA|SOCKET_IFNAME|TOPO_FILE)"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME|VERSION|MODULE_LOADING)"
    r"|TREADLE_(CACHE|COORDINATOR|(LOCAL_)?RANK|(WORLD|LOCAL)_SIZE|STORE_PATIENCE|LEASE_SECONDS|STREAM_CACHE_MB)"
    r"|SLURM_JOB_(ID|NODELIST|NUM_NODES|PARTITION|ACCOUNT|QOS|USER|GPUS|CPUS_PER_NODE)"
    r"|SLURM_(STEP_)?NODELIST|SLURMD_NODENAME|HOSTNAME|MASTER_ADDR|USER|LOGNAME"
)
_SWITCH = re.compile(r"(?i)-?\d{1,3}(\.\d+)?|true|false|")
_SECRET_VARIABLE = re.compile(
    r"(?i)(\w+_)?(SECRET|TOKEN|(API)?KEY|KEY_ID|PASS(WORD|WD)?|CREDENTIALS?|CONNECTION_STRING)"
)
_SECRET_KEY = re.compile(
    r"(?i)(\w+_)?(api_?key|(access|secret)_key|(api|access|auth|hf)_token|secret|password)"
)
_SECRET_URL = re.compile(
    r"(?i)://[^/\s@:]*:[^/\s@]+@"
    r"|://\S*[?&](x-(amz|goog)-[\w-]+|sig|signature|awsaccesskeyid|(\w+_)?(token|key|secret|password))="
)

_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)[^\s\"']*=[^\s\"']*")
_FRAME = re.compile(r'[ |]*File ".*", line \d+')
_EXCEPTION = re.compile(r"[\w.]+(?=:|$)")
# JAX's own errors tell of shapes and memory, and never of a user's strings.
_QUOTED_ERROR = re.compile(r"\b(?!(?:Jax|Xla)RuntimeError|MemoryError)(\w+(?:Error|Exception)): .+")


def command() -> str:
    """This process's command. Treadle's own arguments are a config's keys, but a script's may be anything."""
    if _is_treadle():
        return shlex.join(map(_without_credentials, sys.orig_argv))
    return shlex.join([sys.executable, *sys.argv[:1]])


def settings() -> dict[str, str]:
    """The variables that can bear on a run. An unknown one is only named, unless it is a switch."""
    return {
        name: _without_credentials(value) if _PUBLIC.fullmatch(name) or _SWITCH.fullmatch(value) else HIDDEN
        for name, value in sorted(os.environ.items())
        if name.startswith(_SETTINGS)
    }


def redacted(text: str) -> str:
    """`text` as a run may store it."""
    # What `explain` quotes may be of a class with any name, and have several lines.
    of_users_code = r"(?s)(The (?:reward [^\n]+?|environment) raised \w+|does not import: \w+): .+"
    text = re.sub(of_users_code, rf"\1: {HIDDEN}", text)
    text = _QUOTED_ERROR.sub(rf"\1: {HIDDEN}", "\n".join(_without_source(text.split("\n"))))
    for value in sorted(_given_values(), key=len, reverse=True):
        if value in text and not os.path.exists(value):  # noqa: PTH110 (It takes any length.)
            text = text.replace(value, HIDDEN)
    return _without_credentials(text)


def secret_in(text: str) -> str | None:
    """What `text` holds, in words, if that is surely a secret."""
    if _SECRET_URL.search(text):
        return "a key or a password in a URL"
    for name, value in os.environ.items():
        # The likes of EOS_TOKEN, TEXT_KEY and a key's path are no secrets.
        is_key = _SECRET_VARIABLE.fullmatch(name) and re.fullmatch(r"[^\s<]{12,}", value)
        if is_key and value in text and not re.fullmatch(r"[a-z_.]+", value) and not os.path.exists(value):  # noqa: PTH110
            return f"the value of ${name}"
    return None


def refuse_secrets(record: dict[str, Any], file: Location) -> None:
    """Refuses to add a secret to `file`, which holds a config. A run that has stored one already goes on."""
    for key, text in _strings(record, ""):
        secret = secret_in(text)
        if _SECRET_KEY.fullmatch(key.rpartition(".")[2]) and len(text) >= 8 and text not in os.environ:
            secret = secret or "a secret, by its name"
        if secret and not (file.is_file() and json.dumps(text).encode() in file.read_bytes()):
            raise InputError(
                f"{key} holds {secret}, and {file} would keep it. Take it out of the config, and have your "
                "code read it from the environment."
            )


def _is_treadle() -> bool:
    program = Path(*sys.argv[:1])
    return program.name == "treadle" or program.parts[-2:] == ("treadle", "__main__.py")


def _given_values() -> Iterator[str]:
    """What this process was given, under any name. Short values and plain words are too common to hide."""
    values = [value for name, value in os.environ.items() if not _PUBLIC.fullmatch(name)]
    if not _is_treadle():
        values += [re.sub(r"^(-[\w-]+=?|[\w.]+=)", "", argument) for argument in sys.argv[1:]]
    yield from (value for value in values if len(value) >= 8 and not re.fullmatch(r"[a-z]{,11}", value))
    yield from (
        value for name, value in os.environ.items() if len(value) >= 8 and _SECRET_VARIABLE.fullmatch(name)
    )


def _without_credentials(text: str) -> str:
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(HIDDEN, text))


def _without_source(lines: list[str]) -> Iterator[str]:
    """From a traceback's first frame on, only the frames' places and the exceptions' classes are kept."""
    in_traceback = after_frame = False
    for line in lines:
        if _FRAME.match(line):
            in_traceback = after_frame = True
            yield line
        elif not in_traceback or re.match(r"Traceback \(most|Rank \d+, .*:$", line):
            yield line
        elif after_frame and (exception := _EXCEPTION.match(line)):
            after_frame = False
            yield exception[0]


def _strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each string in a JSON value, the keys of a mixture too, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            if "://" in str(name):
                yield key, name
            yield from _strings(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner, key)
