"""What the other fields of a record say against the way in which it was read."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle.data.chat.forms import ALPACA, NAMES, Chat, is_chat, strings
from treadle.data.chat.pairs import Pair, is_pair
from treadle.data.doubt import Doubt
from treadle.data.read import nested
from treadle.data.read.fields import Completion, Document, Fields
from treadle.data.read.unnamed import is_named_as_text

_PROMPT_PARTS = {"system", "system_prompt", "system_message", "context", "input", "history", "documents"}
_PROMPT_PARTS |= {"tools", "functions"}
_TASK_PARTS = {"instruction", "passage", "choices", "options"}
"""These belong to a prompt too, but beside whole messages they only say where those came from."""
_QUESTIONS = {"prompt", "question", "query", "problem", *NAMES}
_IMAGES = {"image", "images"}
_VERDICTS = {"label", "kto_tag", "weight", "train"}
_FORMS = (Completion._fields, ALPACA)
_FORM_PARTS = {*NAMES, *Completion._fields, ALPACA[0], ALPACA[-1]}
_CONTAINERS = {"data", "dataset", "corpus", "records", "rows", "items", "entries", "results", "documents"}
_CONTAINERS |= {"docs", "texts", "examples", "samples", "train"}
_DESCRIPTIONS = {"description", "about", "info", "readme", "comment", "note", "notes"}
_BESIDE_A_PROMPT = _PROMPT_PARTS | _TASK_PARTS | _QUESTIONS | _IMAGES | _VERDICTS
_KEY = "(data.text_field in a config)"


class Judge:
    """Finds the doubts about each record of one file."""

    def __init__(
        self, fields: Fields, sample: list[Any], *, named: bool, prompts: bool, images: bool
    ) -> None:
        """`sample` is the file's first records. With `images`, the caller reads those."""
        objects = [record for record in sample if isinstance(record, dict)]
        self._fields, self._named, self._prompts, self._images = fields, named, prompts, images
        self._leaf = fields[0].rpartition(".")[2].lower() if fields else ""
        self._alone = len(sample) == 1
        self._guessed = not (named or prompts) and len(fields) == 1 and self._leaf not in ("text", *NAMES)
        self._has_prompts = is_pair(fields) and any(nested.lift(r, fields).get(fields[0]) for r in objects)
        self._has_classes = len(fields) > 1 and _has_classes(objects, fields[-1])
        self._is_description = self._guessed and self._alone and self._leaf in _DESCRIPTIONS
        self._plain = {*fields}
        """Names that were seen to raise no doubt, whatever they hold."""

    def watches(self, name: str, *, text: bool = False) -> bool:
        """Whether a field of this name may raise a doubt. With `text`, the records hold plain text."""
        lower = name.lower()
        if not self._named and (lower in _FORM_PARTS or (self._guessed and is_named_as_text(name))):
            return True
        return not text and (lower in _BESIDE_A_PROMPT or lower in _CONTAINERS or self._alone)

    def doubts(self, record: dict[str, Any], document: Document) -> list[Doubt]:
        if self._is_description:
            own = self._fields[0]
            fix = (
                f"If it is the text, give {own} to --text-field {_KEY}. If not, name the data's files alone."
            )
            return [Doubt(f"the file's only text is one {own!r}, which may be a note on the data", fix)]
        if self._plain.issuperset(record) and isinstance(document, str | Completion):
            return []  # Nearly every record is such.
        if isinstance(document, Pair) and not any(document):
            return []  # A spreadsheet's blank row.
        others = {}
        for name in record.keys() - self._plain:
            if self.watches(name):
                others[name] = record[name]
            elif len(self._plain) < 10_000:  # The names may be data.
                self._plain.add(name)
        others = dict(sorted(others.items()))
        if isinstance(document, str) and not self._prompts:
            return list(self._of_text(others, document))
        return [*self._of_prompt(record, others, document), *self._of_reply(others, document)]

    def _of_text(self, others: dict[str, Any], text: str) -> Iterator[Doubt]:
        own = self._fields[0]
        if not self._named and (form := _form_in(others)):
            yield Doubt(
                f"the record has both {own!r}, all of which would be trained, prompts included, and {form!r}",
                f"To train on the replies alone, give {form} to --text-field {_KEY}. If all is meant, "
                f"give it {own}.",
            )
        for name, value in others.items():
            if isinstance(value, str):
                if self._guessed and is_named_as_text(name) and value.strip():
                    yield Doubt(
                        f"{own!r} was taken for the text, but this record has {name!r} too",
                        f"Name one with --text-field {_KEY}.",
                    )
            elif isinstance(value, list | dict) and (path := self._inner_records(name, value, text)):
                how = f"give '{path}' to --text-field {_KEY}" if "*" in path else "save them as JSON Lines"
                yield Doubt(
                    f"{own!r} may only describe the records in {name!r}, which are not read",
                    f"To read those, {how}. {_passing_over(name)}",
                )

    def _inner_records(self, name: str, value: Any, text: str) -> str | None:
        """Their path, if `value` holds records of its own, and not only pieces of `text` or notes on it."""
        container = name.lower() in _CONTAINERS
        if not (container or self._alone) or name.lower() in NAMES:
            return None
        whole = _squeezed(text)
        for path, inner in nested.strings({name: value}):
            leaf = path.rpartition(".")[2]
            listed = "*" in path or (container and path.count(".") > 1)
            alike = leaf.lower() == self._leaf or (self._alone and (container or is_named_as_text(leaf)))
            if listed and alike and isinstance(inner, str) and _squeezed(inner) not in whole:
                return "".join(path.partition(".*")[:2])
        return None

    def _of_prompt(
        self, record: dict[str, Any], others: dict[str, Any], document: Document
    ) -> Iterator[Doubt]:
        prompt = _prompt_of(document)
        chat, own = isinstance(prompt, list), self._fields[0]
        parts = _PROMPT_PARTS if chat and len(self._fields) == 1 else _PROMPT_PARTS | _TASK_PARTS
        if isinstance(document, Pair):
            asked = chat and any(message["role"] == "user" for message in prompt)
            if chat and not asked and isinstance(record.get(own), str) and _is_absent(record[own], prompt):
                yield Doubt(
                    f"{own!r} is not read, since the two sides start with messages of their own",
                    "Make it the user's message in both.",
                )
            unprompted = not asked and not record.get(own)
            if unprompted or (self._leaf in _PROMPT_PARTS and not asked):
                yield from self._of_unprompted_pair(others, prompt, lacks=unprompted and self._has_prompts)
        elif self._leaf in _PROMPT_PARTS:
            parts = parts | _QUESTIONS - {*NAMES}
        for name, value in others.items():
            if not value or (chat and name in ("system", "tools")):
                continue
            if name.lower() in _IMAGES and not self._images:
                how = (
                    "Remove them." if self._prompts or is_pair(self._fields) else "Add --images to `prepare`."
                )
                yield Doubt(
                    f"the images are left out of the prompt ({name!r})", f"{how} {_passing_over(name)}"
                )
            elif name.lower() in parts and _is_absent(value, prompt):
                yield Doubt(
                    f"the field {name!r} is not read",
                    f"If the model should see it, move it into the prompt. {_passing_over(name)}",
                )

    def _of_unprompted_pair(self, others: dict[str, Any], prompt: Any, *, lacks: bool) -> Iterator[Doubt]:
        own, sides = self._fields[0], ",".join(self._fields[1:])
        for name, value in others.items():
            if name.lower() in (*_QUESTIONS, ALPACA[0]) and _is_absent(value, prompt):
                how = f"name it {own!r}" if lacks else f"give {name},{sides} to --text-field {_KEY}"
                yield Doubt(
                    f"the field {name!r} is not read",
                    f"If it is the prompt, {how}. {_passing_over(name)}",
                    skippable=lacks,
                )
        if lacks:
            yield Doubt(
                f"the record has no {own!r}, though others in the file do",
                "Give it one, or keep the pairs whose sides hold their prompt in a file of their own.",
                skippable=True,
            )

    def _of_reply(self, others: dict[str, Any], document: Document) -> Iterator[Doubt]:
        if self._prompts or isinstance(document, Pair):
            return
        for name, value in others.items():
            if name.lower() in _VERDICTS and _is_bad(value, classes=self._has_classes):
                yield Doubt(
                    f"the record's {name!r} is {str(value).lower()}, which marks its reply as bad",
                    f"If it means something else, add {_ignoring(name)}.",
                    skippable=True,
                )
        replies = document.messages[document.first_reply :] if isinstance(document, Chat) else []
        for message in replies:
            if message.get("label") is False and message["role"] == "assistant" and "weight" not in message:
                yield Doubt(
                    "a reply's 'label' is false, which marks it as bad",
                    "Give it a 'weight' of 0 to keep it out of the loss, or of 1 to train it.",
                    skippable=True,
                )


