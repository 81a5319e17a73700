"""`treadle prepare`."""

import contextlib
import sys
from typing import Annotated

import typer

from treadle.cli._shared import Json, lasting, print_json
from treadle.errors import InputError
from treadle.storage import locate
from treadle.terminal import say

IgnoreField = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A field to pass over, whatever its name says. Repeat it for more."),
]
Strict = Annotated[
    bool, typer.Option(help="Refuse data that may not be read as it was meant, or take it as it stands.")
]


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders or globs, or their URLs.")
    ],
    out: Annotated[str, typer.Option(help="The dataset's folder or URL.")],
    tokenizer: Annotated[
        str, typer.Option(help="`byte`, a tokenizer.json, its folder, or a Hugging Face name.")
    ] = "byte",
    text_field: Annotated[
        str | None,
        typer.Option(
            help="The field with the text or chat, PROMPT,COMPLETION, or PROMPT,CHOSEN,REJECTED. A + joins "
            "fields, as in question+context,answer."
        ),
    ] = None,
    images: Annotated[
        bool,
        typer.Option(
            "--images", help="Keep each record's images too. A tar's are kept unless --text-field is given."
        ),
    ] = False,
    image_field: Annotated[
        str | None, typer.Option(help="The field that holds or names the images. It implies --images.")
    ] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip and count broken records.")] = False,
    ignore_field: IgnoreField = None,
    strict: Strict = True,
    special_tokens: Annotated[
        bool, typer.Option("--special-tokens", help="Read text that spells a special token as that token.")
    ] = False,
    chat_template: Annotated[
        str | None, typer.Option(help="The name of one of the tokenizer's chat templates, or a Jinja file.")
    ] = None,
    chat_variable: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For the chat template. Repeat it for more."),
    ] = None,
    dedup: Annotated[bool, typer.Option("--dedup", help="Keep only the first of equal documents.")] = False,
    filter: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION", help="It gets each text, and returns True, False or new text."
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE", help="Drop documents that overlap this evaluation set. Repeat for more."
        ),
    ] = None,
    exclude_words: Annotated[
        int, typer.Option(min=1, max=200, help="Words in a row that make an overlap.")
    ] = 13,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one a core.")] = None,
    json: Json = False,
) -> None:
    """Tokenize raw text into a dataset.

    It reads text, JSON Lines, JSON, CSV, TSV, Parquet, Arrow and WebDataset tars, plain or compressed.
    Repeat the command to go on after a stop, or start it on many hosts to share the work.
    """
    with lasting():
        from treadle.data.chat.options import configure, from_flags
        from treadle.data.prepare.account import account, totals, warn_of_losses, warn_of_splits
        from treadle.data.prepare.build import prepare
        from treadle.data.prepare.curation import Curation, Filter
        from treadle.data.prepare.exclusion import describe_phrases
        from treadle.data.read.readers import suffix_of
        from treadle.data.read.sources import find_sources
        from treadle.data.read.webdataset import has_images
        from treadle.data.rules import Rules
        from treadle.data.tokenizer import load_tokenizer
        from treadle.parallel.cluster.environment import detect

    job, folder = detect(), locate(out)
    files, loaded = find_sources(sources, ignore=folder), load_tokenizer(tokenizer)
    loaded = configure(loaded, from_flags(chat_template, chat_variable), special_tokens)
    warn_of_splits(files, strict=strict)
    with contextlib.redirect_stdout(sys.stderr):  # What a filter prints must not spoil --json.
        excluded = find_sources(exclude, ignore=folder) if exclude else None
        curation = Curation(Filter.named(filter) if filter else None, excluded, exclude_words, dedup)
        options: dict = {"text_field": text_field, "skip_bad": skip_bad, "curation": curation}
        options["rules"] = Rules(strict, tuple(ignore_field or ()))
        tar = next(
            (f.path for f in files.files if suffix_of(f.path) in (".tar", ".tgz") and not f.left_out), None
        )
        if images or image_field or (tar and not text_field and has_images(tar)):
            from treadle.data.images.records import survey

            options["images"] = survey(files, text_field, image_field)
            if not options["images"] and (images or image_field):
                raise InputError(
                    f"{files.name} starts with no images. Name the field that holds them with --image-field, "
                    "or leave out the flags for images to read the text alone."
                )
        manifest = prepare(files, folder, loaded, workers=workers, place=job, **options)
    if job.rank == 0:
        warn_of_losses(manifest, loaded)
        phrases = describe_phrases(manifest.get("curation", {}).get("exclude") or {})
        say(f"{account(manifest)}{phrases}\nThe dataset is in {folder}.")
        if json:
            print_json({"path": str(folder), **totals(manifest)})
