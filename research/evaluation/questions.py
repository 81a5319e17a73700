"""Requests as tokens, cut to a model's context as the harness cuts them, and the model's answers to them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError, TreadleError
from treadle.research.evaluation.task import Request, Unfinished
from treadle.research.inference.prompts import encode_pair, framed, start_of
from treadle.terminal import plural, warn

if TYPE_CHECKING:
    from treadle.research.inference.language_model import LanguageModel
    from treadle.research.inference.samples import Sample

# The size of a part, between two of which there is time to show progress or to stop.
TOKENS = 2**15  # For each device.
PROMPTS = 256  # The same on any hardware, since a prompt that comes twice in a part gets two samples.


class Question(NamedTuple):
    request: Request
    windows: list[tuple[np.ndarray, np.ndarray]]
    """The ids of contexts and continuations. There is one pair, unless the request is rolling."""
    truncated: bool

    @property
    def tokens(self) -> int:
        return sum(len(context) + len(continuation) for context, continuation in self.windows)


def encode(requests: Sequence[Request], tokenizer: Tokenizer, context: int, task: str) -> list[Question]:
    """Refuses what cannot be scored in `context` tokens, and warns once of all that was cut to fit."""
    questions = [_question(request, tokenizer, context) for request in requests]
    if cut := list(dict.fromkeys(question.request.item for question in questions if question.truncated)):
        warn(
            f"{task} has {plural(len(cut), 'item')} too long for the model's context of {context:,} tokens, "
            f"so their starts are cut off. The first is {cut[0]}."
        )
    return questions


def parts(questions: Sequence[Question], devices: int) -> Iterator[list[Question]]:
    """In order, and with items whole. A part is all scoring, or all generation with one set of options."""
    for options, alike in itertools.groupby(questions, lambda question: question.request.options):
        part: list[Question] = []
        size, most = 0, PROMPTS if options else TOKENS * devices
        for question in alike:
            if size >= most and question.request.item != part[-1].request.item:
                yield part
                part, size = [], 0
            part.append(question)
            size += 1 if options else question.tokens
        yield part


def ask(
    lm: LanguageModel, part: Sequence[Question], on_batch: Callable[[], None] = lambda: None
) -> list[Any]:
    """An answer to each question of one of `parts`."""
    pairs = [(context.tolist(), rest.tolist()) for question in part for context, rest in question.windows]
    if part[0].request.kind == "generate":
        prompts, options = [context for context, _ in pairs], part[0].request.options
        samples = lm.sample(prompts, on_progress=lambda *_: on_batch(), **options)
        return [_answer_in(sample, options, lm.tokenizer) for sample in samples]
    scores, answers = iter(lm.score(pairs, on_progress=lambda *_: on_batch())), []
    for question in part:
        own = [next(scores) for _ in question.windows]
        answers.append((math.fsum(log_prob for log_prob, _ in own), all(greedy for _, greedy in own)))
        if math.isnan(answers[-1][0]):  # The first choice would win, as if the model had chosen it.
            raise TreadleError(f"The model's log-probability for {question.request.item} is not a number.")
    return answers


def _answer_in(sample: Sample, options: Mapping[str, Any], tokenizer: Tokenizer) -> str:
    """A reply that ends with no `reasoning_end` did not reason, and all of it is the answer."""
    text = sample.text
    if end := options.get("reasoning_end"):
        if end in text:
            text = text.partition(end)[2].lstrip()
        elif sample.finish == "length":
            return Unfinished()
        text = text[: min((text.index(stop) for stop in options["stop"] if stop in text), default=None)]
    return tokenizer.special_text.sub("", text)  # As the harness decodes them.


def _question(request: Request, tokenizer: Tokenizer, size: int) -> Question:
    if request.kind == "generate":
        most = request.options["max_tokens"]
        if most >= size:
            raise InputError(
                f"{request.item} may write {most:,} tokens, which leaves no room for a prompt in the model's "
                f"context of {size:,}. Raise seq_len, or lower max_tokens or the task's max_gen_toks."
            )
        prompt = np.array(framed(request.context, tokenizer) or [start_of(tokenizer)], np.int32)
        return Question(request, [(prompt[most - size :], prompt[:0])], len(prompt) + most > size)
    if request.kind == "rolling" and not request.context:  # The harness scores a text's start token too.
        context, rest = [start_of(tokenizer)], framed(request.continuation, tokenizer)
    else:
        context, rest = encode_pair(request.context, request.continuation, tokenizer)
    if request.kind == "score" and not (rest and request.continuation):
        raise InputError(f"{request.item}: a choice is empty, or has no tokens. Give it some text.")
    if request.kind == "score" and len(rest) > size:
        raise InputError(
            f"{request.item}: a choice has {len(rest):,} tokens, more than the model's context of {size:,}. "
            "Shorten it, or raise seq_len."
        )
    both, windows = np.array(context[-size:] + rest, np.int32), []
    for first in range(len(both) - len(rest), len(both), size):
        end = min(first + size, len(both))
        windows.append((both[max(0, end - size - 1) : first], both[first:end]))
    return Question(request, windows, bool(request.context) and len(context) + len(rest) > size + 1)
