"""The `treadle` command. Each public module here is a verb, and its `command` is a function or a Typer.

A verb imports JAX and other heavy libraries inside `command`, so that help and config errors are quick.
"""

import errno
import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.errors import InputError, Interrupted, Preempted, TreadleError, out_of_memory
from treadle.parallel.cluster import failure, group
from treadle.storage import is_url


def application() -> typer.Typer:
    """The command, with a verb for each public module of this package."""
    app = typer.Typer(
        help="Train language models in JAX, from raw text to a checkpoint.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            verb = importlib.import_module(f"{__name__}.{module.name}")
            if isinstance(verb.command, typer.Typer):
                for inner in verb.command.registered_commands:
                    assert inner.callback
                    inner.short_help, inner.callback = (
                        _summary(inner.callback),
                        _interruptible(inner.callback),
                    )
                app.add_typer(verb.command, name=module.name)
            else:
                app.command(module.name, short_help=_summary(verb.command))(_interruptible(verb.command))
    return app


def _summary(command: Callable[..., None]) -> str:
    """The list of verbs would cut this line short. Under `python -OO` there are no docstrings."""
    return (command.__doc__ or "").partition("\n")[0]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("treadle", version("treadle"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Typer takes the options that come before a verb from this signature."""


def _interruptible(command: Callable[..., None]) -> Callable[..., None]:
    """Explains an interrupt, or a lack of memory or of room on a disk.

    Typer exits with 130 on any KeyboardInterrupt, even after a save or with other ranks waiting.
    """

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            _refuse_urls(options)
            command(**options)
        except Interrupted as error:
            raise Preempted(str(error)) from None
        except KeyboardInterrupt:
            if group.size() > 1:
                raise TreadleError("Interrupted. Nothing more was saved.") from None
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise TreadleError(
                    f"Cannot write {error.filename or 'a file'}: {error.strerror}. Make room, and repeat the "
                    "command."
                ) from None
            if isinstance(error, TreadleError) or not (said := out_of_memory(error)):
                raise
            raise TreadleError(
                f"Out of memory ({said})\nUse a shorter sequence or a smaller batch, or split the model over "
                "more devices with mesh.fsdp or mesh.tensor."
            ) from None

    return run


def _refuse_urls(options: dict[str, Any]) -> None:
    """An option that takes a URL is text. As a Path, it would name a local folder called `s3:`."""
    for name, given in options.items():
        for path in given if isinstance(given, list) else [given]:
            if isinstance(path, Path) and is_url(path):
                raise InputError(f"--{name.replace('_', '-')} takes a local path here, not a URL. Give one.")


def main() -> None:
    try:
        failure.speak_from_rank_0()
        application()(prog_name="treadle")
    except TreadleError as error:
        failure.leave(error)
