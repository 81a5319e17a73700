"""Writes the docs' tables of config keys from the dataclasses and their docstrings. Run `make docs`.

A table follows a line such as `<!-- make docs: optim schedule -->`, which names its sections. The one that
names none gets every key that is in no other table. A section that a `name` chooses goes by that name.
"""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path

from treadle import keys
from treadle.research.config.run import Config
from treadle.research.config.sections import name_of

TABLE = re.compile(r"^(<!-- make docs:?([\w ]*) -->\n)(?:\n(?:\|.*\n)+)?", re.MULTILINE)
HEAD = "| Key | Default | On a resume | Meaning |\n|---|---|---|---|\n"


def docstrings(cls: type) -> dict[str, str]:
    """The string under each field of a dataclass and of its bases, as one line."""
    meanings = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for field, text in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            match field, text:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(words))):
                    meanings[name] = " ".join(words.split())
    return meanings


def rows(cls: type, prefix: str = "", all_free: bool = False) -> Iterator[tuple[str, str]]:
    """Each key under a dataclass, and its line of a table."""
    meanings = docstrings(cls)
    for field in dataclasses.fields(cls):
        key, members = prefix + field.name, keys.members(keys.field_types(cls)[field.name])
        free = all_free or field.name in keys.marked(cls, keys.FREE)
        if not dataclasses.is_dataclass(field.default):
            if field.name not in meanings:
                raise SystemExit(f"{key} has no docstring. Put one under its field in {cls.__name__}.")
            literals = (
                typing.get_args(kind) for kind, _ in members if typing.get_origin(kind) is typing.Literal
            )
            choices = ", ".join(f"`{choice}`" for choice in itertools.chain(*literals))
            meaning = meanings[field.name].replace("|", r"\|")
            if choices:
                meaning = f"{choices}. {meaning}"
            changes = "free" if free or any(keys.FREE in marks for _, marks in members) else ""
            yield key, f"| `{key}` | {default(field)} | {changes} | {meaning} |\n"
        for kind, _ in members:
            named = typing.get_origin(kind) is dict
            section = typing.get_args(kind)[1] if named else kind
            if dataclasses.is_dataclass(section):
                inner = rows(section, f"{key}.NAME." if named else f"{key}.", free)
                yield from ((name_of(section) or inner_key, line) for inner_key, line in inner)


def default(field: dataclasses.Field[object]) -> str:
    if field.default in (None, (), dataclasses.MISSING):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def current_pages() -> dict[Path, str]:
    """Each page, with its tables as they should be."""
    pages = {page: page.read_text("utf-8") for page in sorted(Path(__file__).parent.glob("*/*.md"))}
    placed = {name for text in pages.values() for _, names in TABLE.findall(text) for name in names.split()}
    lines = [(key.split(".")[0], line) for key, line in rows(Config)]

    def table(match: re.Match[str]) -> str:
        sections = match[2].split() or {section for section, _ in lines} - placed
        return f"{match[1]}\n{HEAD}" + "".join(line for section, line in lines if section in sections)

    return {page: TABLE.sub(table, text) for page, text in pages.items()}


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text, "utf-8")
