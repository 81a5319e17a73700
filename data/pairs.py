"""Opens data of preference pairs."""

from dataclasses import dataclass, replace

from treadle.data.chat.pairs import PAIR, is_pair
from treadle.data.config import DataConfig
from treadle.data.corpus import BatchSource
from treadle.data.sampling.pairs import SIDES, holds_pairs
from treadle.data.sampling.rows import Shift
from treadle.data.source import Array
from treadle.data.store.dataset import Dataset
from treadle.data.toy_pairs import toy_pairs
from treadle.errors import InputError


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
