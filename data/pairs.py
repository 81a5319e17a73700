"""Opens data of preference pairs."""

import itertools
import json
import platform
import random
import shutil
import uuid
from dataclasses import dataclass, replace

from treadle.data.chat.pairs import PAIR, is_pair
from treadle.data.config import DataConfig
from treadle.data.corpus import BatchSource
from treadle.data.read.sources import standard_library
from treadle.data.sampling.pairs import SIDES, holds_pairs
from treadle.data.sampling.rows import Shift
from treadle.data.source import Array
from treadle.data.store.dataset import Dataset
from treadle.errors import InputError
from treadle.storage import cache_folder, write_whole


@dataclass(frozen=True)
class PairSource(BatchSource):
    takes_images = False

    def arrays(self, seq_len: int, *, held_out: bool = False) -> dict[str, Array]:
        return Shift(seq_len, masked=True, sides=SIDES).arrays

    def settled(self, config: DataConfig) -> DataConfig:
        if config.pack:
            raise InputError("Each side of a preference pair needs a row of its own. Set data.pack=false.")
        fields = config.text_field or ",".join(PAIR)
        if not is_pair(fields.split(",")):
            raise InputError(f"data.text_field={fields} names no pair. Give PROMPT,CHOSEN,REJECTED, or none.")
        return replace(config, text_field=fields, train=toy_pairs() if config.train is None else config.train)

    def check(self, dataset: Dataset) -> None:
        if not holds_pairs(dataset):
            raise InputError(
                f"{dataset.name} does not hold preference pairs. Give records with `chosen` and `rejected`, "
                f"or prepare them with --text-field {','.join(PAIR)}."
            )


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
            chosen, rejected = (" " + " ".join(reply) for reply in (words, shuffled))
            records.append(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}) + "\n")
    (draft := path.parent.with_name(uuid.uuid4().hex)).mkdir(parents=True)
    write_whole(draft / path.name, "".join(records))
    try:
        draft.rename(path.parent)
    except OSError:  # Another rank came first, and may be reading its own.
        shutil.rmtree(draft)
    return str(path)