def _ignoring(name: str) -> str:
    return f"--ignore-field {name} (data.ignore_fields={name} in a config)"


def _passing_over(name: str) -> str:
    return f"To pass over {name!r}, add {_ignoring(name)}."


def _form_in(others: dict[str, Any]) -> str | None:
    """The fields of a fine-tuning record that `others` fill, as --text-field takes them."""
    filled = {name.lower(): value for name, value in others.items() if value}
    chats = (name for name in NAMES if is_chat(filled.get(name)) and not _is_blank(filled[name]))
    forms = (",".join(form) for form in _FORMS if form[0] in filled and form[-1] in filled)
    return next(chats, None) or next(forms, None)


def _prompt_of(document: Document) -> Any:
    """Text or messages. Of a chat it is all the messages, since each is the prompt of those after it."""
    if isinstance(document, str):
        return document
    return document.messages if isinstance(document, Chat) else document.prompt


def _is_absent(value: Any, prompt: Any) -> bool:
    """Whether `value` has text that `prompt` lacks. Many files keep the parts that a prompt was made from."""
    if _is_blank(value) or (isinstance(value, str) and isinstance(prompt, str) and value in prompt):
        return False
    whole = _squeezed("".join(strings(prompt)))
    if isinstance(value, str) and value.startswith("[") and _squeezed(value) not in whole:
        with suppress(ValueError, RecursionError):
            value = json.loads(value)  # A table holds a list as its JSON.
    return any(_squeezed(text) not in whole for text in nested.wording(value))


def _is_blank(value: Any) -> bool:
    return not value or (isinstance(value, str) and value.strip() in ("", "[]", "{}", "null"))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _is_bad(verdict: Any, *, classes: bool) -> bool:
    """False always is. So are the likes of 0, unless they are the `classes` of a task."""
    spelled = str(verdict).strip().lower()
    return spelled == "false" or (
        not classes and bool(re.fullmatch(r"0(\.0)?|bad|rejected|undesirable", spelled))
    )


def _has_classes(records: list[dict[str, Any]], reply: str) -> bool:
    """Whether `label` numbers a task's classes: it has more than two values, or each has its one reply."""
    labelled = [
        (str(value), str(nested.dig(record, reply)))
        for record in records
        for name, value in record.items()
        if name.lower() == "label" and value not in (None, "")
    ]
    labels = {label for label, _ in labelled}
    return len(labels) > 2 or len(labelled) > len(set(labelled)) == len(labels) > 1
