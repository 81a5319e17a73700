"""A run as a trained model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.research import sections
from treadle.research.config import Config
from treadle.research.records import CONFIG, read_record
from treadle.research.runs.folder import RunFolder
from treadle.research.source import SIDE_FOLDER, Source, for_inference
from treadle.storage import Location

if TYPE_CHECKING:
    from treadle.research.model.network import Network
    from treadle.research.model.weights import Weights


class Run(Source):
    """A run's newest checkpoint, or that of `step`. A moving average comes first, unless `raw`."""

    def __init__(self, name: str, folder: Location, step: int | None = None, *, raw: bool = False):
        self.name, self._folder, self._step, self._raw = name, folder, step, raw
        stored = read_record(folder / "config.json", CONFIG)
        # The rest is left unread, so an optimizer or a loss of the user's own need not be imported.
        kept = {key: stored[key] for key in ("model", "seq_len", "precision") if key in stored}
        data = {key: stored.get("data", {}).get(key, False) for key in ("pack", "special_tokens")}
        config = sections.from_tree(Config, kept | {"data": data})
        self.config = for_inference(config)
        inherited = self.tokenizer.settings.get("model_max_length", 0) if stored.get("init_from") else 0
        self.context = max(config.seq_len, inherited)
        self.stored, self.lora = stored, sections.from_tree(Config, {"lora": stored.get("lora")}).lora
        if self.lora:  # An adapter fits only the family that its base came in.
            self.model_type = (RunFolder(folder).stored_facts() or {}).get("base_model_type")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._folder / "tokenizer")

    def side_files(self) -> dict[str, Location]:
        folder = self._folder / SIDE_FOLDER
        return {file.name: file for file in folder.iterdir()} if folder.is_dir() else {}

    def read_base(self, like: Mapping[str, Any]) -> Weights:
        """Of the weights that LoRA left frozen, those that are `like` these."""
        from treadle.research.runs.checkpoints import read_base

        return read_base(self._folder, dict(like))

    def read_adapters(self, network: Network) -> Weights:
        from treadle.research.runs.adapted import read_adapters

        return read_adapters(self._folder, network, self._step, raw=self._raw)

    def _read(self, network: Network) -> Weights:
        from treadle.research.runs.checkpoints import read_weights

        if self.lora:
            from treadle.research.runs.adapted import read_merged

            return read_merged(self._folder, network, self.lora, self._step, raw=self._raw)
        return read_weights(self._folder, network.abstract, self._step, raw=self._raw)[1]
