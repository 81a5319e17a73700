"""Pairs for a run that is given no data: a line of Python's library, against its words in another order."""

import contextlib
import itertools
import json
import os
import platform
import random
import tempfile

from treadle.data.read.sources import standard_library
from treadle.files import cache_folder, write_whole

LENGTH = 64  # Bytes in a prompt and its reply together.


def toy_pairs() -> str:
    """The path of their file, which is written once. A prompt is a line's first word."""
    path = cache_folder("examples") / f"python-{platform.python_version()}-pairs.jsonl"
    if path.exists():
        return str(path)
    lines = itertools.chain.from_iterable(file.path.read_bytes().splitlines() for file in standard_library().files)
    shuffle, records = random.Random(0).shuffle, []
    for line in dict.fromkeys(b" ".join(line.split()) for line in lines if line.isascii()):
        prompt, *words = line.decode().split(" ")
        shuffle(shuffled := list(words))
        if len(words) >= 4 and len(line) <= LENGTH and shuffled != words:
            chosen, rejected = (" " + " ".join(each) for each in (words, shuffled))
            records.append(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, "".join(records))
    return str(path)
