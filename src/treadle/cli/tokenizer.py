"""`treadle tokenizer`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json
from treadle.cli.prepare import IgnoreField, Strict
from treadle.storage import locate
from treadle.terminal import plural, say


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders or globs, or their URLs.")
    ],
    vocab_size: Annotated[int, typer.Option(help="Tokens in all, with the 256 bytes and the special ones.")],
    out: Annotated[str, typer.Option(help="The tokenizer's folder or URL, new or empty.")],
    special: Annotated[
        list[str] | None, typer.Option(help="A special token beside <|endoftext|>. Repeat it for more.")
    ] = None,
    text_field: Annotated[
        str | None, typer.Option(help="The field with the text or the chat messages, or PROMPT,COMPLETION.")
    ] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip and count broken records.")] = False,
    ignore_field: IgnoreField = None,
    strict: Strict = True,
    json: Json = False,
) -> None:
    """Train a byte-level BPE tokenizer.

    It reads what `prepare` reads, and writes a folder that Treadle and transformers load.
    """
    from treadle.data.read.sources import find_sources
    from treadle.data.rules import Rules
    from treadle.data.vocabulary import train_tokenizer

    folder = locate(out)
    files = find_sources(sources, ignore=folder)
    rules = Rules(strict, tuple(ignore_field or ()))
    made = train_tokenizer(
        files,
        folder,
        vocab_size,
        special=special or (),
        text_field=text_field,
        skip_bad=skip_bad,
        rules=rules,
    )
    say(
        f"Trained {plural(made['vocab_size'], 'token')} on {plural(made['characters'], 'character')}.\n"
        f"The tokenizer is in {folder}."
    )
    if json:
        print_json({"path": str(folder), **made})
