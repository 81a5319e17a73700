"""A user's own multiple-choice task: records of `context`, `choices` and `answer`."""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from treadle.data.read import compression
from treadle.data.read.base import Records
from treadle.data.read.raw import Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.evaluation import results
from treadle.research.evaluation.results import Result, TaskScore
from treadle.research.evaluation.task import Request, Task, TaskSettings, chat_prompt, identify
from treadle.storage import Location
from treadle.terminal import plural

_FORM = '{"context": "...", "choices": [" a", " b"], "answer": 0}'
_JOINED = re.compile(r"[A-Za-z0-9.,:;?!][A-Za-z]|[A-Za-z?][0-9]")


class Item(NamedTuple):
    context: str
    choices: list[str]
    answer: int

    @property
    def right(self) -> str:
        return self.choices[self.answer]

    def score(self, chosen: SupportsIndex) -> float:
        """A copy of the right choice is right too."""
        return float(self.choices[chosen] == self.right)


class Choices(Task):
    """Where each item has one choice, as in LAMBADA, it is right if greedy decoding would write it."""

    def __init__(self, path: Location):
        self.name = (path.with_suffix("") if path.suffix.lower() in compression.SUFFIXES else path).stem
        self._path = path
        self._places, self._given = _read(path)

    @property
    def digest(self) -> str:
        return identify(self._given)

    def pose(self, settings: TaskSettings, tokenizer: Tokenizer) -> list[Request]:
        if settings.delimiter is None and not settings.chat:
            self._refuse_joined_words()
        delimiter = "" if settings.chat else settings.delimiter or ""
        self._items = [
            item._replace(choices=[delimiter + choice for choice in item.choices]) for item in self._given
        ]
        self._settings, self._posed = settings, self._items[: settings.limit]
        requests = []
        for place, item in zip(self._places, self._posed, strict=False):
            examples = self._examples(item, settings.shots or 0)
            if settings.chat:
                texts = [text for example in examples for text in (example.context, example.right)] + [
                    item.context
                ]
                turns = [
                    {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
                ]
                context = chat_prompt(turns, tokenizer)
            else:
                context = (
                    "".join(f"{example.context}{example.right}\n\n" for example in examples) + item.context
                )
            requests += [Request("score", place, context, choice) for choice in item.choices]
        return requests

    def judge(self, answers: Sequence[Any]) -> Result:
        rest, rows = iter(answers), []
        for item in self._posed:
            responses = [next(rest) for _ in item.choices]
            log_probs = np.array([log_prob for log_prob, _ in responses])
            row = {"id": identify(item), "responses": responses, "answer": item.answer}
            if len(item.choices) == 1:
                row["acc"] = float(responses[0][1])
            else:
                row["acc"] = item.score(log_probs.argmax())
                row["acc_norm"] = item.score((log_probs / [*map(len, item.choices)]).argmax())
            rows.append(row)
        result = Result(self.name, self._settings.shots or 0, self._settings.chat, rows)
        result.add("acc", TaskScore.of([row["acc"] for row in result.items]), higher_is_better=True)
        right = [row["responses"][row["answer"]][0] for row in result.items]
        if "acc_norm" in rows[0]:
            result.add(
                "acc_norm", TaskScore.of([row["acc_norm"] for row in result.items]), higher_is_better=True
            )
        else:
            result.add("perplexity", results.perplexity(right, [1] * len(right)), higher_is_better=False)
        sizes = [len(item.right.encode()) for item in self._posed]
        result.add(results.BITS_PER_BYTE, results.bits_per_byte(right, sizes), higher_is_better=False)
        return result

    def _refuse_joined_words(self) -> None:
        """The choices may be words that lack their space, or the ends of words."""
        joins = [item.context[-1:] + choice[0] for item in self._given for choice in item.choices]
        if any(character.isspace() for join in joins for character in join):
            return
        if 2 * sum(bool(_JOINED.fullmatch(join)) for join in joins) > len(joins):
            raise InputError(
                f"In {self._path} no choice begins with a space, so each would join its context's last word. "
                "Give --delimiter ' ' to part them, or --delimiter '' to join them. For a run, the key is "
                "eval.delimiter."
            )

    def _examples(self, item: Item, shots: int) -> list[Item]:
        """Other items of the file, which depend on neither the run's seed nor the limit."""
        if not shots:
            return []
        draw, wanted = random.Random(identify(item)), shots + 1
        while True:  # A copy of the item would give its answer away.
            drawn = draw.sample(self._items, min(wanted, len(self._items)))
            others = [example for example in drawn if example[:2] != item[:2]]
            if len(others) >= shots:
                return others[:shots]
            if len(drawn) == len(self._items):
                raise InputError(
                    f"{self._path} has {plural(len(others), 'other item')} to show before an item, too few "
                    f"for {plural(shots, 'shot')}. Use fewer shots."
                )
            wanted *= 2


def looks_like_task(path: Location) -> bool:
    """Whether a file's first record has an item's fields."""
    reader = open_reader(Piece(path, path.stat().st_size)) if path.is_file() else None
    first = next(reader.values(), None) if isinstance(reader, Records) else None
    return isinstance(first, tuple) and isinstance(first[1], dict) and {*Item._fields} <= first[1].keys()


def _read(path: Location) -> tuple[list[str], list[Item]]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the task's path.")
    reader = open_reader(Piece(path, path.stat().st_size))
    if not isinstance(reader, Records):
        raise InputError(f"{path} is not a task. Give a .jsonl file with lines such as {_FORM}.")
    places, faults = [], []
    items: list[Item] = []
    for entry in reader.values():
        line = entry.line if isinstance(entry, Fault) else entry[0]
        place = f"{path}, {reader.unit} {line}"
        try:
            if isinstance(entry, Fault):
                raise ValueError(entry.reason)
            item = _item(entry[1])
            if items and (len(item.choices) == 1) != (len(items[0].choices) == 1):
                raise ValueError(
                    f"it has {plural(len(item.choices), 'choice')} and the first item has "
                    f"{len(items[0].choices)}, but either all items have one choice or none does"
                )
        except ValueError as error:
            faults.append(f"{place}: {error}")
            if len(faults) > 100:
                break
        else:
            places.append(place)
            items.append(item)
    if faults:
        more = "100 or more others" if len(faults) > 100 else plural(len(faults) - 1, "other")
        raise InputError(
            f"{faults[0]}. Fix that item{f' and {more}' if faults[1:] else ''}. An item is {_FORM}."
        )
    if not items:
        raise InputError(f"{path} has no items. Give it lines such as {_FORM}.")
    return places, items


def _item(record: Any) -> Item:
    """Raises ValueError with a reason for a person."""
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    for key in Item._fields:
        if record.get(key) is None:
            raise ValueError(f'it has no "{key}"')
    context, choices, answer = (record[key] for key in Item._fields)
    if not isinstance(context, str):
        raise ValueError(f"the context is {context!r:.40}, which is not text")
    if not (isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)):
        raise ValueError(f"the choices are {choices!r:.60}, which is not a list of texts")
    if "" in choices:
        raise ValueError(f"choice {choices.index('')} is empty")
    if isinstance(answer, str) and re.fullmatch("[0-9]{1,9}", answer):
        if answer in map(str.strip, choices):
            raise ValueError(
                f"the answer {answer!r} may be a choice's text or its number, so drop the quotes"
            )
        answer = int(answer)
    if isinstance(answer, bool) or not isinstance(answer, int | float):
        raise ValueError(f"the answer is {answer!r:.40}, which is not the number of a choice")
    if answer not in range(len(choices)):
        raise ValueError(
            f"the answer {answer} is out of range: the choices count from 0 to {len(choices) - 1}"
        )
    try:
        "".join([context, *choices]).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is not a character") from None
    return Item(context, choices, int(answer))
