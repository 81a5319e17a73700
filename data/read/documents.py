"""The one reader of records: as text, completions, chats, preference pairs, or prompts alone."""

import re
from typing import Any

from treadle.data.chat.forms import (
    ALPACA,
    BESIDE,
    CONTINUE,
    NAMES,
    REASONING,
    Chat,
    Message,
    is_chat,
    parsed,
    with_input,
)
from treadle.data.chat.pairs import PAIR, Pair, as_completion, is_pair
from treadle.data.read.doubts import Judge, is_absent, names_images
from treadle.data.read.fields import SYSTEMS, Document, Fields, document, joined_text
from treadle.data.read.nested import MISSING, dig, lift, top_name
from treadle.data.rules import OR_LENIENT, Doubt, Rules

UNREAD_IMAGES = (
    "Any images are left out. `treadle prepare --images` reads them, as does a model with an encoder"
)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(?:role|from|content|value)\1\s*:""")


class DocumentReader:
    """Makes each record of one file a document, and judges it."""

    as_chats = False
    """Whether a prompt that is text becomes the user's message."""

    def __init__(
        self,
        fields: Fields,
        sample: list[Any],
        rules: Rules,
        *,
        named: bool,
        columnar: bool,
        prompts: bool = False,
        images: bool = False,
        within: str = "",
    ) -> None:
        """`sample` is the file's first records, and `named` says that the user chose `fields`.

        With `prompts`, a record is a prompt for the model to complete. With `images`, the caller reads those.
        `within` is the path of the list that holds the records, if one does.
        """
        self.fields, self._rules, self._columnar, self._prompts = fields, rules, columnar, prompts
        self._judge = Judge(fields, sample, named=named, prompts=prompts, images=images, within=within)
        self._joined = {
            name: name.split("+") for name in fields if "+" in name and not _is_a_field(name, sample)
        }
        parts = [self._joined.get(name, [name]) for name in fields]
        self._paths = tuple(path for paths in parts for path in paths)
        self._inner = any("." in path or path.isdecimal() for path in self._paths)
        self._parent, _, leaf = (self._paths[0] if fields else "").rpartition(".")
        firsts = [dig(record, name) for record in sample for name in fields[:1]]
        self._text = len(fields) < 2 and not (prompts or leaf.lower() in NAMES or any(map(is_chat, firsts)))
        self._is_pair = is_pair(fields)
        # `document` itself joins the input of a fine-tuning record whose fields are not inner ones.
        is_inner_completion = bool(self._parent) and len(fields) == 2
        takes_input = rules.strict and (prompts or self._is_pair or is_inner_completion)
        if fields and fields[0] in self._joined and not self._text:
            takes_input = True
        is_input_named = any(path.rpartition(".")[2].lower() == ALPACA[1] for path in self._paths)
        is_instructed = bool(fields) and any(p.rpartition(".")[2].lower() == ALPACA[0] for p in parts[0])
        self._joins_input = takes_input and is_instructed and not is_input_named
        self._may_spell_chats = rules.strict and bool(fields) and leaf.lower() not in ("text", *NAMES)
        self._usual_names: set[str] = set()
        """Names that were seen to need no change."""
        self.doubt: str | None = None
        """The first one that the rules let pass."""
        cells = (cell for record in sample if isinstance(record, dict) for cell in record.items())
        unread = any(names_images(name, value) and not rules.ignores(name) for name, value in cells)
        self.note = UNREAD_IMAGES if unread and self._text and not (named or images) else None

    def needs(self, column: str) -> bool:
        """Whether a column that `fields` do not name has a bearing on the documents."""
        if self._joined and any(top_name(path.strip().lower(), [column.lower()]) for path in self._paths):
            return True
        if self._rules.ignores(column):
            return False
        if column.lower() == PAIR[2] and len(self.fields) == 2:
            return True  # With the chosen side, it may hold the prompt.
        if column.lower() in BESIDE:
            return column in BESIDE or self._rules.strict
        return self._judge.watches(column, text=self._text)

    def read(self, record: Any) -> Document:
        """Raises ValueError with a reason for a person. It is a Doubt if the record is not plainly broken."""
        if self._inner:
            record = self._lifted(record)
        if not isinstance(record, dict):
            return document(record, self.fields)
        if not self._usual_names.issuperset(record):
            record = self._renamed(record)
        if self._joined:
            record = record | {name: joined_text(record, parts) for name, parts in self._joined.items()}
        self._settle(self._judge.of_fields(record))
        if self._may_spell_chats:
            record = self._with_chats(record)
        if self._joins_input and isinstance(instruction := record.get(self.fields[0]), str):
            record = record | {self.fields[0]: with_input(instruction, record)}
        if self._rules.strict and len(self.fields) == 2:
            record = as_completion(record, self.fields)
        if self._prompts:
            read = self._prompt(record)
        else:
            read = document(record, self.fields, columnar=self._columnar)
        if self._rules.strict and isinstance(read, Chat | Pair):
            read = _with_other_names(read, record)
        self._settle(self._judge.doubts(record, read))
        if self._rules.strict and isinstance(read, Chat) and not self._prompts:
            return _without_empty_replies(read)
        return read

    def _settle(self, doubts: list[Doubt]) -> None:
        for doubt in doubts:
            if self._rules.strict:
                raise doubt
            self.doubt = self.doubt or f"Taken as it stands, though {doubt}"

    def _lifted(self, record: Any) -> Any:
        """The record with its inner fields as its own, and with those that lie beside them."""
        parent = dig(record, self._parent) if self._parent and self._rules.strict else None
        record = lift(record, self._paths)
        if not (isinstance(parent, dict) and isinstance(record, dict)):
            return record
        leaves = {name.removeprefix(f"{self._parent}.") for name in self._paths}
        beside = {name: value for name, value in parent.items() if name not in leaves}
        return record | {name: value for name, value in beside.items() if record.get(name) is None}

    def _renamed(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record without its ignored fields, and with the likes of `System` in lower case."""
        renamed = {}
        for name, value in record.items():
            is_own, lower = name in self._paths, name.lower()
            if not is_own and self._rules.ignores(name):
                continue
            if not is_own and self._rules.strict and lower in BESIDE and name != lower:
                renamed[name if lower in record else lower] = value
                continue
            renamed[name] = value
            if len(self._usual_names) < 10_000:  # The names may be data.
                self._usual_names.add(name)
        return renamed

    def _with_chats(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with a prompt that is the JSON of messages, as a table's cell holds them, parsed."""
        names = self.fields if self._is_pair or is_chat(record.get(self.fields[0])) else ()
        for name in names:
            value = record.get(name)
            if not isinstance(value, str):
                continue
            match = _MESSAGES.match(value)
            if not match or not re.search(r"""["'](role|from)["']\s*:""", value):
                continue
            if match[1] == "'":
                raise Doubt(
                    f"{name!r} holds messages as Python prints them, which would be read as text",
                    f"Store them as JSON, as json.dumps writes it. {OR_LENIENT}",
                )
            if len(self.fields) < len(ALPACA):  # A pair's are parsed as it is read.
                record = record | {name: parsed(value, name)}
        return record

    def _prompt(self, record: dict[str, Any]) -> Document:
        [field] = self.fields
        if record.get("image") or record.get("images"):
            raise ValueError("the record has an image, and prompts are text only")
        name = field if field in record else next((n for n in record if n.lower() == field.lower()), None)
        if name is None:
            listed = ", ".join(other[:40] for other in list(record)[:30]) or "none"
            raise ValueError(
                f"the record has no field {field!r} (it has {listed}; data.text_field names another)"
            )
        value = record[name]
        if isinstance(value, str) and is_chat(value) and '"role"' in value:
            record, name = record | {NAMES[0]: value}, NAMES[0]  # A table holds a chat as its JSON.
        prompt = document(record, (name,), columnar=self._columnar)
        if not (prompt.messages if isinstance(prompt, Chat) else prompt):
            raise ValueError(f"{field!r} is empty")
        if self.as_chats and isinstance(prompt, str):
            asked = record | {name: [{"role": "user", "content": prompt}]}
            prompt = document(asked, (name,), columnar=self._columnar)
        if isinstance(prompt, Chat) and record.get(CONTINUE) not in (None, ""):
            return prompt._replace(variables={CONTINUE: record[CONTINUE]} | (prompt.variables or {}))
        return prompt


def _is_a_field(name: str, sample: list[Any]) -> bool:
    return any(dig(record, name) is not MISSING for record in sample if isinstance(record, dict))


def _with_other_names(record_read: Chat | Pair, record: dict[str, Any]) -> Chat | Pair:
    """With the likes of `system_prompt` as its system message, and OpenAssistant's `prompter` as the user."""
    prompt = record_read.messages if isinstance(record_read, Chat) else record_read.prompt
    if not prompt or isinstance(prompt, str):
        return record_read
    system: list[Message] = []
    if prompt[0]["role"] not in ("system", "developer"):
        texts = (value for name, value in record.items() if name.lower() in SYSTEMS[1:])
        unread = [text for text in texts if isinstance(text, str) and is_absent(text, prompt)]
        system = [{"role": "system", "content": text} for text in unread[:1]]
    if isinstance(record_read, Pair):
        chosen, rejected = _with_users(record_read.chosen), _with_users(record_read.rejected)
        return record_read._replace(prompt=system + _with_users(prompt), chosen=chosen, rejected=rejected)
    first_reply = record_read.first_reply and record_read.first_reply + len(system)
    return record_read._replace(messages=system + _with_users(prompt), first_reply=first_reply)


def _with_users(messages: list[Message]) -> list[Message]:
    return [one | {"role": "user"} if one["role"].lower() == "prompter" else one for one in messages]


def _without_empty_replies(chat: Chat) -> Chat:
    """An empty reply would teach the model to say nothing. A chat that has no other is empty itself."""
    replies = [
        number
        for number, one in enumerate(chat.messages)
        if number >= chat.first_reply and one["role"] == "assistant" and one.get("weight", 1)
    ]
    empty = {number for number in replies if _is_empty(chat.messages[number])}
    if not empty:
        return chat
    if len(empty) == len(replies):
        return Chat([])
    messages = [one | {"weight": 0} if number in empty else one for number, one in enumerate(chat.messages)]
    return chat._replace(messages=messages)


def _is_empty(reply: Message) -> bool:
    """One with a `weight` of 1 is meant as it is."""
    has_more = any(reply.get(key) for key in (*REASONING, "tool_calls", "weight"))
    return not (reply["content"].strip() or has_more)
