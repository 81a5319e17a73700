"""Renders a chat template as transformers does, and learns which stretch it writes for each reply."""

import functools
import itertools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from treadle.data.chat.forms import Message
from treadle.errors import InputError

# A mark is written where a stretch starts or stops. No valid text holds a lone surrogate.
_MARK = re.compile("\ud800([0-9]+)\ud800")


@dataclass
class Stretch:
    start: int = -1
    stop: int = -1
    message: int | None = None
    """The reply that it was written for, unless the template made messages of its own."""
    by_number: bool = False
    """Its loop counts, so it may be any message's."""
    reads: set[int] = field(default_factory=set)
    """The messages whose content the template read meanwhile."""
    inner: list["Stretch"] = field(default_factory=list)
    """The rounds of the loops directly inside it."""


class Trace:
    """The hooks of `Template` call `round`, `close` and `tag`, and write the marks that they return."""

    def __init__(self) -> None:
        self.turns: list[Stretch] = []
        """Each round of a loop that is at a reply."""
        self.tags: list[Stretch] = []
        self._open: list[tuple[int, Stretch]] = []
        self._marks: list[tuple[Stretch, str]] = []

    def watch(self, messages: list[Message]) -> list[Message]:
        return [_Watched(message, number, self) for number, message in enumerate(messages)]

    def round(self, item: Any, loop: int, captured: bool) -> str:
        """A `captured` loop writes to a string that the template may go on to test or trim."""
        closed = self.close(loop)
        if self._open:
            if captured or len(self._open) > 1:
                return closed
            self._open[0][1].inner.append(stretch := Stretch())
        elif isinstance(item, Mapping) and item.get("role") == "assistant":
            self.turns.append(stretch := Stretch(message=getattr(item, "_number", None)))
        elif isinstance(item, int) and not captured:
            self.turns.append(stretch := Stretch(by_number=True))
        else:
            return closed
        self._open.append((loop, stretch))
        return closed + self._mark(stretch, "start")

    def close(self, loop: int) -> str:
        return self._mark(self._open.pop()[1], "stop") if self._open and self._open[-1][0] == loop else ""

    def tag(self, opens: bool) -> str:
        if opens:
            self.tags.append(Stretch(message=self._open[0][1].message if self._open else None))
        return self._mark(self.tags[-1], "start" if opens else "stop")

    def read(self, message: int) -> None:
        for _, stretch in self._open:
            stretch.reads.add(message)

    def place(self, marked: str) -> str:
        """Gives each stretch its place in the text, and returns that text without the marks."""
        parts, position = _MARK.split(marked), 0
        for text, mark in zip(parts[::2], parts[1::2], strict=False):
            position += len(text)
            setattr(*self._marks[int(mark)], position)
        return "".join(parts[::2])

    def _mark(self, stretch: Stretch, edge: str) -> str:
        self._marks.append((stretch, edge))
        return f"\ud800{len(self._marks) - 1}\ud800"


class _Watched(dict[str, Any]):
    """The sandbox hides attributes that start with an underscore."""

    def __init__(self, message: Message, number: int, trace: Trace) -> None:
        super().__init__(message)
        self._number, self._trace = number, trace

    def __getitem__(self, key: str) -> Any:
        if key == "content":
            self._trace.read(self._number)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


PLAIN = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""For a tokenizer that has no chat template."""
IMAGE = "\ufdd0"
"""Stands in a message's text for an image. Unicode keeps it for such use, and never assigns it."""
_TRACE = "treadle trace"  # No template can spell this name.
_CAPTURES = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)


class Refused(ValueError):
    """The template raised an error."""


