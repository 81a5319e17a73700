"""What the other fields of a record say against the way in which it was read."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from treadle.data.chat.forms import ALPACA, NAMES, ROLES, Chat, is_chat, strings
from treadle.data.chat.pairs import Pair, is_pair
from treadle.data.read import nested
from treadle.data.read.fields import (
    KEY,
    QUESTIONS,
    SYSTEMS,
    TEXT_PARTS,
    THOUGHTS,
    Completion,
    Document,
    Fields,
    is_named_as_text,
    pair_advice,
    whole_prompt,
)
from treadle.data.rules import OR_LENIENT, Doubt

_PROMPT_PARTS = {*SYSTEMS, "context", "input", "history", "documents", "tools", "functions"}
_TASK_PARTS = {"instruction", "passage", "choices", "options"}
"""These belong to a prompt too, but beside whole messages they only say where those came from."""
_QUESTIONS = {*QUESTIONS, *NAMES}
_ANSWERS = {"response", "answer", "output", "completion", "reply", "target", "solution", "summary"}
_BETTER = re.compile(r"chosen|better|best|preferred|accepted|winner|good|positive")
_WORSE = re.compile(r"rejected|worse|worst|dispreferred|loser|bad|negative")
_IMAGES = re.compile(r"(image|img|picture|photo)s?_?(\d+|(path|file|filename|name|url)s?)?|jpe?g|png|webp")
_FILE_NAMES = {"file_name", "file_names"}
_MEDIA = re.compile(r"(video|audio)s?(_(path|file|url)s?)?")
_VERDICTS = {"label", "kto_tag", "weight", "train"}
_FORMS = (Completion._fields, ALPACA)
_FORM_PARTS = {*NAMES, *Completion._fields, ALPACA[0], ALPACA[-1]}
_CONTAINERS = {"data", "dataset", "corpus", "records", "rows", "items", "entries", "results", "documents"}
_CONTAINERS |= {"docs", "texts", "examples", "samples", "train"}
_DESCRIPTIONS = {"description", "about", "info", "readme", "comment", "note", "notes"}
_BESIDE_A_PROMPT = _PROMPT_PARTS | _TASK_PARTS | _QUESTIONS | _VERDICTS | _FILE_NAMES
_BESIDE_A_REPLY = {*_ANSWERS, *THOUGHTS, "chosen"}
_THREADS = {"role", "parent_id"}
_WATCHED = _BESIDE_A_PROMPT | _BESIDE_A_REPLY | _CONTAINERS | _THREADS


class Judge:
    """Finds the doubts about each record of one file."""

    def __init__(
        self, fields: Fields, sample: list[Any], *, named: bool, prompts: bool, images: bool, within: str
    ) -> None:
        """`sample` is the file's first records. With `images`, the caller reads those."""
        self._within = within and f"{within}.*."
        objects = [record for record in sample if isinstance(record, dict)]
        self._fields, self._named, self._prompts, self._images = fields, named, prompts, images
        self._leaf = _leaf(fields[0]) if fields else ""
        self._alone = len(sample) == 1
        self._guessed = not (named or prompts) and len(fields) == 1 and self._leaf not in ("text", *NAMES)
        self._has_prompts = is_pair(fields) and any(nested.lift(r, fields).get(fields[0]) for r in objects)
        self._has_classes = len(fields) > 1 and _has_classes(objects, fields[-1])
        self._is_description = self._guessed and self._alone and self._leaf in _DESCRIPTIONS
        self._mistake = _mistake_in(fields)
        self._plain = {*fields}
        """Names that were seen to raise no doubt, whatever they hold."""

    def watches(self, name: str, *, text: bool = False) -> bool:
        """Whether a field of this name may raise a doubt. With `text`, the records hold plain text."""
        lower = name.lower()
        if not self._named and (lower in _FORM_PARTS or (self._guessed and is_named_as_text(name))):
            return True
        if text:
            return not self._named and lower in _THREADS
        is_media = bool(_IMAGES.fullmatch(lower) or _MEDIA.fullmatch(lower))
        return is_media or lower in _WATCHED or self._alone

    def of_fields(self, record: dict[str, Any]) -> list[Doubt]:
        """The doubt that the names of the fields raise, whatever they hold."""
        if not self._mistake:
            return []
        *_, first, second = fields = self._fields
        if self._mistake == "sides":
            chosen, rejected = (second, first) if _is_side(_WORSE, first) else (first, second)
            reason = f"{first!r} would be read as {'the chosen reply' if fields[2:] else 'the prompt'}"
            return [Doubt(reason, f"{pair_advice(record, chosen, rejected)} {OR_LENIENT}")]
        if _leaf(first) in THOUGHTS:
            meant = self._giving(whole_prompt(fields[0], record), f"{first}+{second}")
        else:
            meant = self._giving(whole_prompt(f"{fields[0]}+{first}", record), second)
        return [
            Doubt(
                f"three fields are a preference pair, so {first!r} would be chosen and {second!r} rejected",
                f"To train on {second!r}, {meant}. If they are a pair, name them 'chosen' and 'rejected'. "
                f"{OR_LENIENT}",
            )
        ]

    def _giving(self, *fields: str) -> str:
        return f"give {shlex.quote(self._within + ','.join(fields))} to --text-field {KEY}"

    def doubts(self, record: dict[str, Any], document: Document) -> list[Doubt]:
        if self._is_description:
            own = self._fields[0]
            fix = f"If it is the text, give {own} to --text-field {KEY}. If not, name the data's files alone."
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
        return [
            *self._of_lists(record),
            *self._of_prompt(record, others, document),
            *self._of_reply(others, document),
            *self._of_unread_reply(others, document),
        ]

    def _of_lists(self, record: dict[str, Any]) -> Iterator[Doubt]:
        """A list of texts may be a text's pieces, or else several answers."""
        joins_input = ALPACA[0] in self._leaf.split("+")
        values = []
        for name, value in record.items():
            if name in self._fields and isinstance(value, list) and is_chat(value):
                contents = (one.get("content") or one.get("value") for one in value if isinstance(one, dict))
                values += [("a message's content", content) for content in contents]
            elif name in self._fields or (joins_input and name.lower() == ALPACA[1]):
                values.append((repr(name), value))
        for what, value in values:
            # The reader of images leaves `<image>` for each among a message's parts.
            if (
                isinstance(value, list)
                and sum(isinstance(one, str) and one != "<image>" for one in value) > 1
            ):
                yield Doubt(
                    f"{what} is a list of texts, which would run together",
                    "Make it one text. If it is a better and a worse reply, store them as 'chosen' and "
                    f"'rejected'. {OR_LENIENT}",
                    skippable=True,
                )

    def _of_text(self, others: dict[str, Any], text: str) -> Iterator[Doubt]:
        own = self._fields[0]
        if not self._named and (form := _form_in(others)):
            yield Doubt(
                f"the record has both {own!r}, all of which would be trained, prompts included, and {form!r}",
                f"To train on the replies alone, give {form} to --text-field {KEY}. If all is meant, "
                f"give it {own}.",
            )
        if not self._named and others.keys() >= _THREADS and others["role"] in (*ROLES, "prompter"):
            yield Doubt(
                "the record is one message of a chat, and would be trained alone as plain text",
                f"Store each chat as a list of 'messages'. If plain text is meant, {self._giving(own)}.",
            )
        for name, value in others.items():
            if isinstance(value, str):
                if self._guessed and is_named_as_text(name) and value.strip():
                    yield Doubt(
                        f"{own!r} was taken for the text, but this record has {name!r} too",
                        f"Name one with --text-field {KEY}.",
                    )
            elif isinstance(value, list | dict) and (path := self._inner_records(name, value, text)):
                how = f"give '{path}' to --text-field {KEY}" if "*" in path else "save them as JSON Lines"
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
            if chat and not asked and isinstance(record.get(own), str) and is_absent(record[own], prompt):
                yield Doubt(
                    f"{own!r} is not read, since the two sides start with messages of their own",
                    "Make it the user's message in both.",
                )
            unprompted = not asked and not record.get(own)
            if unprompted or (self._leaf in _PROMPT_PARTS and not asked):
                yield from self._of_unprompted_pair(
                    record, others, prompt, lacks=unprompted and self._has_prompts
                )
        elif self._leaf in _PROMPT_PARTS:
            parts = parts | _QUESTIONS - {*NAMES}
        for name, value in others.items():
            if not value or (chat and name in ("system", "tools")):
                continue
            if names_images(name, value) and not self._images:
                flag = "--images" if name in ("image", "images") else f"--image-field {name}"
                how = (
                    "Remove them." if self._prompts or is_pair(self._fields) else f"Add {flag} to `prepare`."
                )
                yield Doubt(
                    f"the images are left out of the prompt ({name!r})", f"{how} {_passing_over(name)}"
                )
            elif _MEDIA.fullmatch(name.lower()) and _may_be_media(value):
                yield Doubt(f"the field {name!r} is not read, as no audio or video is", _passing_over(name))
            elif name.lower() in parts and is_absent(value, prompt):
                how = "move it into the prompt"
                if isinstance(value, str) and _holds_text(record.get(own), prompt):
                    joined = whole_prompt(own, record) if name.lower() in TEXT_PARTS else own
                    how = self._giving(f"{own}+{name}" if joined == own else joined, *self._fields[1:])
                yield Doubt(
                    f"the field {name!r} is not read",
                    f"If the model should see it, {how}. {_passing_over(name)}",
                )

    def _of_unprompted_pair(
        self, record: dict[str, Any], others: dict[str, Any], prompt: Any, *, lacks: bool
    ) -> Iterator[Doubt]:
        own = self._fields[0]
        for name, value in others.items():
            if name.lower() in (*_QUESTIONS, ALPACA[0]) and is_absent(value, prompt):
                whole = whole_prompt(name, record) if isinstance(prompt, str) else name
                how = f"{self._giving(whole, *self._fields[1:])}. {_passing_over(name)}"
                if lacks:  # Passing over it would leave the pair with no prompt.
                    how = f"name it {own!r}, as the file's other records do."
                yield Doubt(f"the field {name!r} is not read", f"If it is the prompt, {how}", skippable=lacks)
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

    def _of_unread_reply(self, others: dict[str, Any], document: Document) -> Iterator[Doubt]:
        if self._prompts or isinstance(document, Pair):
            return
        *before, last = self._fields
        messages = document.messages if isinstance(document, Chat) else None
        is_unanswered = bool(messages and not before and messages[-1]["role"] != "assistant")
        for name, value in others.items():
            if is_unanswered and name.lower() in (*_ANSWERS, "chosen") and not _is_blank(value):
                yield Doubt(
                    f"the chat ends with no reply, and the field {name!r} is not read",
                    f"To train on that reply alone, {self._giving(last, name)}. To train on all the replies, "
                    f"make it the last message. {_passing_over(name)}",
                )
            elif name.lower() in THOUGHTS and isinstance(value, str) and is_absent(value, document):
                is_text = isinstance(document, Completion) or len(self._fields) == len(ALPACA)
                how = self._giving(*before, f"{name}+{last}") if is_text else "move it into the reply"
                yield Doubt(
                    f"the field {name!r} is not read",
                    f"If the model should write it, {how}. {_passing_over(name)}",
                )


