"""Treadle as a model of lm-evaluation-harness."""

from typing import Any

import jax
from lm_eval.api.model import LM

from treadle.data.chat.options import template_source
from treadle.data.chat.template import PLAIN
from treadle.research.evaluation import questions
from treadle.research.evaluation.harness import request_of
from treadle.research.evaluation.task import TaskSettings, chat_prompt, identify
from treadle.research.inference.language_model import LanguageModel


class HarnessModel(LM):
    """To the harness it is one process: every rank of a job runs the whole of it, and they share the work."""

    def __init__(self, lm: LanguageModel, settings: TaskSettings):
        super().__init__()
        self._lm, self._settings = lm, settings

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self._answer(requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [log_prob for log_prob, _ in self._answer(requests)]

    def generate_until(self, requests: list[Any]) -> list[str]:
        return self._answer(requests)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return chat_prompt(chat_history, self._lm.tokenizer, new_turn=add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return (template_source(self._lm.tokenizer, tools=False) or PLAIN) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness caches its prompts under this."""
        return identify([self._lm.tokenizer.identity, self._lm.tokenizer.settings])

    def _answer(self, instances: list[Any]) -> list[Any]:
        lm = self._lm
        requests = [request_of(instance, (), self._settings) for instance in instances]
        asked = questions.encode(requests, lm.tokenizer, lm.context, "The evaluation")
        parts = questions.parts(asked, jax.device_count())
        return [answer for part in parts for answer in questions.ask(lm, part)]
