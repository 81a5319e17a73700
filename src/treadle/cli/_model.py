"""The arguments of the verbs that take a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from treadle.research.inference.language_model import LanguageModel

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run's folder, its checkpoints/STEP, a Hugging Face folder, or hf:NAME."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as mesh.tensor=2 or precision=fp32."),
]


def load_model(
    model: str | list[str], overrides: list[str] | None, code: list[Path] | None, devices: int | None
) -> "LanguageModel":
    from treadle.errors import InputError
    from treadle.research.inference.loading import load

    for argument in overrides or []:
        if "=" not in argument:
            raise InputError(
                f"{argument!r} is not of the form key=value. Put quotes around text with spaces."
            )
    changes = dict(argument.split("=", 1) for argument in overrides or [])
    return load(model, changes, code=code or (), devices=devices)