def names_images(name: str, value: Any) -> bool:
    """Whether a field holds images, or their paths or URLs."""
    if name.lower() in _FILE_NAMES:
        return any(re.search(r"(?i)\.(jpe?g|png|webp|gif|bmp)$", text) for text in strings(value))
    return name in ("image", "images") or (bool(_IMAGES.fullmatch(name.lower())) and _may_be_media(value))


def _may_be_media(value: Any) -> bool:
    return isinstance(value, str | bytes | list | dict) and not _is_blank(value)


def _leaf(field: str) -> str:
    return "+".join(path.rpartition(".")[2] for path in field.lower().split("+"))


def _is_side(kind: re.Pattern, field: str) -> bool:
    """Whether a word of its name is of this kind, as in `chosen_response`."""
    return any(kind.fullmatch(word) for word in re.findall("[a-z]+", _leaf(field)))


def _mistake_in(fields: Fields) -> Literal["sides", "parts"] | None:
    """Whether the names are a pair's `sides` in the wrong places, or a prompt's `parts` in a pair's."""
    if len(fields) < 2:
        return None
    first, second = fields[-2:]
    if not is_pair(fields):  # The likes of `bad,good` may be a text and its correction.
        words = {word for name in (first, second) for word in re.findall("[a-z]+", _leaf(name))}
        is_falling = _is_side(_BETTER, first) and _is_side(_WORSE, second)
        return "sides" if is_falling or words >= {"chosen", "rejected"} else None
    if _is_side(_WORSE, first) and _is_side(_BETTER, second):
        return "sides"
    if _is_side(_BETTER, first) or _is_side(_WORSE, second):
        return None
    is_part = _leaf(first) in _PROMPT_PARTS | _TASK_PARTS | _QUESTIONS | THOUGHTS
    return "parts" if is_part or _leaf(fields[0]) in SYSTEMS or _leaf(second) in _ANSWERS else None


def _holds_text(value: Any, prompt: Any) -> bool:
    """Whether `value` is text that `prompt` was made from, so that what is joined to it would be read."""
    return isinstance(value, str) and not is_chat(value) and not is_absent(value, prompt)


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


def is_absent(value: Any, prompt: Any) -> bool:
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
        not classes and bool(re.fullmatch(r"(0|-1)(\.0)?|bad|rejected|undesirable", spelled))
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
