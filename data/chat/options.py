"""The choice of a chat template and its variables.

A tokenizer carries the choice in its settings. So a dataset or run stores it, and sampling and export use it.
"""

import copy
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from treadle.data.chat.forms import CONTINUE
from treadle.errors import InputError, suggest
from treadle.storage import locate
from treadle.terminal import warn

if TYPE_CHECKING:
    from treadle.data.store.dataset import Dataset
    from treadle.data.tokenizer import Tokenizer

VARIABLES = "chat_template_kwargs"  # Among a tokenizer's settings.
_RESERVED = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatConfig:
    """How chats are written as text."""

    template: str | None = None
    """The name of one of the tokenizer's templates, or a Jinja file. None chooses as transformers does."""
    variables: dict[str, bool | int | float | str | list[Any] | dict[str, Any] | None] = field(
        default_factory=dict
    )
    """For the template, such as `enable_thinking`."""


def from_flags(template: str | None, variables: list[str] | None) -> ChatConfig | None:
    """`variables` are NAME=VALUE, where a value is JSON or else text."""
    values = {}
    for name, equals, text in (one.partition("=") for one in variables or []):
        if not equals:
            raise InputError(f"--chat-variable {name} has no value. Write it as in enable_thinking=false.")
        try:
            values[name] = json.loads(text)
        except ValueError:
            values[name] = text
    return ChatConfig(template, values) if template or values else None


def to_flags(chat: ChatConfig | None) -> list[str]:
    """The arguments of `prepare` that `from_flags` reads back."""
    flags = ["--chat-template", chat.template] if chat and chat.template else []
    for name, value in chat.variables.items() if chat else ():
        flags += ["--chat-variable", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    return flags


def configure(
    tokenizer: "Tokenizer",
    chat: ChatConfig | None,
    special: bool,
    datasets: Iterable["Dataset"] = (),
    *,
    strict: bool = True,
) -> "Tokenizer":
    """`tokenizer` with these options. It takes the template of the chats among prepared `datasets`."""
    chats = [dataset for dataset in datasets if dataset.manifest.get("chats")]
    changes = _format(chats[0].tokenizer) if chats else {}
    if not (changes or chat or special or tokenizer.reads_special):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.settings, tokenizer.reads_special = tokenizer.settings | changes, special
    if chat and chat.template:
        tokenizer.settings["chat_template"] = _chosen(tokenizer, chat.template)
    if chat and chat.variables:
        tokenizer.settings[VARIABLES] = tokenizer.settings.get(VARIABLES, {}) | _checked(
            tokenizer, chat.variables
        )
    for dataset in chats:
        if _format(dataset.tokenizer) == _format(tokenizer):
            continue
        problem = (
            f"The chats of {dataset.name} were prepared with another template or other variables than "
            "this run has, and would prompt its model with."
        )
        if strict:
            raise InputError(
                f"{problem} Prepare them again with this run's, or set data.strict=false to train on them "
                "as they are."
            )
        warn(f"{problem} They are trained as they were prepared.")
    return tokenizer


def decisive(tokenizer: "Tokenizer") -> list[Any]:
    """What decides a dataset's tokens beyond the tokenizer's identity and default template, if anything."""
    named = {name: source for name, source in tokenizer.chat_templates.items() if name != "default"}
    options = [named, tokenizer.settings.get(VARIABLES), tokenizer.reads_special]
    return options if any(options) else []


def template_source(tokenizer: "Tokenizer", *, tools: bool) -> str | None:
    """As transformers chooses: `tool_use` for a chat with tools, and otherwise `default`."""
    templates = tokenizer.chat_templates
    name = "tool_use" if tools and "tool_use" in templates else "default"
    if templates and name not in templates:
        raise InputError(
            f"The tokenizer has no default chat template. Name one of {', '.join(templates)} with "
            "--chat-template (data.chat.template in a config)."
        )
    return templates.get(name)


def _format(tokenizer: "Tokenizer") -> dict[str, Any]:
    return {
        key: tokenizer.settings[key] for key in ("chat_template", VARIABLES) if tokenizer.settings.get(key)
    }


def _chosen(tokenizer: "Tokenizer", name: str) -> Any:
    templates = tokenizer.chat_templates
    if name in templates:  # It keeps its name too, so that the same option fits the run's own copy.
        return [
            {"name": candidate, "template": templates[name]} for candidate in dict.fromkeys(["default", name])
        ]
    try:
        source = locate(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        names = f" or one of the tokenizer's: {', '.join(templates)}" if templates else ""
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(
            f"Cannot read the chat template {name}: {reason}. Give a Jinja file{names}."
        ) from None
    if not source.strip():
        raise InputError(f"The chat template {name} is empty. Give a Jinja file.")
    return source


def _checked(tokenizer: "Tokenizer", variables: dict[str, Any]) -> dict[str, Any]:
    from treadle.data.chat.template import compiled

    known = {name for source in tokenizer.chat_templates.values() for name in compiled(source).variables}
    known = known - {*_RESERVED} | {CONTINUE}
    for name in sorted(variables.keys() - known):
        advice = suggest(name, sorted(known))
        raise InputError(f"The chat template has no variable {name} that can be set. {advice}")
    # Python's spellings would be text, and any text is true.
    truth = {"True": True, "False": False}
    return {name: truth.get(one, one) if isinstance(one, str) else one for name, one in variables.items()}
