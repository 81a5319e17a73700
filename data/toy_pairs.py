"""Pairs for a run that is given no data: a line of Python's library, against its words in another order."""

import itertools
import json
import platform
import random
import shutil
import uuid

from treadle.data.read.sources import standard_library
from treadle.storage import cache_folder, write_whole

LENGTH = 64  # Bytes in a prompt and its reply together.


def toy_pairs() -> str:
    """The path of their file, which is written once. A prompt is a line's first word."""
    path = cache_folder("examples") / f"python-{platform.python_version()}" / "toy-pairs.jsonl"
    if path.exists():
        return str(path)
    lines = itertools.chain.from_iterable(
        file.path.read_bytes().splitlines() for file in standard_library().files
    )
    shuffle, records = random.Random(0).shuffle, []
    for line in dict.fromkeys(b" ".join(line.split()) for line in lines if line.isascii()):
        prompt, *words = line.decode().split(" ")
        shuffle(shuffled := list(words))
        if len(words) >= 4 and len(line) <= LENGTH and shuffled != words:
            chosen, rejected = (" " + " ".join(each) for each in (words, shuffled))
            records.append(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}) + "\n")
    (draft := path.parent.with_name(uuid.uuid4().hex)).mkdir(parents=True)
    write_whole(draft / path.name, "".join(records))
    try:
        draft.rename(path.parent)
    except OSError:  # Another rank came first, and may be reading its own.
        shutil.rmtree(draft)
    return str(path)
