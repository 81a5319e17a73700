"""`treadle status`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, lasting, print_json
from treadle.errors import InputError


def command(
    folder: Annotated[str, typer.Argument(metavar="SWEEP|RUN", help="The --out of a sweep or of a run.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep it up to date until the end.")] = False,
    as_json: Json = False,
) -> None:
    """Show a sweep's or a run's progress, cost and time left."""
    if follow and as_json:
        raise InputError("--json prints one object, so it cannot --follow. Leave one out.")
    with lasting():
        from treadle.experiments.ablation.status import status

    now = status(folder)
    if follow:
        now.follow()
    elif as_json:
        print_json(now.to_dict())
    else:
        print(now)
