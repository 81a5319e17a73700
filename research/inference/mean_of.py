"""Several checkpoints of one model, as a single model with the mean of their weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.source import Source
from treadle.storage import Location

if TYPE_CHECKING:
    from treadle.research.model.network import Network
    from treadle.research.model.weights import Weights


class MeanOf(Source):
    """All but the weights comes from the last source."""

    def __init__(self, sources: Sequence[Source]):
        if not sources:
            raise InputError("The list of models to average is empty. Name one or more.")
        self._sources, last = sources, sources[-1]
        self.name = f"the mean of {', '.join(each.name for each in sources)}"
        self.config, self.context, self.model_type = last.config, last.context, last.model_type
        for each in sources:
            changed = each._changes(last.config.model)
            if each.tokenizer and last.tokenizer and each.tokenizer.identity != last.tokenizer.identity:
                changed.append("their tokenizers")
            if changed:
                raise InputError(
                    f"{each.name} and {last.name} differ in {', '.join(changed)}, so they have no mean. "
                    "Average checkpoints of one run, or of its branches."
                )

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._sources[-1].tokenizer

    def side_files(self) -> dict[str, Location]:
        return self._sources[-1].side_files()

    def fetch(self) -> list[Location]:
        return [file for each in self._sources for file in each.fetch()]

    def _read(self, network: Network) -> Weights:
        """It holds two copies at a time. A weight that is the same in all of them keeps its bits."""
        mean = self._sources[0].read(network)
        for number, source in enumerate(self._sources[1:], 2):
            weights = source.read(network)
            for name, x in mean.items():
                new = weights.pop(name)
                mean[name] = x + (new - x) / number if x.dtype.kind == "f" else new
        return mean
