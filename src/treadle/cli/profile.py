"""`treadle profile`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json
from treadle.storage import locate, write_whole
from treadle.terminal import results, say


def command(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run that was trained with profile=FIRST,LAST.")
    ],
    plot: Annotated[
        str | None, typer.Option(metavar="PNG", help="Where to draw the time line, if not in RUN/profile.")
    ] = None,
    json: Json = False,
) -> None:
    """Show where the time of a run's traced steps went, by part of the model, beside the plan."""
    from treadle.parallel import compat  # noqa: F401 (It loads JAX without its plugin's log lines.)
    from treadle.experiments.plan.profile import profile  # isort: skip

    traced = profile(run)
    if json:
        print_json(traced.to_dict())
    else:
        traced.show(results)
    picture = locate(plot) if plot else locate(run) / "profile" / "timeline.png"
    write_whole(picture, traced.plot().image("png"))
    say(f"The time line is in {picture}.")
