"""A run as a trained model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.research.config import sections
from treadle.research.config.records import CONFIG, read_record
from treadle.research.config.run import Config, stored_wrapper
from treadle.research.runs.folder import RunFolder
from treadle.research.source import SIDE_FOLDER, ModelSource, for_inference
from treadle.storage import Location

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights


class Run(ModelSource):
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
        self.stored, self.wrapper = stored, stored_wrapper(stored)
        if self.wrapper:  # What it adds fits only the family that its base came in.
            self.model_type = (RunFolder(folder).stored_facts() or {}).get("base_model_type")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._folder / "tokenizer")

    def side_files(self) -> dict[str, Location]:
        folder = self._folder / SIDE_FOLDER
        return {file.name: file for file in folder.iterdir()} if folder.is_dir() else {}

    def read_base(self, like: Mapping[str, Any]) -> Weights:
        """Of the weights that no step changes, those that are `like` these."""
        from treadle.research.runs.checkpoints import read_base

        return read_base(self._folder, dict(like))

    def read_changing(self, network: Network) -> Weights:
        """The weights of `network` that are not fixed."""
        from treadle.research.runs.checkpoints import read_weights

        fixed = network.fixed
        like = {name: array for name, array in network.abstract.items() if name not in fixed}
        return read_weights(self._folder, like, self._step, raw=self._raw)[1]

    def _read(self, network: Network) -> Weights:
        if not self.wrapper:
            return self.read_changing(network)
        return self.wrapper.unwrap(network, lambda own: self.read_changing(own) | self.read_base(own.fixed))
