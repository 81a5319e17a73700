"""A `LanguageModel` over weights that are being trained."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from treadle.data.tokenizer import Tokenizer
from treadle.research.config import Config
from treadle.research.inference.language_model import LanguageModel
from treadle.research.model.options import stretched_context
from treadle.research.model.weights import Weights
from treadle.research.runs.source import Run
from treadle.research.source import Source
from treadle.research.training.placement import Placement
from treadle.storage import locate


class LiveModel(LanguageModel):
    """Each call reads `weights()` where they lie, and keeps no copy. What it compiles serves later calls.

    `busy()` is entered around each call that scores or generates.
    """

    def __init__(
        self,
        name: str,
        placement: Placement,
        tokenizer: Tokenizer,
        weights: Callable[[], Weights],
        hosts: list[str],
        busy: Callable[[], AbstractContextManager[Any]],
    ):
        self._name, self._tokenizer, self._batch_size, self._hosts = name, tokenizer, None, hosts
        self._current, self._busy = weights, busy
        self.context = self._trained = placement.config.seq_len
        self._use(placement, placement.config.seq_len)

    @property
    def weights(self) -> Weights:  # type: ignore[override]
        """The next step reuses their memory."""
        return self._current()

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self._busy():
                yield
        finally:
            self._prepared = None

    def _exported_as(self) -> tuple[Source, int]:
        run = Run(self._name, locate(self._name))
        return run, stretched_context(run.config.model, run.context)

    def _place(self, config: Config) -> Placement:
        # The run's microbatches may not divide another batch, and its history may hold other batch sizes.
        return super()._place(replace(config, microbatches=None, history=None))