class Template:
    """Get one from `compiled`."""

    variables: set[str]
    """The names that it reads."""
    tagged: bool
    """Whether it has `generation` tags."""
    literals: set[str]
    """The strings that it may look for in a message, such as `</think>`."""

    def __init__(self, source: str) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _tojson
        # The date is fixed, so that the same records give the same tokens on any day.
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime(2025, 1, 1).strftime)
        environment.filters[_TRACE] = _report
        try:
            tree = environment.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self.tagged = any(one.name == _TRACE for one in tree.find_all(nodes.Filter))
            self.literals = {
                constant.value
                for use in tree.find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Assign))
                for constant in use.find_all(nodes.Const)
                if isinstance(constant.value, str) and constant.value.strip()
            }
            _hook_loops(tree, itertools.count(), captured=False)
            tree.set_environment(environment)
            self._template = environment.from_string(tree)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template does not compile: {error}. Fix it.") from None

    def render(self, messages: list[Message], variables: dict[str, Any], trace: Trace | None = None) -> str:
        image = any(IMAGE in one["content"] for one in messages) and self._image
        if image or self._wants_parts:
            messages = [_in_parts(one, images=bool(image)) for one in messages]
        if trace:
            messages = trace.watch(messages)
        text = self._render(variables | {"messages": messages, _TRACE: trace})
        return text.replace(image, IMAGE) if image else text

    def _render(self, context: dict[str, Any]) -> str:
        try:
            return self._template.render(context)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise Refused(f"the chat template refuses the messages ({error})") from error

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Whether it writes text only from a list of parts, as some for images do."""

        def writes(messages: list[Message]) -> bool:
            try:
                return "Probe" in self._render({"messages": messages, "bos_token": "", "eos_token": ""})
            except Refused:
                return False

        chat = [{"role": role, "content": "Probe"} for role in ("user", "assistant")]
        return not writes(chat) and writes(list(map(_in_parts, chat)))

    @functools.cached_property
    def _image(self) -> str:
        """What it writes for a message's part that is an image, if it knows such parts."""
        asked = [_in_parts({"role": "user", "content": IMAGE * n + "Probe"}, images=True) for n in (1, 2)]
        try:
            one, two = (
                self._render({"messages": [message], "bos_token": "", "eos_token": ""}) for message in asked
            )
        except Refused:
            return ""
        start = len(os.path.commonprefix([one, two]))  # noqa: RUF071
        more = two[start : start + len(two) - len(one)].strip()
        return more if two.count(more) == 2 and "type" not in more else ""  # Or it prints the list itself.


@functools.lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    return Template(source)


def _in_parts(message: Message, *, images: bool = False) -> Message:
    text = message["content"]
    texts = filter(None, re.split(f"({IMAGE})", text)) if images and text else [text]
    parts = [{"type": "image"} if images and x == IMAGE else {"type": "text", "text": x} for x in texts]
    return message | {"content": parts}


def _refuse(reason: str) -> None:
    raise jinja2.TemplateError(reason)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@jinja2.pass_context
def _report(context: Any, item: Any, event: str, *arguments: Any) -> str:
    trace = context.parent.get(_TRACE)
    return getattr(trace, event)(item, *arguments) if trace else ""


def _hook(event: str, item: nodes.Expr, *arguments: Any) -> nodes.Node:
    """Writes what the trace's method `event` returns. A filter is far quicker than a sandboxed call."""
    constants = [nodes.Const(value) for value in (event, *arguments)]
    return nodes.Output([nodes.Filter(item, _TRACE, constants, [], None, None)]).set_lineno(1)


def _hook_loops(node: nodes.Node, numbers: Any, *, captured: bool) -> None:
    """Has each loop that writes report its rounds and its end."""
    captured = captured or isinstance(node, _CAPTURES)
    for child in node.iter_child_nodes():
        _hook_loops(child, numbers, captured=captured)
    for branch in ("body", "else_"):
        for place, loop in reversed(list(enumerate(getattr(node, branch, ())))):
            if (
                isinstance(loop, nodes.For)
                and isinstance(loop.target, nodes.Name)
                and loop.find(nodes.Output)
            ):
                number = next(numbers)
                loop.body.insert(0, _hook("round", nodes.Name(loop.target.name, "load"), number, captured))
                getattr(node, branch).insert(place + 1, _hook("close", nodes.Const(number)))


class _Generation(jinja2.ext.Extension):
    """transformers' tags around what the model writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
        return [_hook("tag", nodes.Const(True)), body, _hook("tag", nodes.Const(False))]
